"""Activated LoRA, which acts only from its invocation tokens on.

All that a stored LoRA holds is switched on at that position, and its table acts on every position.
An adapter that PEFT would divide in another way is refused.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from adapter_commons.errors import AdapterError, Reasons, quote
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from lora_bridge.config import UpdateConfig
from lora_bridge.factors import EMBEDDING, HEAD, canonical_factors, last_name

_ACTIVATED = "it is an activated LoRA (alora_invocation_tokens)"


def check_activated_config(config: UpdateConfig, method: str, reasons: Reasons) -> None:
    """`method` is the PEFT type, or an initialisation that changes the base weights."""
    if not config.alora_invocation_tokens:
        return
    if config.task_type != "CAUSAL_LM":
        reasons.add(
            f"{_ACTIVATED} with the task_type {quote(config.task_type)}, so PEFT never switches it "
            "on; train it with task_type='CAUSAL_LM'"
        )
    others = {method: method != "LORA", "DoRA": config.use_dora}
    others["target_parameters"] = bool(config.target_parameters)
    for other in filter(others.get, others):
        reasons.add(
            f"{_ACTIVATED} with {other}, which PEFT cannot switch off before the invocation; "
            "train it with only one of the two"
        )


def check_not_activated(config: Mapping[str, object]) -> None:
    if config.get("alora_invocation_tokens"):
        raise AdapterError(
            f"{_ACTIVATED}, and those only generate; train a classifier, a reranker or an embedder "
            "without that option"
        )


def saved_from_the_start(module: str) -> AdapterError:
    return AdapterError(
        f"{_ACTIVATED} with its own weight or bias for {quote(module)}, which acts before the "
        "invocation too; train it without bias, and without norms in modules_to_save"
    )


def activated(
    lora: CanonicalAdapter, table: CanonicalAdapter | None, tokens: Sequence[int]
) -> CanonicalAdapter:
    """The keys in its config give it another digest than a plain LoRA with its factors has."""
    modules = set(map(last_name, canonical_factors(lora.tensors)))
    if EMBEDDING in modules:
        raise AdapterError(
            f"{_ACTIVATED} on {EMBEDDING}, which PEFT cannot switch off before the invocation; "
            "leave that module out of target_modules"
        )
    if lora.expert_rank:
        raise AdapterError(
            f"{_ACTIVATED} on experts, which PEFT cannot switch off before the invocation; leave "
            "them out of target_modules"
        )
    if HEAD in modules and table and (table.has_head or table.vocabulary):
        raise AdapterError(
            f"{_ACTIVATED} on {HEAD}, and has its own rows or a bias there too; leave that module "
            "out of target_modules"
        )
    config = {**lora.config, "task_type": "CAUSAL_LM", "alora_invocation_tokens": list(tokens)}
    return replace(lora, config=config, invocation=tuple(tokens))


def check_invocation(adapter: CanonicalAdapter, base: BaseModel) -> None:
    """Some prompt must be able to hold it."""
    size = max(part.vocabulary for part in adapter.stored) or base.vocabulary
    if (highest := max(adapter.invocation, default=0)) >= size:
        raise AdapterError(
            f"its alora_invocation_tokens has token {highest}, but the vocabulary ends at "
            f"{size - 1}; serve it on the model that it was trained for, or save it with its "
            "resized embedding"
        )
