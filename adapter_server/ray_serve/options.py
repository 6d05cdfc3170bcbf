"""The options of the `Replica` deployment in a Ray config."""

from adapter_commons.errors import StartupError

# Ray's queues serve in order of arrival. So none may form, and requests wait in a replica, which
# knows their tenants and bounds each one's share.
ONGOING_REQUESTS = 2**20
_SPILL_AT = 64


def check_no_queue(max_ongoing_requests: int) -> None:
    if max_ongoing_requests < ONGOING_REQUESTS:
        raise StartupError(
            "with max_ongoing_requests, one caller's requests would hold up all others in Ray's "
            f"queue; replace it with `user_config: {{spill_at: {max_ongoing_requests}}}`"
        )


def spill_at(user_config: object) -> int:
    """With this many requests under way, a replica's adapters spill over to the others."""
    match user_config or {"spill_at": _SPILL_AT}:
        case {"spill_at": count, **others} if type(count) is int and count > 0 and not others:
            return count
    raise StartupError(
        "the Replica's user_config takes only `spill_at`, a whole number from 1; correct it"
    )
