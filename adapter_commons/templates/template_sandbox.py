"""Runs chat templates that the operator did not choose, so that a costly one harms nobody else."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from adapter_commons.errors import AdapterError
from adapter_commons.sandbox.pool import JobError, LimitError, Sandbox
from adapter_commons.sandbox.queues import Budget, adding_tenant, wait_for_turn

ResultT = TypeVar("ResultT")

FULL = Budget(seconds=2, memory=128 * 2**20, low_priority=True)
_JOBS = "adapter_commons.templates.template_jobs"
_TRIAL = {
    "messages": [{"role": "user", "content": "Hello"}],
    "add_generation_prompt": True,
    "tools": None,
    "documents": None,
    "bos_token": "<s>",
    "eos_token": "</s>",
}

SANDBOX = Sandbox(keep=2, max_growth=16 * 2**20)


def render(template: str, variables: Mapping[str, Any], budget: Budget = FULL) -> str:
    """Blocks. Raises `JobError` if the template raises or passes a limit."""
    return _within(*SANDBOX.run(f"{_JOBS}:render", template, variables, **budget))


def render_each(
    template: str, variables: Mapping[str, Any], chats: Sequence[object], budget: Budget
) -> list[str]:
    """As `render`, for each of `chats` as its messages."""
    rendered = SANDBOX.run(f"{_JOBS}:render_each", template, variables, chats, **budget)
    return [_within(*each) for each in rendered]


def _within(text: str | None, limit: int) -> str:
    if text is None:
        raise LimitError(f"writes more than {limit} characters")
    return str(text)


def check(template: str, *, with_trial: bool) -> None:
    """Refuses a template that does not compile, or that passes a limit on the shortest of chats."""
    try:
        _for_add(lambda budget: SANDBOX.run(f"{_JOBS}:variables", template, **budget))
        if with_trial:
            _try(template)
    except JobError as error:
        cause = error if isinstance(error, LimitError) else f"is not valid Jinja, and {error}"
        raise AdapterError(f"its chat template {cause}; correct or remove it") from error


def trial_text(template: str, content: object) -> str:
    """What it writes for one message of a user. Empty if it fails."""
    chat = _TRIAL | {"messages": [{"role": "user", "content": content}]}
    try:
        return _for_add(partial(render, template, chat))
    except JobError:
        return ""


def trial_texts(template: str, variables: Mapping[str, Any], chats: Sequence[object]) -> list[str]:
    try:
        return _for_add(partial(render_each, template, variables, chats))
    except JobError as error:
        raise AdapterError(f"its chat template {error}; correct it") from error


def _try(template: str) -> None:
    try:
        _for_add(partial(render, template, _TRIAL))
    except JobError as error:
        # A template may well reject this chat, for example because it wants a system message.
        if isinstance(error, LimitError):
            raise


def _for_add(job: Callable[[Budget], ResultT]) -> ResultT:
    return wait_for_turn(adding_tenant.get(), job, FULL)
