"""Whether an engine can take prefixes, and the connector that it then needs."""

import os
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from vllm.config import KVTransferConfig

from adapter_commons.base_model import BaseModel

_CONNECTOR = {
    "kv_connector": "PrefixConnector",
    "kv_connector_module_path": "prompt_adapter.vllm_connector",
    # For a consumer, vLLM opens its unchecked multimodal embedding inputs to every client.
    "kv_role": "kv_producer",
}


def why_prefixes_cannot_run(args: Namespace, config: Any, base: BaseModel) -> str | None:
    """The workers check their attention layers as well, in the self-check."""
    if config.use_mla or config.is_hybrid or config.is_attention_free:
        return "this model does not keep plain keys and values in each layer; use a soft prompt"
    if base.reorders_keys:
        return "vLLM keeps this model's keys in another order than PEFT; use a soft prompt"
    speculation = args.speculative_config
    routed_experts = getattr(args, "enable_return_routed_experts", False)
    conflicts = {
        # It takes the place of any other connector.
        "--kv-offloading-size": args.kv_offloading_size,
        # These two can make the scheduler ignore what a connector offers.
        "--scheduler-cls": args.scheduler_cls,
        "--enable-return-routed-experts": routed_experts,
        "--aux-output-config": getattr(getattr(args, "aux_output_config", None), "enabled", False),
        # vLLM refuses every connector then.
        "expandable_segments:True in PYTORCH_CUDA_ALLOC_CONF": not config.enable_cumem_allocator
        and "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""),
        # A prefix has no entries for the draft's layers.
        "a speculative method other than ngram": speculation
        and speculation.get("method") != "ngram",
    }
    for option in filter(conflicts.get, conflicts):
        return f"prefixes do not work with {option}; restart without it"
    return None


def with_prefix_connector(chosen: Any) -> Any:
    """Ours goes before the user's, since the first connector with an offer wins."""
    if chosen is None or chosen.kv_connector is None:
        return KVTransferConfig(**_CONNECTOR)
    theirs = [{name: value for name, value in asdict(chosen).items() if name != "engine_id"}]
    if chosen.kv_connector == "MultiConnector":
        theirs = chosen.kv_connector_extra_config["connectors"]
    return KVTransferConfig(
        kv_connector="MultiConnector",
        kv_role=chosen.kv_role,
        engine_id=chosen.engine_id,
        kv_load_failure_policy=chosen.kv_load_failure_policy,
        kv_connector_extra_config={"connectors": [_CONNECTOR, *theirs]},
    )
