"""Reads the base model's config, and refuses in one line what would fail in the engine."""

import logging
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from textwrap import shorten
from typing import Any

import torch
from pydantic import ValidationError
from vllm.logger import configure_logging_from_args
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.platforms import current_platform

from adapter_commons.errors import StartupError, quote_some
from adapter_server.bridge.cache_shape import has_layer_embeddings
from adapter_server.bridge.engine_log import watch_vllm_log
from adapter_server.bridge.frontend.startup.config_edits import complete_overrides
from adapter_server.bridge.frontend.startup.embedder_base import WholeContextArgs, adapt_flags
from adapter_server.bridge.plain_layers import BITSANDBYTES, PlainLayers, is_saved_by_bitsandbytes

logger = logging.getLogger(__name__)
# vLLM would blame --enable-prompt-embeds, which our worker sets and the user has not.
_FROM_IDS_ONLY = ("Inkling2", "LongcatFlashNgram")
_TRAINED = "original_max_position_embeddings"
_CPU_BLOCK_STEP = 32
_LONGEST_CAUSE = 500
_NO_TORCHVISION = (
    "needs torchvision, which is missing; run `make setup` in a clone of this project, or install "
    "the torchvision that belongs to your build of torch"
)
_NO_BITSANDBYTES = (
    "vLLM runs bitsandbytes weights only through its plugin; run `pip install vllm-bnb-plugin`, "
    "and list `bitsandbytes` in VLLM_PLUGINS if you set that, or serve the model's 16-bit weights"
)


def load_model_config(args: Namespace) -> Any:
    """vLLM's `ModelConfig`, without an engine."""
    configure_logging_from_args(args)
    watch_vllm_log()
    adapt_flags(args)
    with _import_failures() as failures:
        try:
            config = WholeContextArgs.from_cli_args(args).create_model_config()
            if args.hf_overrides:
                args.hf_overrides = complete_overrides(args, config)
                config = WholeContextArgs.from_cli_args(args).create_model_config()
            if args.max_model_len in (None, -1) and (
                limit := min(_rope_limits(config), default=None)
            ):
                logger.info("The context is %d tokens, since the model %s", *limit)
                args.max_model_len = limit[0]
                config = WholeContextArgs.from_cli_args(args).create_model_config()
            if config.is_multimodal_model and not find_spec("torchvision"):
                _try_processor(config)
        except Exception as error:  # Each config class fails in its own way.
            cause = "; ".join(dict.fromkeys([in_one_line(error), *failures]))
            if "torchvision" in cause.lower():
                raise StartupError(f"{args.model!r} {_NO_TORCHVISION}") from error
            if "quantization method: bitsandbytes" in cause:
                cause = _NO_BITSANDBYTES
            if unknown := re.search(r"Model architectures \[(.*?)\] are not supported", cause):
                cause = f"vLLM cannot run {unknown[1]}; serve a model that docs/models.md lists"
            raise StartupError(
                f"the base model {args.model!r} cannot be set up: {cause}"
            ) from error
    if args.runner == "pooling":
        raise StartupError(
            "--runner pooling is not supported: even an embedder runs as a causal language model "
            "here; leave it out, or use plain `vllm serve`"
        )
    if config.runner_type != "generate" or config.is_encoder_decoder:
        raise StartupError(
            f"{args.model!r} would not run as a causal language model (see --runner); serve "
            "pooling and encoder-decoder models with plain `vllm serve`"
        )
    if reason := why_embeddings_cannot_run(config):
        raise StartupError(f"{args.model!r} {reason}; serve it with plain `vllm serve`")
    for reason in _conflicts(args, config):
        raise StartupError(f"{args.model!r} {reason}")
    return config


def why_embeddings_cannot_run(config: Any) -> str | None:
    """Every request runs from input embeddings, since that is where adapters come in."""
    needed = "input embeddings, which this server runs every request from"
    if has_layer_embeddings(config) and config.using_transformers_backend():
        return f"has per-layer embeddings, which Transformers' layers leave out with {needed}"
    if config.architecture.startswith(_FROM_IDS_ONLY) or config.is_diffusion:
        return f"needs token ids, and vLLM cannot give it {needed}"
    return None


def in_one_line(error: BaseException) -> str:
    text = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
    return shorten(text.removeprefix("Value error, "), _LONGEST_CAUSE, placeholder=" ...")


