"""What a proof depends on: the miniature, the flags that it runs under, and the machine."""

import os
import platform
import re
from argparse import Namespace
from copy import copy, deepcopy
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
import vllm
from vllm import envs
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform

from adapter_commons.admission.limits import Limits
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.checkpoint import transformers_class
from adapter_server.bridge.frontend.startup.config_edits import overridden, saved_settings
from adapter_server.bridge.frontend.startup.flags import default_flags
from adapter_server.proof.miniature import Design, IncomparableError
from adapter_server.proof.shrinking import Bounds, shrink
from adapter_server.proof.subjects import What

# The miniature runs without these. They name the real model's files, reach outside the engine, or
# act on texts and on logits that are already computed.
_DROPPED = re.compile(
    r"model(_weights|_loader_extra_config)?|served_model_name|(.*_)?tokenizer.*|tokens_only"
    r"|(code_)?revision|hf_.*|download_dir|(load|config)_format|safetensors_.*|ignore_patterns"
    r"|trust_remote_code|runner|max_model_len|seed|(allow_deprecated_)?quantization(_config)?"
    r"|kv_cache_(dtype.*|memory_bytes)|num_gpu_blocks_override|.*data_parallel_.*|nnodes"
    r"|node_rank|master_.*|.*_(transfer|events|manager)_config|kv_offloading_.*|allowed_.*"
    r"|.*generation_config|logits_processors|logprobs_mode|max_logprobs|watermark_config"
    r"|reasoning_.*|structured_outputs_config|.*_metrics(_.*)?|.*_traces.*|.*log_(stats|requests)"
    r"|profiler_config|shutdown_timeout|max_num_queued_.*|stream_interval|use_tqdm_on_load"
    r"|(.*_)?mm_.*|media_io_kwargs|language_model_only|video_.*|enable_prompt_embeds"
    r"|long_prefill_token_threshold.*|max_num_(active_seqs|scheduled_tokens)|.*cudagraph_capture_.*"
)
# The miniature runs with these, but they decide only how much room there is.
_SIZES = re.compile(
    r"max_(num_(seqs|batched_tokens)|(cpu_)?loras|lora_rank)|gpu_memory_utilization|dtype"
    r"|enable_lora|log(ging_config|_level|_config_file)|device_ids|scheduling_policy"
)
_NO_ARITHMETIC = re.compile(
    r"VLLM_(.*(LOG|CACHE|PORT|HOST|TIMEOUT|USAGE|KEY|THREADS|RESERVED|MULTIPROC|SAMPLER).*"
    r"|SERVER_DEV_MODE|ALLOW_LONG_MAX_MODEL_LEN|DISABLE_SHARED_EXPERTS_STREAM|SSM_CONV_STATE_LAYOUT)"
)
_SEQUENCES, _STEP_TOKENS, _CACHE_BYTES = 16, 256, 2**26


