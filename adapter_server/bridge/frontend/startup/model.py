"""Reads the base model's config, and refuses in one line what would fail in the engine."""

import logging
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from pydantic import ValidationError
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.platforms import current_platform

from adapter_commons.errors import StartupError

# vLLM would blame --enable-prompt-embeds, which our worker sets and the user has not.
_FROM_IDS_ONLY = ("Inkling2", "LongcatFlashNgram")
_NO_TORCHVISION = (
    "needs torchvision, which is missing; run `make setup` in a clone of this project, or install "
    "the torchvision that belongs to your build of torch"
)


def load_model_config(args: Namespace) -> Any:
    """vLLM's `ModelConfig`, without an engine."""
    with _import_failures() as failures:
        try:
            config = AsyncEngineArgs.from_cli_args(args).create_model_config()
            if config.is_multimodal_model and not find_spec("torchvision"):
                _try_processor(config)
        except (OSError, ValueError, ImportError) as error:
            cause = "; ".join(dict.fromkeys([in_one_line(error), *failures]))
            if "torchvision" in cause.lower():
                raise StartupError(f"{args.model!r} {_NO_TORCHVISION}") from error
            if "quantization method: bitsandbytes" in cause:
                cause = "this vLLM cannot run bitsandbytes weights; serve the model's 16-bit ones"
            raise StartupError(
                f"the base model {args.model!r} cannot be set up: {cause}"
            ) from error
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
    # The self-check cannot see this one, since both of its runs start from embeddings.
    if getattr(config.hf_text_config, "hidden_size_per_layer_input", None):
        return f"has per-layer token embeddings, which vLLM leaves out with {needed}"
    if config.architecture.startswith(_FROM_IDS_ONLY) or config.is_diffusion:
        return f"needs token ids, and vLLM cannot give it {needed}"
    return None


def in_one_line(error: BaseException) -> str:
    text = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
    return " ".join(text.removeprefix("Value error, ").split())


def _conflicts(args: Namespace, config: Any) -> Iterator[str]:
    ranks, heads = args.tensor_parallel_size, config.model_arch_config.total_num_attention_heads
    if heads % ranks:
        yield f"has {heads} attention heads; choose a --tensor-parallel-size that divides them"
    text = config.hf_text_config
    if (getattr(text, "rope_parameters", None) or {}).get("rope_type") == "dynamic":
        trained = text.max_position_embeddings
        if config.max_model_len > trained:
            yield f"has dynamic rope_scaling, which vLLM lacks; use --max-model-len {trained}"
    if not current_platform.is_cpu():
        return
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

    Or it warns that the model has no processor.
    """
    failures: list[str] = []

    def keep_last_line(record: logging.LogRecord) -> bool:
        if record.exc_info:
            failures.extend(str(record.exc_info[1]).strip().splitlines()[-1:])
        return not (record.exc_info or (failures and "no registered" in str(record.msg)))

    names = ("vllm.model_executor.models.registry", "vllm.config.model")
    for logger in map(logging.getLogger, names):
        logger.addFilter(keep_last_line)
    try:
        yield failures
    finally:
        for logger in map(logging.getLogger, names):
            logger.removeFilter(keep_last_line)
