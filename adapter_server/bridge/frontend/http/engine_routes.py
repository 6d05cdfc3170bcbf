"""The routes that RL trainers need of vLLM's dev mode, as admin routes."""

import json
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query

from adapter_server.bridge.frontend.generation.client import AdapterEngineClient
from adapter_server.http.routers import own_router

_Mode = Literal["abort", "wait", "keep"]
# vLLM's own route shows everything, with tokens, paths and the environment.
_SHOWN = {
    "model_config": "dtype max_model_len quantization served_model_name logprobs_mode max_logprobs "
    "return_sampling_mask enable_sleep_mode",
    "lora_config": "max_loras max_lora_rank max_cpu_loras lora_dtype",
    "parallel_config": "data_parallel_size tensor_parallel_size pipeline_parallel_size",
    "scheduler_config": "max_num_seqs max_num_batched_tokens",
    "cache_config": "block_size enable_prefix_caching",
}


def engine_router(client: AdapterEngineClient) -> APIRouter:
    router, pauses = own_router("Engine", prefix=""), client.pauses

    @router.post("/pause")
    async def pause(mode: _Mode = "abort", clear_cache: bool = True) -> dict[str, str]:
        """Run no step until `/resume`, or for `--max-pause-seconds`."""
        await pauses.pause_generation(mode=mode, clear_cache=clear_cache)
        return {"status": "paused"}

    @router.post("/resume")
    async def resume() -> dict[str, str]:
        await pauses.resume_generation()
        return {"status": "resumed"}

    @router.get("/is_paused")
    async def is_paused() -> dict[str, bool]:
        return {"is_paused": pauses.state != "running"}

    @router.post("/sleep")
    async def sleep(level: int = 1, mode: _Mode = "abort") -> dict[str, Any]:
        """Free the device's memory until `/wake_up`."""
        pauses.check_sleep(level)
        await pauses.sleep(level, mode)
        return {"status": "sleeping", "level": level}

    @router.post("/wake_up")
    async def wake_up(
        tags: Annotated[list[Literal["weights", "kv_cache", "scheduling"]] | None, Query()] = None,
    ) -> dict[str, Any]:
        return {"status": "awake" if await pauses.wake_up(tags) else "sleeping", "tags": tags}

    @router.get("/is_sleeping")
    async def is_sleeping() -> dict[str, bool]:
        return {"is_sleeping": await client.is_sleeping()}

    @router.get("/server_info")
    async def server_info(config_format: Literal["text", "json"] = "text") -> dict[str, Any]:
        """The settings that a trainer checks."""
        configs = {name: getattr(client.vllm_config, name) for name in _SHOWN}
        shown = {
            name: config and {field: getattr(config, field, None) for field in _SHOWN[name].split()}
            for name, config in configs.items()
        }
        text = json.dumps(shown, default=str)
        return {"vllm_config": text if config_format == "text" else json.loads(text)}

    return router