@dataclass(frozen=True)
class Setting:
    """Of the real server. `config` is its `ModelConfig`."""

    args: Namespace
    config: Any
    limits: Limits

    @cached_property
    def design(self) -> Design:
        """Raises `IncomparableError` if there can be no miniature."""
        args = self.args
        if not (settings := saved_settings(args, self.config)):
            raise IncomparableError("it has no config.json that Transformers can read")
        settings = overridden(settings, args.hf_overrides)
        name = (settings.get("architectures") or self.config.architectures)[0]
        if not (model_class := transformers_class(name)):
            raise IncomparableError(f"Transformers {transformers.__version__} has no {name}")
        bounds = Bounds(self.config.max_model_len, self._ranks, args.block_size or 0)
        try:
            small, context = shrink(settings, model_class.config_class, bounds)
        except Exception as error:  # Each config class fails in its own way.
            raise IncomparableError(f"Transformers cannot shrink its config: {error}") from error
        return Design(model_class, small, context, self.config.dtype)

    @cached_property
    def finer(self) -> "Setting | None":
        """The same in the finest dtype that this device has all kernels for, if that is another."""
        dtype = torch.float32 if current_platform.is_cpu() else torch.float16
        if self.config.dtype in (dtype, torch.float32):
            return None
        args, config = copy(self.args), copy(self.config)
        # Compiled code is left to the run in the real dtype, since it takes long to make.
        args.enforce_eager, config.dtype = True, dtype
        args.lora_dtype = args.mamba_cache_dtype = args.mamba_ssm_cache_dtype = "auto"
        return Setting(args, config, self.limits)

    @cached_property
    def off(self) -> dict[What, str]:
        """Why the server takes no adapter of these kinds."""
        loras = self.limits.rooms[Kind.LORA]
        reasons = {
            What.LORA: loras.off,
            What.DORA: loras.off or loras.scales_off,
            What.ENDS: loras.off,
            What.EXPERTS: loras.off or loras.experts_off,
            What.PREFIX: self.limits.rooms[Kind.PREFIX].off,
        }
        return {what: reason for what, reason in reasons.items() if reason}

    @cached_property
    def unusual(self) -> dict[str, Any]:
        """The flags and variables that are set and may change the arithmetic."""
        usual = vars(default_flags())
        flags = {name: value for name, value in self._kept.items() if value != usual[name]}
        names = envs.environment_variables.keys() & os.environ.keys()
        found = {name: os.environ[name] for name in names if name.startswith("VLLM_")}
        found = {name: value for name, value in found.items() if not _NO_ARITHMETIC.fullmatch(name)}
        return found | {name: value for name, value in flags.items() if not _SIZES.fullmatch(name)}

    @property
    def left_out(self) -> tuple[str, ...]:
        """What the real server computes and its miniature does not."""
        args, config = self.args, self.config
        parts = {
            f"the quantised weights and their kernels ({config.quantization})": config.quantization,
            f"the quantised KV cache ({args.kv_cache_dtype})": args.kv_cache_dtype != "auto",
            "images and sounds": config.is_multimodal_model,
            # vLLM has no class of config for a model that it reads from `params.json`.
            "Mistral's own file format": type(config.hf_config) is transformers.PreTrainedConfig,
            "the draft model": args.speculative_config and not self._kept["speculative_config"],
            "experts over several engines": config.is_moe and args.data_parallel_size > 1,
            "ranks on other machines": self._ranks < args.tensor_parallel_size,
        }
        return tuple(filter(parts.get, parts))

    def for_miniature(self, folder: Path, store: Path) -> Namespace:
        args, rooms = self.args, self.limits.rooms
        ours = {
            "model": str(folder),
            "store": store,
            "dtype": str(self.config.dtype).removeprefix("torch."),
            "max_model_len": self.design.context,
            "max_num_seqs": min(args.max_num_seqs or _SEQUENCES, _SEQUENCES),
            "max_num_batched_tokens": min(
                args.max_num_batched_tokens or _STEP_TOKENS, _STEP_TOKENS
            ),
            "kv_cache_memory_bytes": _CACHE_BYTES,
            "enable_lora": What.LORA not in self.off,
            "max_lora_rank": rooms[Kind.LORA].slot_size,
            "enable_scaled_adapters": What.DORA not in self.off,
            "enable_expert_adapters": What.EXPERTS not in self.off,
            "enable_prefix_adapters": What.PREFIX not in self.off,
            "language_model_only": self.config.is_multimodal_model,
            **dict.fromkeys(("skip_tokenizer_init", "disable_log_stats"), True),
            **dict.fromkeys(("use_tqdm_on_load", "keep_packed_loras"), False),
        }
        return Namespace(**deepcopy(vars(default_flags()) | self._kept) | ours)

    @property
    def _ranks(self) -> int:
        """Those of one engine on this machine."""
        args = self.args
        return int(args.tensor_parallel_size // max(args.nnodes // args.data_parallel_size, 1))

    @cached_property
    def _kept(self) -> dict[str, Any]:
        names = {field.name for field in fields(AsyncEngineArgs)} & vars(default_flags()).keys()
        kept = {name: getattr(self.args, name) for name in names if not _DROPPED.fullmatch(name)}
        kept["cpu_kernels"] = self.args.cpu_kernels
        # A draft model would not fit the miniature.
        if (kept["speculative_config"] or {}).get("method") != "ngram":
            kept |= {name: None for name in kept if name.startswith("spec_")}
            kept["speculative_config"] = None
        # These choose among kernels and ranks that the miniature does not have.
        unfit = ["moe_backend", "linear_backend"] if self.config.quantization else []
        if self.args.data_parallel_size > 1:
            unfit += ["enable_eplb", "eplb_config", "enable_dbo", "all2all_backend"]
        kept |= {name: vars(default_flags())[name] for name in kept.keys() & unfit}
        return kept | {"tensor_parallel_size": self._ranks}


def machine() -> dict[str, str]:
    """What picks the kernels."""
    if current_platform.is_cpu():
        extras = {
            "bfloat16": torch.cpu._is_avx512_bf16_supported(),
            "AMX": torch.cpu._is_amx_tile_supported(),
            "zentorch": current_platform.is_zen_cpu(),
        }
        vectors = torch.backends.cpu.get_cpu_capability()
        device = ", ".join([f"{platform.machine()} CPU", vectors, *filter(extras.get, extras)])
    else:
        device = current_platform.get_device_name()
    return {"device": device} | {
        m.__name__: str(m.__version__) for m in (vllm, transformers, torch)
    }
