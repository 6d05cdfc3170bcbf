"""Fits a request to the KV connectors that the operator has chosen."""

import hashlib
import json
import logging
import uuid
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from adapter_commons.errors import RequestError, quote
from adapter_commons.identity.adapter import UNKNOWN
from adapter_server.bridge.connectors import connectors_in

logger = logging.getLogger(__name__)
_PARAMS = "kv_transfer_params"
Rule = tuple[Callable[[Any], bool], str]
_SWITCH: Rule = (lambda value: isinstance(value, bool), "true or false")
_COUNT: Rule = (lambda value: type(value) is int and value >= 0, "a whole number from 0")
_LIST: Rule = (lambda value: isinstance(value, list), "a list")
_TEXT: Rule = (lambda value: isinstance(value, str), "a string")
# What a caller may tell the connectors that we know. Their other parameters name peers to connect
# to, or change keys. And they read them unchecked inside a step, where an error ends the engine.
_ALLOWED = {
    "lmcache.skip_save": _SWITCH,
    "lmcache.max_offload_tokens": _COUNT,
    "max_load_tokens": _COUNT,
    "max_offload_tokens": _COUNT,
    "kv_load_tiers": _LIST,
    "include_output_tokens": _SWITCH,
    "hidden_states_path": _TEXT,
    # vLLM's chat route reads this one, and the connectors do not.
    "prompt_token_ids": _LIST,
    # Routers that split prefill from decode send these to any connector.
    "do_remote_decode": _SWITCH,
    "do_remote_prefill": _SWITCH,
}


class OutsideCaches:
    def __init__(self, config: Any, weights: str) -> None:
        """`config` is the `VllmConfig`, and `weights` the fingerprint of the base weights."""
        theirs = [each for each in connectors_in(config.kv_transfer_config) if not each.is_ours]
        self._base = _base_identity(config, weights) if theirs else None
        # Only its author knows the parameters of any other connector.
        self._checks_params = all(each.is_known for each in theirs)

    def fitted(self, prompt: dict[str, Any], params: Any) -> dict[str, Any]:
        """`prompt`, salted with the base model, since these caches outlive the server."""
        if not self._base:
            return prompt
        if self._checks_params:
            _check((params.extra_args or {}).get(_PARAMS))
        return {**prompt, "cache_salt": f"{self._base} {json.dumps(prompt.get('cache_salt'))}"}


def _check(transfer: object) -> None:
    """`ParamsCheck` refuses what is no dictionary."""
    for name, value in transfer.items() if isinstance(transfer, dict) else ():
        # Those routers also send `remote_host` and its like, as null.
        if value is None and str(name).startswith("remote_"):
            continue
        if name not in _ALLOWED:
            raise RequestError(
                f"{quote(name)} in {_PARAMS} is not supported, since the server alone decides "
                "whose blocks a request reads and where they go; remove it"
            )
        fits, expected = _ALLOWED[name]
        if not fits(value):
            raise RequestError(f"{name} in {_PARAMS} is {quote(value)}; give {expected}")


def _base_identity(config: Any, weights: str) -> str:
    """Of all that decides a block's values, besides the request and its adapters."""
    if weights == UNKNOWN:
        logger.warning(
            "The base weights have no fingerprint, so this start shares no entries of the KV "
            "connector with another. Serve them from safetensors files to change that"
        )
        weights = uuid.uuid4().hex
    model = config.model_config
    facts = (
        weights,
        {**model.hf_config.to_diff_dict(), "transformers_version": None, "_name_or_path": None},
        model.dtype,
        model.quantization,
        model.disable_sliding_window,
        getattr(model.multimodal_config, "mm_processor_kwargs", None),
        config.cache_config.cache_dtype,
        # A draft's layers keep their entries in the same blocks.
        [getattr(config.speculative_config, name, None) for name in ("method", "model")],
        # A release may mend the arithmetic.
        [_release(package) for package in ("vllm", "adapter-server")],
    )
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()


def _release(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
