"""Turns a saved LoRA, or a type that has an exact form as one, into a canonical LoRA."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from adapter_commons.errors import AdapterError, quote
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.options import Options
from adapter_commons.sources.peft_folder import PeftConfig, PeftFolder
from lora_bridge.config import MERGE_REMEDY, LoraConfig, UpdateConfig
from lora_bridge.factors import HEAD, Term, last_name, sum_terms
from lora_bridge.lora.converters import CONVERTERS, tokens
from lora_bridge.saved import SavedTensors
from lora_bridge.table.reader import take_table

PEFT_TYPES = tuple(name for name in CONVERTERS if name.isupper())
# These leave the base model's weights as they are.
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")
_CHANGING_INITS = CONVERTERS.keys() - PEFT_TYPES


def read_lora(folder: PeftFolder, base: BaseModel, options: Options) -> CanonicalAdapter:
    options.allow_only()
    method = _method(folder)
    schema, convert = CONVERTERS[method]
    config = folder.config(schema)
    config.check_supported()
    saved = SavedTensors(folder.tensors(), base.checkpoint)
    if method in _CHANGING_INITS and any(
        last_name(m) == HEAD for m in saved.modules_with("weight")
    ):
        raise AdapterError(
            f"its initialisation ({method}) changed {HEAD}; train it without that module, or "
            f"{MERGE_REMEDY}"
        )
    table = take_table(saved, config, base) if config.modules_to_save else None
    saved.drop_base_copies()
    doubts = base.mismatch_warnings(config.base_model_name_or_path)
    if table and not saved.holds():
        return replace(table, warnings=doubts)
    terms = convert(saved, config)
    if convert is not tokens:
        terms = _targeted(terms, config, saved)
    if config.trainable_token_indices and convert is not tokens:
        terms = chain(terms, tokens(saved, config))
    lora = sum_terms(_on_base(terms, saved, base), config.peft_type, base, folder.max_bytes)
    return replace(lora, table=table, warnings=tuple(dict.fromkeys([*doubts, *saved.warnings])))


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
        target = saved.target(module)
        tied = config.ensure_weight_tying and target in saved.base.tied
        if not (tied or config.targets(module) or config.targets(target)):
            raise AdapterError(
                f"its config does not target {quote(module)}, so PEFT would ignore those tensors; "
                "use the config and the weights of one training run"
            )
        yield module, factors


def _on_base(terms: Iterable[Term], saved: SavedTensors, base: BaseModel) -> Iterator[Term]:
    """The terms under the base model's names for their modules."""
    sources: dict[str, str] = {}
    for module, factors in terms:
        target = saved.target(module)
        if sources.setdefault(target, module) != module:
            raise AdapterError(
                f"{quote(module)} and {quote(sources[target])} are the same module; save it again "
                "with one adapter active"
            )
        if base.reorders_keys and last_name(module) in ("q_proj", "k_proj"):
            raise AdapterError(
                f"vLLM reorders the rows of this model's {last_name(module)}, but not a LoRA's; "
                f"train it without q_proj and k_proj, or {MERGE_REMEDY}"
            )
        yield target, factors
    saved.check_all_taken()
    if moved := [(module, target) for target, module in sources.items() if module != target]:
        saved.warnings.append(
            f"its keys were saved under other wrappers, so {quote(moved[0][0])} is taken for "
            f"{quote(moved[0][1])}; PEFT itself would ignore such keys on this model"
        )
