"""The list of the kinds of adapter, and what is asked of whichever kind an adapter has."""

import sys
from collections.abc import Mapping
from pathlib import Path

from adapter_commons.admission.limits import Limits
from adapter_commons.errors import AdapterError, MisfitError, Reasons, quote, reading_source
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.checkpoint import LinearShape
from adapter_commons.identity.options import NO_OPTIONS, Options
from adapter_commons.kind import Sized
from adapter_commons.sources.companions import gathered
from adapter_commons.sources.facts import read_facts
from adapter_commons.sources.mlx_folder import open_folder
from adapter_commons.sources.peft_folder import PeftConfig, PeftFolder
from adapter_commons.sources.peft_keys import unknown_key_warnings
from adapter_commons.sources.peft_layout import CONFIG_FILE
from adapter_commons.sources.sentence_folder import read_sentence_folder, reloading_warnings
from adapter_commons.sources.unapplied import unapplied_warnings
from adapter_commons.templates.chat_template import own_templates
from adapter_commons.templates.inputs import check_template
from adapter_commons.tokenizer.reader import own_tokenizer
from lora_bridge.classifier.kind import Classifiers
from lora_bridge.classifier.reader import read_cross_encoder, read_with_head
from lora_bridge.config import MERGE_REMEDY
from lora_bridge.embedder.kind import Embedders
from lora_bridge.embedder.reader import is_embedder, read_embedder
from lora_bridge.factors import HEAD, last_name
from lora_bridge.fit import check_modules
from lora_bridge.lora.activation import check_invocation
from lora_bridge.lora.kind import Loras
from lora_bridge.lora.towers import for_text_only
from lora_bridge.table.kind import EmbeddingTables, TokenRows
from prompt_adapter.prefix.kind import Prefixes
from prompt_adapter.soft.caikit import read_caikit
from prompt_adapter.soft.kind import SoftPrompts

KINDS = {
    kind.name: kind
    for kind in (
        *(Loras(), SoftPrompts(), EmbeddingTables(), Prefixes(), TokenRows()),
        *(Classifiers(), Embedders()),
    )
}
_READERS = {name: read for kind in KINDS.values() for name, read in kind.readers.items()}
# These add layers or route between them, so PEFT cannot merge them either.
_UNMERGEABLE = ("ADAPTION_PROMPT", "XLORA", "POLY")
# As trainers pad a vocabulary, so that the next adapter may fit too.
_TOKEN_STEP = 64


def read_adapter(
    source: Path, base: BaseModel, max_bytes: int = sys.maxsize, options: Options = NO_OPTIONS
) -> CanonicalAdapter:
    """`source` holds the adapter, or has one subfolder that does."""
    with reading_source(), gathered(source) as path:
        if not (path / CONFIG_FILE).is_file():
            return read_caikit(path, base, options, max_bytes)
        folder, reasons = open_folder(path, base, max_bytes), Reasons()
        templates, of_chats = dict[str, str](), list[str]()
        with reasons.gathering():
            templates, of_chats = own_templates(path, base.checkpoint)
        if templates and base.model_type == "gpt_oss":
            reasons.add(
                "vLLM renders this model's chats without a template; remove the adapter's, or the "
                "args.json that has its system prompt"
            )
        adapter = None
        with reasons.gathering():
            adapter = _read_weights(folder, base, options).with_chat_templates(templates)
        with reasons.gathering():
            tokenizer, warnings = own_tokenizer(path, base, adapter)
        reasons.raise_any()
        assert adapter
        check_invocation(adapter, base)
        for part in adapter.beside:
            if part.framing and part.framing.messages:
                check_template(part.framing, templates, base.checkpoint, of_pairs=not part.pooling)
        warnings += [*of_chats, *unknown_key_warnings(folder.config_text)]
        warnings += reloading_warnings(folder)
        warnings += unapplied_warnings(path, base.checkpoint)
        if read_facts(path).is_text_only and adapter.kind is Kind.LORA:
            adapter = for_text_only(adapter)
    return adapter.with_parts(tokenizer).with_warnings(*warnings)


def _read_weights(folder: PeftFolder, base: BaseModel, options: Options) -> CanonicalAdapter:
    config = folder.config(PeftConfig)
    if (peft_type := config.peft_type) not in _READERS:
        remedy = "" if peft_type in _UNMERGEABLE else f"{MERGE_REMEDY}, or "
        raise AdapterError(
            f"its peft_type {quote(peft_type)} is not served; {remedy}train it as one of "
            f"{', '.join(filter(str.isupper, _READERS))}"
        )
    read, saved = _READERS[peft_type], read_sentence_folder(folder.path, base.checkpoint)
    try:
        if is_embedder(folder, saved, options):
            return read_embedder(read, folder, saved, base, options)
        if saved:
            return read_cross_encoder(read, folder, saved, base, options)
        return read_with_head(read, folder, base, options)
    except MisfitError as error:
        if mismatch := base.mismatch(config.base_model_name_or_path):
            raise MisfitError(f"{mismatch}: {error}") from error
        raise


def extra_tokens_for(added: int) -> int:
    return max(-(-added // _TOKEN_STEP) * _TOKEN_STEP, 0)


def check_room(adapter: Sized, limits: Limits) -> None:
    """Raises `AdapterError` unless an engine with `limits` has room for all its parts."""
    _room_refusals(adapter, limits).raise_any()


def wanted_shapes(
    adapter: CanonicalAdapter, base: BaseModel, limits: Limits
) -> dict[str, LinearShape]:
    """The modules that the engine must be able to adapt, for the kinds that are on."""
    shapes: dict[str, LinearShape] = {}
    for part in adapter.stored:
        if (room := limits.rooms.get(part.kind)) and not room.off:
            shapes |= KINDS[part.kind].shapes(part, base)
    return shapes


def check_fit(
    adapter: CanonicalAdapter, base: BaseModel, limits: Limits, offered: Mapping[str, LinearShape]
) -> None:
    """As `check_room`. `offered` has those of `wanted_shapes` that the engine adapts."""
    reasons, wanted = _room_refusals(adapter, limits), wanted_shapes(adapter, base, limits)
    for head in [module for module in wanted if limits.heads_off and last_name(module) == HEAD]:
        reasons.add(limits.heads_off)
        del wanted[head]
    with reasons.gathering():
        check_modules(wanted, offered)
    reasons.raise_any()


def _room_refusals(adapter: Sized, limits: Limits) -> Reasons:
    reasons = Reasons()
    for part in adapter.stored:
        if part.kind is Kind.TOKENIZER:
            reasons.add(limits.tokenizers_off)
            continue
        room, added = limits.rooms[part.kind], part.vocabulary - limits.vocabulary
        reasons.add(room.off)
        reasons.add(room.scales_off if part.is_scaled else None)
        with reasons.gathering():
            KINDS[part.kind].check_room(part, room)
        if part.has_head and limits.heads_off:
            reasons.add(limits.heads_off)
        elif added > 0 and limits.added_tokens_off:
            reasons.add(limits.added_tokens_off)
        elif added > limits.extra_tokens:
            reasons.add(
                f"it adds {added} tokens, but {limits.extra_tokens} rows are set aside for that; "
                f"restart with --max-extra-tokens {extra_tokens_for(added)}"
            )
    return reasons
