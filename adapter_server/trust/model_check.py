"""`adapter-server check --model`: serves the model's miniature, and compares it with PEFT."""

import asyncio
import sys
from argparse import Namespace
from functools import partial
from importlib.util import find_spec

import msgspec
from msgspec.structs import asdict, replace

from adapter_commons.identity.adapter import Adapter, Kind
from adapter_server.bridge.frontend.proving.attempts import compare
from adapter_server.bridge.frontend.proving.prove import refusal
from adapter_server.bridge.frontend.proving.setting import Setting
from adapter_server.bridge.frontend.startup import defaults
from adapter_server.bridge.frontend.startup.engine import Step
from adapter_server.bridge.frontend.startup.flags import parse_serve_flags
from adapter_server.bridge.frontend.startup.model import load_model_config
from adapter_server.proof.verdict import Outcome, Verdict
from adapter_server.startup.progress import step
from adapter_server.terminal import error_console, say


def run_model_check(serve_flags: list[str], *, as_json: bool) -> None:
    args = parse_serve_flags(serve_flags)
    verdict = asyncio.run(_check_model(with_every_kind(args), partial(step, console=error_console)))
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(asdict(verdict))).decode())
    else:
        say("\n".join(_report(args.model, verdict)))
    if verdict.outcome is not Outcome.EXACT:
        sys.exit(1)


def with_every_kind(args: Namespace) -> Setting:
    """As for a server that is given an adapter of each kind that this model can take."""
    config = load_model_config(args)
    base = defaults.describe_base_model(args, config)
    given = [
        Adapter("", Kind.LORA, "LORA", 0, rank=1, is_scaled=True, expert_rank=config.is_moe),
        Adapter("", Kind.PREFIX, "PREFIX_TUNING", 0, virtual_tokens=1),
    ]
    return Setting(args, config, defaults.choose_limits(args, config, base, given))


async def _check_model(setting: Setting, progress: Step) -> Verdict:
    """Without PEFT, the reference is the one that a start uses."""
    if find_spec("peft"):
        from adapter_server.trust.peft_referee import through_peft

        verdict = await compare(setting, progress, through_peft)
    else:
        verdict = await compare(setting, progress)
    return replace(verdict, left_out=setting.left_out)


def _report(model: str, verdict: Verdict) -> list[str]:
    reference = "PEFT" if find_spec("peft") else "Transformers"
    lines = [
        f"As in Transformers: {what}. PEFT fails on it ({failure})"
        if (failure := verdict.without_peft.get(what))
        else f"As in {reference}: {what}"
        for what in verdict.compared
    ]
    lines += [f"Refused: {what}, since {reason}" for what, reason in verdict.refused.items()]
    if verdict.bypassed:
        lines.append(f"Refused: a LoRA on {', '.join(verdict.bypassed)}")
    lines += [f"Not compared: {part}" for part in verdict.left_out]
    if verdict.outcome is not Outcome.EXACT:
        return [*lines, f"It is refused: {refusal(model, verdict)}"]
    if verdict.remedy:
        lines.append(f"For that, vLLM {verdict.remedy}. Without it: {verdict.cause}")
    return [*lines, "It can be served."]
