"""Tells whether sources hold the very weights that a server has, which answers cannot show."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.base_model import BaseModel, CacheShape
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.identity.options import NO_OPTIONS, Options
from adapter_commons.store.files import digest_of
from adapter_server.client.api import Json
from adapter_server.kinds import read_adapter
from adapter_server.trust.reference import read_config, unknown_base
from lora_bridge.factors import EMBEDDING, HEAD, canonical_factors, last_name
from lora_bridge.lora.towers import whole_in
from prompt_adapter.prefix.reader import PEFT_TYPES as PREFIX_TYPES
from prompt_adapter.soft.reader import MULTITASK

# Their factors come from a decomposition, whose last bits differ between machines. So do
# DoRA's scales.
_COMPUTED = ("pissa", "olora")


def digest_problems(
    served: Sequence[str],
    folders: Sequence[Path],
    options: Options,
    card: Json,
    base_source: str,
    sources: Sequence[Path] = (),
) -> list[str]:
    """`served` is empty for a merge, which has no source. `card` is the base model's.

    `sources` are what the server was given, if `folders` were made of them for PEFT.
    """
    configs = [read_config(folder) for folder in folders]
    inits = {str(getattr(config, "init_lora_weights", "")).lower() for config in configs}
    is_dora = any(getattr(config, "use_dora", False) for config in configs)
    if not served or is_dora or inits.intersection(_COMPUTED):
        return []
    base = _base_model(card, base_source, _cache_shape(configs))
    # Each digest, and whether every machine gets the same one.
    given: dict[str, bool] = {}
    for folder, config in zip(sources or folders, configs, strict=True):
        own_options = options if config.is_prompt_learning or not folders[1:] else NO_OPTIONS
        adapter = read_adapter(folder, base, options=own_options)
        # The chats compare the tokenizer.
        parts = (part for part in adapter.stored if part.kind is not Kind.TOKENIZER)
        given |= {digest_of(part): not _holds_a_product(part, adapter, base) for part in parts}
    if len(given) == len(set(served)) and set(filter(given.get, given)) <= set(served):
        return []
    return [
        f"the digests differ: the source has {_short(given)}, but the server has {_short(served)}; "
        "give the source and the options that it was added with"
    ]


def served_base(card: Json, base_source: str) -> BaseModel:
    """For readers of anything but a prefix."""
    return _base_model(card, base_source, _cache_shape([]))


def read_source(folder: Path, options: Options, card: Json, base_source: str) -> CanonicalAdapter:
    """As the server would."""
    base = _base_model(card, base_source, _cache_shape([read_config(folder)]))
    return read_adapter(folder, base, options=options)


def _holds_a_product(part: CanonicalAdapter, whole: CanonicalAdapter, base: BaseModel) -> bool:
    """The last bits of a matrix product depend on the CPU and on the number of threads."""
    # A LoRA on a tower's patches or positions is added to their weights.
    if any(
        re.search(r"\.(patch_(embed|conv)|pos(ition)?_embed)", n) for n in whole_in(part.tensors)
    ):
        return True
    if part.vocabulary > base.vocabulary:
        return not {EMBEDDING, HEAD}.isdisjoint(map(last_name, canonical_factors(whole.tensors)))
    return part.kind is Kind.SOFT_PROMPT and part.peft_type == MULTITASK


def _cache_shape(configs: Sequence[Any]) -> CacheShape:
    """Only a prefix is checked against it, and PEFT has run that prefix on the model already.

    A model's own config may have no such shape: it may differ by layer, or have no attention.
    """
    for config in configs:
        if config.peft_type in PREFIX_TYPES:
            heads = config.num_attention_heads
            return CacheShape(config.num_layers, heads, config.token_dim // heads)
    return CacheShape(0, 0, 0)


def _base_model(card: Json, source: str, shape: CacheShape) -> BaseModel:
    try:
        config = transformers.AutoConfig.from_pretrained(source).get_text_config()
    except (OSError, ValueError) as error:
        raise unknown_base(source, error) from error
    if shared := getattr(config, "num_kv_shared_layers", None) or 0:
        shape = replace(shape, layers=config.num_hidden_layers - shared)
    return BaseModel(
        checkpoint=Checkpoint(source),
        served_names=(card["id"],),
        model_type=config.model_type,
        embedding_width=card["embedding_width"],
        dtype=getattr(torch, card["dtype"]),
        max_model_len=card["max_model_len"],
        cache_shape=shape,
        vocabulary=config.vocab_size,
        shared_layers=shared,
    )


def _short(digests: Iterable[str]) -> str:
    return " and ".join(sorted(digest[:12] for digest in digests))
