"""Turns a saved LoRA, or a type that has an exact form as one, into a canonical LoRA."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, filterfalse, islice

import torch

from adapter_commons.errors import AdapterError, Reasons, quote
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.options import Options
from adapter_commons.sources.peft_folder import PeftConfig, PeftFolder
from adapter_commons.tokenizer.files import has_vocabulary
from lora_bridge.config import EMBEDDING_TASK, MERGE_REMEDY, LoraConfig, UpdateConfig
from lora_bridge.factors import (
    EMBEDDING,
    HEAD,
    Factors,
    Term,
    as_lora,
    canonical_factors,
    last_name,
    summed,
)
from lora_bridge.fit import check_shapes
from lora_bridge.lora.activation import activated, check_activated_config
from lora_bridge.lora.converters import CONVERTERS, tokens
from lora_bridge.lora.scales import check_saved_modules, check_targeted, take_vectors
from lora_bridge.lora.shared_layers import check_vocabulary, drop_unused_layers
from lora_bridge.lora.towers import Tower, for_text_only, keyed_whole, take_tower
from lora_bridge.lora.vectors import keyed
from lora_bridge.saved import SavedTensors
from lora_bridge.table.ends import TOKEN_ROWS, Ends
from lora_bridge.table.reader import table_of

PEFT_TYPES = tuple(name for name in CONVERTERS if name.isupper())
# These leave the base model's weights as they are.
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")
_CHANGING_INITS = CONVERTERS.keys() - PEFT_TYPES


def read_lora(folder: PeftFolder, base: BaseModel, options: Options) -> CanonicalAdapter:
    options.allow_only()
    reasons, method = Reasons(), folder.config(PeftConfig).peft_type
    with reasons.gathering():
        method = _method(folder)
    config = folder.config(CONVERTERS[method][0])
    warnings = base.mismatch_warnings(config.base_model_name_or_path)
    warnings += tuple(config.check_supported(reasons))
    check_activated_config(config, method, reasons)
    with reasons.gathering():
        tensors = folder.tensors()
        tower = take_tower(tensors, config, base.checkpoint)
        warnings += tuple(drop_unused_layers(tensors, base))
        saved = SavedTensors(tensors, base.checkpoint)
        check_saved_modules(saved, config, base)
    reasons.raise_any()
    if method in _CHANGING_INITS and HEAD in map(last_name, saved.modules_with("lora_A.weight")):
        raise AdapterError(
            f"its initialisation ({method}) changed {HEAD}; train it without that module, or "
            f"{MERGE_REMEDY}"
        )
    has_tokens = config.trainable_token_indices or method == "TRAINABLE_TOKENS"
    if has_tokens and not saved.modules_with(TOKEN_ROWS):
        raise AdapterError("its trainable tokens were not saved; save it again with PEFT")

    ends = Ends(saved, config, base)
    check_vocabulary(ends.size, base)
    if has_tokens and not has_vocabulary(folder.path) and ends.trains_unknown_tokens:
        saved.warnings.append(
            "it trained tokens that the server's tokenizer does not have; save its own tokenizer "
            "into its folder"
        )
    terms = ends.absorbing(_targeted(CONVERTERS[method][1](saved, config), config, saved))
    terms = chain(terms, tokens(saved, config))
    lora = _lora(terms, saved, config, base, ends, tower, folder.max_bytes)
    saved.check_all_taken()
    table = table_of(ends, config.peft_type, base)
    if tower.left_out and not lora:
        raise AdapterError(f"it has no LoRA on the language model, and {tower.left_out}")
    lora = for_text_only(lora, tower.left_out) if lora and tower.left_out else lora
    if lora and lora.has_tower and base.why_no_tower:
        saved.warnings.append(f"it is served for text alone, since {base.why_no_tower}")
    if lora and config.alora_invocation_tokens:
        lora = activated(lora, table, config.alora_invocation_tokens)
    if not (first := lora or table):
        raise AdapterError("it adapts no module; save it again with all weights gathered")
    if lora and not (table or tower.whole or lora.is_scaled or _changes_weights(lora)):
        saved.warnings.append("it changes nothing, since its lora_alpha or all its B factors are 0")
    return first.with_parts(lora and table).with_warnings(*warnings, *saved.warnings)


def _lora(
    terms: Iterable[Term],
    saved: SavedTensors,
    config: UpdateConfig,
    base: BaseModel,
    ends: Ends,
    tower: Tower,
    max_bytes: int,
) -> CanonicalAdapter | None:
    factors = summed(_on_base(terms, saved, config, base), max_bytes)
    shapes = {module: each.shape for module, each in factors.items()}
    check_shapes(shapes, saved.base.modules | saved.base.experts)
    vectors = take_vectors(saved, config, base, factors, ends)
    # Vectors and whole parameters ride on a LoRA, and each linear layer with a vector gets factors.
    linears = [module for module, _ in vectors if module in saved.base.modules]
    language = filterfalse(saved.base.is_in_tower, saved.base.modules)
    inner = (module for module in language if last_name(module) not in (EMBEDDING, HEAD))
    for module in linears or (islice(inner, 1) if (vectors or tower.whole) and not factors else ()):
        _check_order_of_rows(module, base)
        shape = saved.shape(module)
        factors.setdefault(
            module, Factors(torch.zeros(1, shape.inputs), torch.zeros(shape.outputs, 1))
        )
    if not factors:
        return None
    lora = as_lora(factors, config.peft_type, base)
    vectors = {key: values.contiguous() for key, values in vectors.items()}
    for name, values in tower.whole.items():
        base.check_finite(name, values)
    return replace(
        lora,
        tensors=lora.tensors | keyed(vectors) | keyed_whole(tower.whole),
        is_scaled=bool(vectors),
        has_tower=lora.has_tower or bool(tower.whole),
    )


def _changes_weights(lora: CanonicalAdapter) -> bool:
    return any(each.a.any() and each.b.any() for each in canonical_factors(lora.tensors).values())


def _method(folder: PeftFolder) -> str:
    peft_type = folder.config(PeftConfig).peft_type
    init = folder.config(LoraConfig).init_lora_weights if peft_type == "LORA" else True
    if not isinstance(init, str) or init.lower() in _PLAIN_INITS:
        return peft_type
    if init.lower() in _CHANGING_INITS:
        return init.lower()
    raise AdapterError(
        f"init_lora_weights={quote(init)} changed the base model's weights in a way that cannot "
        "be repeated; save it with PEFT's path_initial_model_for_weight_conversion to get a plain "
        f"LoRA, or {MERGE_REMEDY}"
    )


def _targeted(terms: Iterable[Term], config: UpdateConfig, saved: SavedTensors) -> Iterator[Term]:
    for module, factors in terms:
        # The experts' reader has checked them under the names that they were saved with.
        if not factors.shape.experts:
            check_targeted(saved, config, module)
        yield module, factors


def _on_base(
    terms: Iterable[Term], saved: SavedTensors, config: UpdateConfig, base: BaseModel
) -> Iterator[Term]:
    """The terms under the base model's names for their modules."""
    sources: dict[str, str] = {}
    for module, factors in terms:
        target = saved.target(module)
        if sources.setdefault(target, module) != module:
            raise AdapterError(
                f"{quote(module)} and {quote(sources[target])} are the same module; save it again "
                "with one adapter active"
            )
        _check_order_of_rows(module, base)
        yield target, factors
    # An embedder is trained on the model without its head, whose names lack this beginning.
    start = f"{saved.base.bare_prefix}." if config.task_type == EMBEDDING_TASK else ""
    if moved := [(m, target) for target, m in sources.items() if target not in (m, start + m)]:
        saved.warnings.append(
            f"its keys were saved under other wrappers, so {quote(moved[0][0])} is taken for "
            f"{quote(moved[0][1])}; PEFT itself may ignore such keys on this model"
        )


def _check_order_of_rows(module: str, base: BaseModel) -> None:
    if base.model_type == "k2_horizon" and last_name(module) in ("q_proj", "k_proj"):
        raise AdapterError(
            f"vLLM reorders the rows of this model's {last_name(module)}, but not a LoRA's; "
            f"train it without q_proj and k_proj, or {MERGE_REMEDY}"
        )
