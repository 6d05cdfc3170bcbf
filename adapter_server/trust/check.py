"""`adapter-server check`: the server's own checks, on vLLM's view of the model, with no engine."""

import json
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from adapter_commons.adapter import Kind, describe_size
from adapter_commons.canonical import CanonicalAdapter
from adapter_commons.errors import AdapterError
from adapter_commons.options import Options
from adapter_server.families import read_adapter
from adapter_server.limits import Limits
from adapter_server.startup import vllm_defaults
from adapter_server.startup.vllm_flags import parse_serve_flags
from adapter_server.terminal import console
from lora_bridge.factors import module_shapes
from lora_bridge.fit import check_modules, slot_rank_for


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
    config = vllm_defaults.load_model_config(args)
    base = vllm_defaults.describe_base_model(args, config)
    adapter = read_adapter(folder, base, args.max_adapter_mib * 2**20, options)
    verdict.kind, verdict.peft_type = adapter.stored[-1].kind, adapter.peft_type
    verdict.rank, verdict.virtual_tokens = adapter.rank or None, adapter.virtual_tokens or None
    verdict.has_chat_template = bool(adapter.chat_templates)
    verdict.warnings = list(adapter.warnings)

    sized_for_it = vllm_defaults.choose_limits(args, config, [adapter])
    if adapter.kind is not Kind.EMBEDDING:
        sized_for_it.check(adapter.kind, adapter.virtual_tokens, adapter.rank)
    if adapter.kind is Kind.LORA and base.checkpoint.modules:
        check_modules(module_shapes(adapter.tensors), base.checkpoint.modules)
    elif adapter.kind is Kind.LORA:
        verdict.warnings.append("Transformers lacks this model, so only a server can check shapes")
    verdict.flags = _flags(adapter, vllm_defaults.choose_limits(args, config, []))
    verdict.fits = True


def _flags(adapter: CanonicalAdapter, limits: Limits) -> list[str]:
    is_lora, tokens = adapter.kind is Kind.LORA, adapter.virtual_tokens
    needed = {
        "--enable-prefix-adapters": adapter.kind is Kind.PREFIX and limits.prefixes_off,
        f"--max-prompt-adapter-tokens {tokens}": adapter.kind is Kind.SOFT_PROMPT
        and tokens > limits.slot_tokens,
        "--max-embedding-adapters 1": adapter.stored[-1].kind is Kind.EMBEDDING
        and not limits.tables,
        "--enable-lora": is_lora and limits.lora_off,
        f"--max-lora-rank {slot_rank_for(adapter.rank)}": adapter.rank > limits.lora_rank,
    }
    return [flag for flag, is_needed in needed.items() if is_needed]


def _show(verdict: Verdict) -> None:
    lines = []
    if verdict.kind:
        size = describe_size(verdict.rank, verdict.virtual_tokens)
        template = ", with its own chat template" if verdict.has_chat_template else ""
        article = "an" if verdict.kind is Kind.EMBEDDING else "a"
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