def _conflicts(args: Namespace, config: Any) -> Iterator[str]:
    ranks, heads = args.tensor_parallel_size, config.model_arch_config.total_num_attention_heads
    if heads % ranks:
        yield f"has {heads} attention heads; choose a --tensor-parallel-size that divides them"
    text = config.hf_text_config
    for length, reason in _rope_limits(config):
        yield f"{reason}; use --max-model-len {length}"
    if getattr(text, "prefix_lm", False):
        yield "reads its prompt in both directions in vLLM, and not in PEFT; use `vllm serve`"
    if args.load_format == "dummy":
        yield "would answer from random weights with --load-format dummy; leave that out"
    if config.quantization == BITSANDBYTES:
        yield from _bitsandbytes_conflicts(args, config)
    if not current_platform.is_cpu():
        return
    if getattr(text, "index_topk", None):
        yield "has sparse attention, for which a CPU has no kernel; use a GPU"
    if args.block_size and args.block_size % _CPU_BLOCK_STEP and not config.use_mla:
        yield f"needs a --block-size that is a multiple of {_CPU_BLOCK_STEP} on a CPU; choose one"
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    if hasattr(config.hf_text_config, "linear_num_value_heads") and config.dtype != torch.bfloat16:
        yield "has linear attention, which a CPU runs only in bfloat16; use --dtype bfloat16"
    scheme = getattr(config.hf_config, "quantization_config", None) or {}
    is_packed = scheme.get("quant_method") in ("gptq", "awq")
    if (is_packed or scheme.get("format") == "pack-quantized") and _lacks_packed_kernel():
        yield "has packed weights, which a CPU runs only with AVX-512; serve its 16-bit ones"
    sizes = CPUAttentionBackend.get_supported_head_sizes()
    has_heads = not (config.is_attention_free or config.use_mla)
    if has_heads and (size := config.get_head_size()) not in sizes:
        yield f"has attention heads of size {size}, and a CPU takes only {sizes}; use a GPU"


def _bitsandbytes_conflicts(args: Namespace, config: Any) -> Iterator[str]:
    scheme = getattr(config.hf_config, "quantization_config", None) or {}
    # The plugin gives a 4-bit matrix room for as many values in a byte as the dtype has bytes.
    if config.dtype == torch.float32 and not scheme.get("load_in_8bit"):
        yield "has 4-bit weights, which vLLM's plugin cannot load in float32; use --dtype bfloat16"
    if config.is_moe and current_platform.is_cpu():
        yield "has experts, which a CPU cannot run with bitsandbytes; serve its 16-bit weights"
    if not is_saved_by_bitsandbytes(config):
        return
    on_load = "serve its 16-bit weights, with --quantization bitsandbytes if you like"
    if args.tensor_parallel_size > 1:
        yield f"was saved by bitsandbytes, and vLLM cannot split such weights over ranks; {on_load}"
    if plain := set(PlainLayers(config, args.download_dir).fused_with_quantised()):
        yield (
            f"has left {quote_some(plain)} unquantised, and vLLM would quantise that with the "
            f"rest of its fused layer; {on_load}"
        )


def _rope_limits(config: Any) -> Iterator[tuple[int, str]]:
    """The lengths within the context beyond which Transformers changes its angles, and why."""
    text = config.hf_text_config
    whole = getattr(text, "rope_parameters", None) or {}
    # Some models have one for each kind of layer.
    for rope in (each for each in (whole, *whole.values()) if isinstance(each, dict)):
        length, reason = config.max_model_len, ""
        if rope.get("rope_type") == "dynamic":
            length = text.max_position_embeddings
            reason = "has dynamic rope_scaling, which vLLM lacks"
        if rope.get("rope_type") == "longrope" and rope["short_factor"] != rope["long_factor"]:
            length = getattr(text, _TRAINED, None) or rope.get(_TRAINED, length)
            reason = "has LongRoPE, and vLLM would use its long factors for short texts too"
        if config.max_model_len > length:
            yield length, reason


def _lacks_packed_kernel() -> bool:
    """AMD's zentorch brings one of its own."""
    is_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
    return is_avx2 and not current_platform.is_zen_cpu()


def _try_processor(config: Any) -> None:
    """Some models need torchvision even for text, and others only for their images."""
    get_model_cls(config)
    if config.supports_multimodal_inputs:
        MULTIMODAL_REGISTRY.create_processor(config).info.get_hf_processor()


@contextmanager
def _import_failures() -> Iterator[list[str]]:
    """vLLM logs the traceback of a model that it cannot import, and then raises without a cause.

    For some models, vLLM only warns that they have no processor.
    """
    failures: list[str] = []

    def keep_last_line(record: logging.LogRecord) -> bool:
        if record.exc_info:
            failures.extend(str(record.exc_info[1]).strip().splitlines()[-1:])
        is_raised = record.name.endswith("repo_utils") and record.levelno == logging.ERROR
        return not (
            is_raised or record.exc_info or (failures and "no registered" in str(record.msg))
        )

    names = ("model_executor.models.registry", "config.model", "transformers_utils.repo_utils")
    loggers = [logging.getLogger(f"vllm.{name}") for name in names]
    for theirs in loggers:
        theirs.addFilter(keep_last_line)
    try:
        yield failures
    finally:
        for theirs in loggers:
            theirs.removeFilter(keep_last_line)
