"""Lets a start go on only with a model that is proved: by the table, earlier, or now."""

import asyncio
import logging
from argparse import Namespace
from contextlib import ExitStack, suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from adapter_commons.admission.limits import Limits
from adapter_commons.catalog.verdicts import Verdicts
from adapter_commons.errors import StartupError, StorageError
from adapter_server.bridge.frontend.proving.attempts import compare
from adapter_server.bridge.frontend.proving.setting import Setting, machine
from adapter_server.bridge.frontend.startup.engine import Step
from adapter_server.bridge.frontend.startup.self_check import FAILED
from adapter_server.proof import memory, table
from adapter_server.proof.miniature import IncomparableError
from adapter_server.proof.subjects import What
from adapter_server.proof.switches import switches
from adapter_server.proof.verdict import Outcome, Verdict

logger = logging.getLogger(__name__)


async def prove(
    args: Namespace, config: Any, limits: Limits, fleet: Verdicts, step: Step
) -> Verdict:
    """Raises `StartupError` unless the model may be served."""
    setting = Setting(args, config, limits)
    try:
        key = key_of(setting)
    except IncomparableError as error:
        verdict = Verdict(Outcome.INCOMPARABLE, str(error))
    else:
        verdict = memory.recall(key) or _vouched(setting) or await _once(setting, key, fleet, step)
    # The miniature's adapter has every layer, and the server may take a narrower one of its kind.
    untried = [what for what in verdict.refused if what not in setting.off]
    left_out = (*setting.left_out, *untried)
    if verdict.outcome is Outcome.EXACT:
        if verdict.remedy:
            line = "To answer as Transformers does, vLLM %s. Without that: %s"
            logger.warning(line, verdict.remedy, verdict.cause)
        if left_out:
            line = "The model's miniature answers as Transformers does. It was compared without %s"
            logger.info(line, ", or ".join(left_out))
    elif _is_wrong(verdict) or not args.allow_unproved_model:
        raise StartupError(refusal(args.model, verdict))
    else:
        logger.warning("The model is served unproved, and may answer wrongly: %s", verdict.cause)
    return replace(verdict, left_out=left_out)


def refusal(model: str, verdict: Verdict) -> str:
    if verdict.cause.startswith(FAILED):
        return f"in a miniature of {model!r}, {verdict.cause}"
    if verdict.outcome is Outcome.WRONG:
        return (
            f"vLLM would answer wrongly for {model!r}. In a miniature of it, {verdict.cause}. Try "
            "without unusual engine options, with that kind of adapter turned off, or with another "
            "vLLM"
        )
    failed = "its miniature does not start: " * (verdict.outcome is Outcome.REFUSED)
    return (
        f"{model!r} cannot be proved, since {failed}{verdict.cause}. To serve it without a proof, "
        "restart with --allow-unproved-model"
    )


def _is_wrong(verdict: Verdict) -> bool:
    return verdict.outcome is Outcome.WRONG or verdict.cause.startswith(FAILED)


def key_of(setting: Setting) -> str:
    design = setting.design
    facts = (design.settings, design.context, design.dtype, setting.unusual, sorted(setting.off))
    return memory.key_of(*facts, machine())


def _vouched(setting: Setting) -> Verdict | None:
    """The sweep ran with the default flags, and with LoRA, which decides what is compiled."""
    if (
        setting.unusual
        or What.LORA in setting.off
        or (found := table.shipped()).machine != machine()
    ):
        return None
    design = setting.design
    dtype = str(design.dtype).removeprefix("torch.")
    return found.vouches(design.model_class.__name__, dtype, switches(design))


async def _once(setting: Setting, key: str, fleet: Verdicts, step: Step) -> Verdict:
    """Only an exact verdict is kept. After any other, the next start tries again."""

    def on_wait() -> None:
        logger.info("Another server of this store is proving the model; waiting for its verdict")

    with ExitStack() as turn:
        if known := await asyncio.to_thread(turn.enter_context, fleet.proving(key, on_wait)):
            return msgspec.json.decode(known, type=Verdict)
        if (verdict := await compare(setting, step)).outcome is Outcome.EXACT:
            memory.remember(key, verdict)
            # A full disk costs only another proof.
            with suppress(StorageError):
                fleet.write(key, msgspec.json.encode(verdict).decode())
    return verdict
