"""Checks a saved prefix or cartridge against the base model."""

from dataclasses import astuple, replace
from math import prod

from pydantic import PositiveInt

from adapter_commons.errors import AdapterError, MisfitError
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.base_model import BaseModel, CacheShape
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.options import Options
from adapter_commons.sources.peft_folder import PeftFolder
from prompt_adapter.rows import ROWS_KEY, PromptConfig, take_rows

PEFT_TYPES = ("PREFIX_TUNING", "CARTRIDGE")


class PrefixConfig(PromptConfig, frozen=True):
    num_layers: PositiveInt
    # These two count key-value heads, unless PEFT was older than 0.12.
    num_attention_heads: PositiveInt
    token_dim: PositiveInt


def read_prefix(folder: PeftFolder, base: BaseModel, options: Options) -> CanonicalAdapter:
    options.allow_only()
    if base.why_no_prefix:
        raise AdapterError(base.why_no_prefix)
    config = folder.config(PrefixConfig)
    config.check_supported()
    rows = take_rows(folder.tensors(), config, base)
    heads = config.num_attention_heads
    shape = CacheShape(config.num_layers, heads, config.token_dim // heads)
    own = base.cache_shape.layers
    # PEFT trains entries for the layers that share another's too, and never uses them.
    if shape not in (base.cache_shape, replace(base.cache_shape, layers=own + base.shared_layers)):
        raise MisfitError(
            f"it was made for [layers, key-value heads, head size] of {list(astuple(shape))} but "
            f"the base model has {list(astuple(base.cache_shape))}; serve it on the model that it "
            "was trained for"
        )
    if rows.shape[1] != 2 * prod(astuple(shape)):
        raise AdapterError(
            f"its config needs rows of {2 * prod(astuple(shape))} values but its tensor has shape "
            f"{list(rows.shape)}; use the config and the weights of one training run"
        )
    rows = rows[:, : 2 * prod(astuple(base.cache_shape))].contiguous()
    base.check_finite(ROWS_KEY, rows)
    return CanonicalAdapter(
        kind=Kind.PREFIX,
        peft_type=config.peft_type,
        config={
            "peft_type": "PREFIX_TUNING",
            "task_type": "CAUSAL_LM",
            "num_virtual_tokens": len(rows),
            "num_layers": own,
            "num_attention_heads": heads,
            "token_dim": heads * shape.head_size,
        },
        tensors={ROWS_KEY: rows},
        virtual_tokens=len(rows),
        warnings=base.mismatch_warnings(config.base_model_name_or_path)
        + _layout_warnings(config, base),
    )


def _layout_warnings(config: PrefixConfig, base: BaseModel) -> tuple[str, ...]:
    if base.model_type != "bloom" or config.peft_version:
        return ()
    return (
        "it was saved by an old PEFT, which laid Bloom's prefixes out differently; it is served "
        "as today's PEFT reads it, so check its answers",
    )
