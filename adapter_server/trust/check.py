"""`adapter-server check`: the server's own checks, on vLLM's view of the model, with no engine."""

import json
import sys
from argparse import Namespace
from dataclasses import asdict, dataclass, field
from pathlib import Path

from adapter_commons.errors import AdapterError, quote
from adapter_commons.identity.adapter import Kind, describe_size, kind_of
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.checkpoint import LinearShape, bare
from adapter_commons.identity.options import Options
from adapter_server.bridge.frontend.startup import defaults
from adapter_server.bridge.frontend.startup.flags import parse_serve_flags
from adapter_server.bridge.frontend.startup.model import load_model_config
from adapter_server.bridge.frontend.startup.obstacles import takes_lora
from adapter_server.kinds import KINDS, check_fit, extra_tokens_for, read_adapter, wanted_shapes
from adapter_server.terminal import say
from lora_bridge.factors import is_vision
from lora_bridge.lora.towers import as_matrix


@dataclass
class Verdict:
    fits: bool = False
    error: str | None = None
    kind: Kind | None = None
    peft_type: str | None = None
    rank: int | None = None
    virtual_tokens: int | None = None
    has_chat_template: bool = False
    has_tokenizer: bool = False
    vocabulary: int | None = None
    is_scaled: bool = False
    has_tower: bool = False
    is_text_only: bool = False
    invocation_tokens: list[int] | None = None
    label_names: list[str] | None = None
    is_reranker: bool = False
    pooling: str | None = None
    dimensions: int | None = None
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
    config = load_model_config(args)
    base = defaults.describe_base_model(args, config)
    adapter = read_adapter(folder, base, args.max_adapter_mib * 2**20, options)
    verdict.kind, verdict.peft_type = kind_of(p.kind for p in adapter.stored), adapter.peft_type
    verdict.has_tokenizer = any(part.kind is Kind.TOKENIZER for part in adapter.stored)
    verdict.vocabulary = max(part.vocabulary for part in adapter.stored) or None
    verdict.is_scaled, verdict.has_tower = adapter.is_scaled, adapter.has_tower
    verdict.is_text_only = adapter.is_text_only or (adapter.has_tower and bool(base.why_no_tower))
    verdict.invocation_tokens = list(adapter.invocation) or None
    verdict.label_names = next(
        (list(p.classes.label_names) for p in adapter.stored if p.classes), None
    )
    verdict.is_reranker = any(
        p.framing and p.classes and not p.classes.label_names[1:] for p in adapter.stored
    )
    for pooling in filter(None, (part.pooling for part in adapter.stored)):
        verdict.pooling, verdict.dimensions = pooling.mode, pooling.dimensions
    verdict.rank, verdict.virtual_tokens = adapter.rank or None, adapter.virtual_tokens or None
    verdict.has_chat_template = bool(adapter.chat_templates)
    verdict.warnings = list(adapter.warnings)

    plain = defaults.choose_limits(args, config, base, [])
    sized = defaults.choose_limits(args, config, base, [adapter])
    offered = wanted_shapes(adapter, base, sized)
    if base.checkpoint.modules:
        offered = _offered(args, base)
    elif offered:
        verdict.warnings.append("Transformers lacks this model, so only a server can check shapes")
    check_fit(adapter, base, sized, offered)
    for part in (part for part in reversed(adapter.stored) if part.kind in KINDS):
        flags = KINDS[part.kind].missing_flags(part, plain.rooms[part.kind])
        verdict.flags += filter(flags.get, flags)
    if (added := (verdict.vocabulary or 0) - base.vocabulary) > plain.extra_tokens:
        verdict.flags.append(f"--max-extra-tokens {extra_tokens_for(added)}")
    verdict.fits = True


def _offered(args: Namespace, base: BaseModel) -> dict[str, LinearShape]:
    """What the engine would adapt, as far as that is known without one."""
    modules = base.checkpoint.modules | base.checkpoint.experts
    offered = {name: shape for name, shape in modules.items() if takes_lora(args, name)}
    offered |= {name: shape for name, shape in modules.items() if is_vision(name)}
    offered |= {
        n: as_matrix(shape) for n, shape in base.checkpoint.parameters.items() if is_vision(n)
    }
    if base.model_type == "mixtral":  # Its router, as Transformers 4 named it.
        offered |= {n.replace(".mlp.", ".block_sparse_moe."): s for n, s in offered.items()}
    return offered | {bare(name): shape for name, shape in offered.items() if "." not in bare(name)}


def _show(verdict: Verdict) -> None:
    lines = []
    if verdict.kind:
        size = describe_size(verdict.rank, verdict.virtual_tokens)
        template = ", with its own chat template" if verdict.has_chat_template else ""
        template += ", with its own tokenizer" if verdict.has_tokenizer else ""
        template += ", with a trained vision tower" if verdict.has_tower else ""
        if verdict.label_names and not verdict.is_reranker:
            template += f", with the labels {quote(verdict.label_names)}"
        if verdict.invocation_tokens:
            template += f", activated by the tokens {quote(verdict.invocation_tokens)}"
        if verdict.pooling:
            template += f", with {verdict.pooling} pooling and {verdict.dimensions} dimensions"
        kind = "reranker" if verdict.is_reranker else verdict.kind.label
        article = "an" if kind[0] in "aeiou" else "a"
        label = f"{kind}: {size}" if size else kind
        lines.append(f"{verdict.peft_type}, served as {article} {label}{template}")
    lines += [f"Warning: {warning}" for warning in verdict.warnings]
    if not verdict.fits:
        lines.append(f"It is refused: {verdict.error}")
    elif verdict.flags:
        lines.append(f"It fits. Start the server with: {' '.join(verdict.flags)}")
    else:
        lines.append("It fits, with no further flag.")
    say("\n".join(lines))
