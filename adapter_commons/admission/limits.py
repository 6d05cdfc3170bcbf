"""The room that a server sets aside for adapters, and its bounds on requests."""

from collections.abc import Mapping
from dataclasses import dataclass

from adapter_commons.identity.adapter import Kind


@dataclass(frozen=True)
class Room:
    """For the adapters of one kind."""

    # On the device. Each holds an adapter of up to `slot_size` virtual tokens, or of that rank.
    slots: int
    slot_size: int
    # How many the workers keep loaded, and how many of those may run at once.
    loaded: int
    in_use: int
    # Why this engine does not serve the kind, with the remedy.
    off: str | None = None
    # Likewise for only those that scale layers.
    scales_off: str | None = None
    # And for those that adapt experts, and the rank that a slot has for each expert.
    experts_off: str | None = None
    expert_rank: int = 0


@dataclass(frozen=True)
class Limits:
    rooms: Mapping[Kind, Room]
    max_waiting: int
    max_adapter_bytes: int
    max_request_bytes: int
    max_request_sequences: int
    max_activation_tokens: int
    max_activation_bytes: int
    # The base model's token ids, and how many more the engine has for adapters.
    vocabulary: int = 0
    extra_tokens: int = 0
    max_tokenizers: int = 1
    # For all replies of one tenant that are under way.
    max_reply_bytes: int = 2**27
    # Why this engine cannot use an adapter's tokenizer, or rows of the head, with the remedy.
    tokenizers_off: str | None = None
    heads_off: str | None = None
    # Why no flag could make room for added tokens.
    added_tokens_off: str | None = None

    @property
    def soft_prompt_tokens(self) -> int:
        return self.rooms[Kind.SOFT_PROMPT].slot_size
