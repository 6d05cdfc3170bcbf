"""`adapter-server check`: the server's own checks, on vLLM's view of the model, with no engine."""

import json
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from adapter_commons.errors import AdapterError
from adapter_commons.identity.adapter import Kind, describe_size
from adapter_commons.identity.options import Options
from adapter_server.bridge.frontend.startup import defaults
from adapter_server.bridge.frontend.startup.flags import parse_serve_flags
from adapter_server.kinds import KINDS, check_room, read_adapter
from adapter_server.terminal import console
from lora_bridge.fit import check_modules


@dataclass
class Verdict:
    fits: bool = False
    error: str | None = None
    kind: Kind | None = None
    peft_type: str | None = None
    rank: int | None = None
    virtual_tokens: int | None = None
    has_chat_template: bool = False
    # What a server needs to take it while running. One that gets it at start-up needs none.
    flags: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def run_check(folder: Path, options: Options, serve_flags: list[str], *, as_json: bool) -> None:
    verdict = Verdict()
    try:
        _judge(verdict, folder, options, serve_flags)
    except AdapterError as error:
        verdict.error = str(error)
    if as_json:
        print(json.dumps(asdict(verdict), indent=2))
    else:
        _show(verdict)
    if not verdict.fits:
        sys.exit(1)


def _judge(verdict: Verdict, folder: Path, options: Options, serve_flags: list[str]) -> None:
    """Fills in `verdict` as far as it gets."""
    args = parse_serve_flags(serve_flags)
    config = defaults.load_model_config(args)
    base = defaults.describe_base_model(args, config)
    adapter = read_adapter(folder, base, args.max_adapter_mib * 2**20, options)
    verdict.kind, verdict.peft_type = adapter.stored[-1].kind, adapter.peft_type
    verdict.rank, verdict.virtual_tokens = adapter.rank or None, adapter.virtual_tokens or None
    verdict.has_chat_template = bool(adapter.chat_templates)
    verdict.warnings = list(adapter.warnings)

    plain = defaults.choose_limits(args, config, base, [])
    # No adapter implies this flag, since a table is large.
    args.max_embedding_adapters = 1
    check_room(adapter, defaults.choose_limits(args, config, base, [adapter]))
    if (shapes := KINDS[adapter.kind].shapes(adapter)) and base.checkpoint.modules:
        check_modules(shapes, base.checkpoint.modules)
    elif shapes:
        verdict.warnings.append("Transformers lacks this model, so only a server can check shapes")
    for part in reversed(adapter.stored):
        flags = KINDS[part.kind].missing_flags(part, plain.rooms[part.kind])
        verdict.flags += filter(flags.get, flags)
    verdict.fits = True


def _show(verdict: Verdict) -> None:
    lines = []
    if verdict.kind:
        size = describe_size(verdict.rank, verdict.virtual_tokens)
        template = ", with its own chat template" if verdict.has_chat_template else ""
        article = "an" if verdict.kind.label[0] in "aeiou" else "a"
        label = f"{verdict.kind.label}: {size}" if size else verdict.kind.label
        lines.append(f"{verdict.peft_type}, served as {article} {label}{template}")
    lines += [f"Warning: {warning}" for warning in verdict.warnings]
    if verdict.fits:
        flags = " ".join(verdict.flags)
        lines.append(
            f"It fits. Start the server with: {flags}"
            if flags
            else "It fits, with no further flag."
        )
    else:
        lines.append(f"It is refused: {verdict.error}")
    console.print("\n".join(lines), soft_wrap=True)
