"""Parses the flags of `vllm serve` with ours, and refuses those that cannot be honoured."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from vllm import envs
from vllm.config import ModelConfig
from vllm.entrypoints.cli.serve import make_arg_parser, validate_parsed_serve_args
from vllm.inputs.llm import MultiModalDataBuiltins
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from adapter_commons.errors import StartupError, quote
from adapter_server.bridge.connectors import connectors_in
from adapter_server.startup.config_file import as_flags, parse_once, parse_with_config
from adapter_server.startup.flags import add_adapter_flags

# These are None unless the user set them.
_OURS_TO_CHOOSE = ("enable_lora", "max_loras", "max_lora_rank", "shutdown_timeout")
_ONE_PROCESS = "adapters are managed by one HTTP process per engine; scale with replicas"
_ALWAYS_ADAPTED = "the embedding and lm_head take a LoRA without it; list other modules only"
_CONTEXT_PARALLEL = "it splits a request's tokens over ranks; use --tensor-parallel-size"


def parse_serve_flags(arguments: list[str]) -> Namespace:
    return _checked(parse_with_config(_parser(), arguments))


def parse_settings(model: str, settings: Mapping[str, object]) -> Namespace:
    """The same for Python's keyword arguments, which mean what the keys of a YAML file do.

    As is usual in Python, None stands for the default.
    """

    def refuse(message: str) -> NoReturn:
        raise StartupError(f"{message}; correct that setting")

    parser = _parser()
    parser.error = refuse
    plain = {
        name: str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
        for name, value in settings.items()
        if value is not None
    }
    return _checked(parse_once(parser, [model, *as_flags(parser, plain, "the settings")])[0])


def split_source(flags: list[str]) -> str | None:
    """Removes and returns the word that belongs to no flag, if there is one."""
    word: str | None = parse_with_config(_parser(), flags).model_tag
    if word:
        flags.remove(word)
    return word


@cache
def default_flags() -> Namespace:
    """Shared, so copy it before any change."""
    found: Namespace = _parser().parse_args([])
    return found


def _parser() -> Any:
    parser = make_arg_parser(
        FlexibleArgumentParser(prog="adapter-server serve", usage="%(prog)s MODEL [flags]")
    )
    parser.conflict_handler = "resolve"
    add_adapter_flags(parser)
    parser.set_defaults(model=None, host="127.0.0.1", **dict.fromkeys(_OURS_TO_CHOOSE))
    return parser


def _checked(args: Namespace) -> Namespace:
    args.model = args.model_tag or args.model
    if not args.model:
        raise StartupError("no base model is given; put it right after `serve`, or in the config")
    for option, reason in _unsupported(args):
        raise StartupError(f"{option} is not supported: {reason}")
    if not all(key and key.strip() for key in args.api_key or ()):
        # An unset shell variable must not leave the server open.
        raise StartupError("an --api-key is empty; give the key, or leave the flag out")
    if envs.VLLM_API_KEY == "" and not (args.api_key or args.admin_key):
        raise StartupError("VLLM_API_KEY is empty; set it to the key, or unset it")
    if args.admin_key in inference_keys(args):
        raise StartupError("--admin-key equals an --api-key, which every client has; use another")
    if args.require_key and not (args.admin_key or inference_keys(args)):
        raise StartupError(
            "--require-key is set, and the server has no key; give --admin-key or --api-key, or "
            "set ADAPTER_SERVER_ADMIN_KEY"
        )
    if isinstance(args.store, str) != bool(args.catalog):
        raise StartupError(
            "--catalog postgresql://... and --store s3://... work only together, since replicas "
            "need both names and files; give both, or neither"
        )
    for problem in _without_effect(args):
        raise StartupError(problem)
    if args.max_cpu_loras and args.max_cpu_loras < (args.max_loras or 0):
        raise StartupError("--max-cpu-loras is below --max-loras; raise it")
    try:
        validate_parsed_serve_args(args)
    except (TypeError, ValueError) as error:
        raise StartupError(str(error)) from error
    return args


def inference_keys(args: Namespace) -> list[str]:
    return [key for key in args.api_key or [envs.VLLM_API_KEY] if key]


def _without_effect(args: Namespace) -> Iterator[str]:
    for name in () if args.catalog else ("cache_dir", "max_cache_mib"):
        if getattr(args, name) != getattr(default_flags(), name):
            yield f"--{name.replace('_', '-')} is only for an s3:// store; leave it out"
    if args.cpu_kernels != "all" and not current_platform.is_cpu():
        yield "--cpu-kernels is only for a CPU, and this vLLM runs on a GPU; leave it out"
    for key in args.override_generation_config or ():
        alone = SimpleNamespace(generation_config="vllm", override_generation_config={key: 1})
        # Llama 4 reads the second by itself.
        if not (ModelConfig.get_diff_sampling_param(alone) or key == "attn_temperature_tuning"):
            yield f"{quote(key)} has no effect in --override-generation-config; correct it"
    kinds = list(MultiModalDataBuiltins.__annotations__)
    for key in args.limit_mm_per_prompt or ():
        if key not in kinds:
            yield f"--limit-mm-per-prompt: {quote(key)} is no kind of input; use {', '.join(kinds)}"


def _unsupported(args: Namespace) -> Iterator[tuple[str, str]]:
    if not (current_platform.is_cpu() or current_platform.is_cuda_alike()):
        yield "this device", "this vLLM build finds no GPU and is no CPU build; see docs/install.md"
    if getattr(type(current_platform), "uses_standalone_cpu_model_runner", bool)():
        yield "this CPU", "without Triton, vLLM takes no input embeddings on it; install triton-cpu"
    if getattr(args, "checkpoint_prepare_on_startup", False):
        yield "--checkpoint-prepare-on-startup", "the self-check needs a woken engine; leave it out"
    for name in ("headless", "grpc", "data_parallel_multi_port_external_lb"):
        if getattr(args, name, False):
            yield "--" + name.replace("_", "-"), _ONE_PROCESS
    if args.api_server_count not in (None, 1):
        yield "--api-server-count", _ONE_PROCESS
    if envs.VLLM_USE_RUST_FRONTEND:
        yield "VLLM_USE_RUST_FRONTEND", "that front end knows no soft prompts; unset it"
    if args.decode_context_parallel_size > 1:
        yield "--decode-context-parallel-size", _CONTEXT_PARALLEL
    if args.prefill_context_parallel_size > 1:
        yield "--prefill-context-parallel-size", _CONTEXT_PARALLEL
    if args.pipeline_parallel_size > 1:
        yield "--pipeline-parallel-size", "adapters are unproven there; use --tensor-parallel-size"
    if getattr(args, "enable_elastic_ep", False):
        yield "--enable-elastic-ep", "workers that join later would hold no adapters; leave it out"
    if args.kv_sharing_fast_prefill:
        yield "--kv-sharing-fast-prefill", "the self-check needs prompt logprobs; leave it out"
    if (args.speculative_config or {}).get("enable_adaptive_verification"):
        yield "enable_adaptive_verification", "it moves a batch's rows on the GPU; leave it out"
    for connector in connectors_in(args.kv_transfer_config):
        if connector.problem:
            yield connector.name, connector.problem
    if args.default_mm_loras:
        yield "--default-mm-loras", "only `model` picks an adapter; use --lora-modules"
    for module in args.lora_target_modules or ():
        if "lm_head" in module or "embed" in module:
            yield f"--lora-target-modules {module}", _ALWAYS_ADAPTED
    if args.lora_dtype not in (None, "auto", args.dtype):
        yield "--lora-dtype", "LoRAs are checked and run in the model's dtype; set --dtype"
    if args.fully_sharded_loras and current_platform.is_cpu():
        yield "--fully-sharded-loras", "the CPU kernel holds whole factors; leave it out"
