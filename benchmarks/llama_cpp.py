"""llama.cpp's server, with the benchmark's model and LoRAs in 16 bits, on loopback.

`LLAMA_SERVER` names a program to measure in the place of conda-forge's.
"""

import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from statistics import harmonic_mean
from typing import Any

import httpx
import psutil
import torch
import transformers
from safetensors.torch import load_file

from adapter_cpu.native.tiles import MULTIPLIES_BFLOAT16
from adapter_server.bench.workload import Workload
from benchmarks import adapters
from benchmarks.servers import Ours
from tests.support.models import SMOLLM

BUILD = "9222"
_HOME = adapters.WORK / f"llama.cpp-{BUILD}"
# Each workload gets the quickest of these.
SETTINGS = {
    f"flash attention {flash}, {kind} KV cache": ("--flash-attn", flash, flag)
    for flash in ("on", "off")
    for kind, flag in (("one", "--kv-unified"), ("a split", "--no-kv-unified"))
}


class LlamaCpp(Ours):
    def __init__(self, *flags: object, loras: Sequence[str] = (), model: str = SMOLLM) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port, self._loras = probe.getsockname()[1], list(loras)
        self._flags = ["--model", _model_file(model), *flags]
        if loras:
            self._flags += ["--lora", ",".join(str(_lora_file(name)) for name in loras)]
        super().__init__()

    def rate(self, workload: Workload) -> float:
        bodies = workload.bodies()
        for body in bodies if self._loras else ():
            body["lora"] = [{"id": self._loras.index(body["model"]), "scale": 1}]
        # This server may close a connection after a stream, so none is used twice.
        size = workload.concurrency
        batches = (bodies[first : first + size] for first in range(0, len(bodies), size))
        return harmonic_mean([self.load(batch, size).requests_per_second for batch in batches])

    def _command(self, _: Sequence[object]) -> list[str]:
        flags = [*self._flags, "--threads", psutil.cpu_count(), "--parallel", 32, "--cache-ram", 0]
        flags += ["--ctx-size", 32 * 256, "--offline", "--no-ui", "--log-verbosity", 1]
        flags += ["--host", "127.0.0.1", "--port", self._port]
        return [_program(), *map(str, flags)]

    def _ready_url(self) -> str | None:
        url = f"http://127.0.0.1:{self._port}"
        with suppress(httpx.TransportError):
            return url if self.http.get(f"{url}/health").is_success else None
        return None


def title() -> str:
    said = subprocess.check_output([_program(), "--version"], stderr=subprocess.STDOUT, text=True)
    return "llama.cpp " + re.findall(r"version: (\S+)", said)[0]


@cache
def _program() -> str:
    own = _HOME / "conda" / "bin" / "llama-server"
    if not (os.getenv("LLAMA_SERVER") or own.exists()):
        create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"]
        subprocess.run([*create, "--prefix", own.parents[1], f"llama.cpp={BUILD}=cpu*"], check=True)
    return os.getenv("LLAMA_SERVER") or str(own)


@cache
def _gguf() -> Any:
    """Installs its makers' package for writing its files."""
    if not (_HOME / "python").exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "gguf==0.19.0"]
        subprocess.run([*install, "--target", _HOME / "python"], check=True)
    sys.path.append(str(_HOME / "python"))
    import gguf

    return gguf


@cache
def _model_file(source: str) -> Path:
    writer = _gguf().GGUFWriter(path := _HOME / f"{Path(source).name}.gguf", "llama")
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    config, tokenizer = model.config, transformers.AutoTokenizer.from_pretrained(source)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    # The server answers 500 to an output that is not UTF-8, and random prompts lead to those.
    tokens = enumerate(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    broken = "\N{REPLACEMENT CHARACTER}"
    writer.add_token_list([f"<{at}>" if broken in tokenizer.decode(at) else t for at, t in tokens])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    for key, weight in model.named_parameters():
        _add(writer, key.removesuffix(".weight"), "", weight.detach(), config.head_dim)
    return _written(writer, path)


@cache
def _lora_file(name: str) -> Path:
    writer, folder = (
        _gguf().GGUFWriter(path := _HOME / f"{name}.gguf", "llama"),
        adapters.folder(name),
    )
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    alpha = json.loads((folder / "adapter_config.json").read_text())["lora_alpha"]
    writer.add_float32("adapter.lora.alpha", alpha)
    head = transformers.AutoConfig.from_pretrained(SMOLLM).head_dim
    for key, factor in load_file(folder / "adapter_model.safetensors").items():
        module, which, _ = key.removeprefix("base_model.model.").rsplit(".", 2)
        _add(writer, module, f".{which.lower()}", factor, head)
    return _written(writer, path)


def _add(writer: Any, module: str, suffix: str, weight: torch.Tensor, head: int) -> None:
    """llama.cpp turns neighbouring columns of a head, where Transformers turns its two halves."""
    if module.endswith(("q_proj", "k_proj")) and suffix != ".lora_a":
        weight = weight.unflatten(0, (-1, 2, head // 2)).transpose(1, 2).flatten(0, 2)
    name = _names().get_name(module)
    if weight.ndim == 2 and MULTIPLIES_BFLOAT16:
        raw, kind = weight.bfloat16().view(torch.uint8), _gguf().GGMLQuantizationType.BF16
        writer.add_tensor(f"{name}.weight{suffix}", raw.numpy(), raw_dtype=kind)
    else:
        values = weight.half() if weight.ndim == 2 else weight.float()
        writer.add_tensor(f"{name}.weight{suffix}", values.numpy())


@cache
def _names() -> Any:
    layers = transformers.AutoConfig.from_pretrained(SMOLLM).num_hidden_layers
    return _gguf().get_tensor_name_map(_gguf().MODEL_ARCH.LLAMA, layers)


def _written(writer: Any, path: Path) -> Path:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
