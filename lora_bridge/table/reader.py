"""Reads a tuned input embedding, which PEFT saves whole for `modules_to_save=["embed_tokens"]`."""

from adapter_commons.errors import AdapterError, quote
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from lora_bridge.config import MERGE_REMEDY, UpdateConfig
from lora_bridge.factors import EMBEDDING, last_name
from lora_bridge.saved import SavedTensors


def take_table(saved: SavedTensors, config: UpdateConfig, base: BaseModel) -> CanonicalAdapter:
    """As in PEFT, a head that is tied to the embedding keeps the base model's weights."""
    if config.ensure_weight_tying and base.checkpoint.tied:
        raise AdapterError(
            "with ensure_weight_tying its table replaces the output head too; train it without "
            f"that option, or {MERGE_REMEDY}"
        )
    modules = [module for module in saved.modules_with("weight") if last_name(module) == EMBEDDING]
    if len(modules) != 1:
        raise AdapterError(
            f"its modules_to_save names {EMBEDDING}, but it holds {len(modules)} such tables; save "
            "it again with PEFT"
        )
    (module,) = modules
    table, shape = saved.take(module, "weight", None, None), saved.shape(module)
    if table.shape != (shape.inputs, shape.outputs):
        cause = "a resized vocabulary" if table.shape[1] == shape.outputs else "another model"
        raise AdapterError(
            f"it was trained on {cause}: its table has shape {list(table.shape)} but the base "
            f"model's has {[shape.inputs, shape.outputs]}; serve it on a base model of that size"
        )
    if saved.holds(module):
        raise AdapterError(f"it both replaces and adapts {quote(module)}; train one of the two")
    key = f"base_model.model.{saved.target(module)}.weight"
    base.check_finite(key, table)
    return CanonicalAdapter(
        kind=Kind.EMBEDDING,
        peft_type=config.peft_type,
        config={"peft_type": "LORA", "modules_to_save": [EMBEDDING]},
        tensors={key: table},
    )
