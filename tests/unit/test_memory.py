"""What a server sets aside, on the host and on the device."""

from dataclasses import replace

import pytest
import torch

from adapter_commons.identity.adapter import Kind
from adapter_commons.kind import Machine
from adapter_commons.worker.step import Step
from adapter_server.bridge.frontend.startup.flags import parse_serve_flags
from adapter_server.startup.memory import free_memory
from lora_bridge.factors import EMBEDDING, Factors, factor_keys
from lora_bridge.lora.kind import Loras
from lora_bridge.lora.vocabulary import VocabularyLoras
from tests.support.holders import segment, site
from tests.support.models import describe, save_tiny_model

MIB = 2**20


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": 100 * MIB, "memory.stat": f"anon {30 * MIB}\nfile {70 * MIB}\nshmem {MIB}"},
        {
            "a/b/memory.max": "max",
            "a/memory.max": 100 * MIB,
            "a/memory.stat": f"anon {31 * MIB}\nshmem 0",
            "memory.max": 200 * MIB,
            "memory.stat": f"anon {40 * MIB}\nshmem 0",
        },
        {
            "memory/memory.limit_in_bytes": 100 * MIB,
            "memory/memory.stat": f"total_cache {60 * MIB}\ntotal_rss {31 * MIB}\ntotal_shmem 0",
        },
    ],
)
def test_a_cgroups_limit_counts_and_its_page_cache_is_free(tmp_path, files):
    everything = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (everything | {"proc/self/cgroup": "4:memory:/c\n0::/a/b\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert free_memory(tmp_path) == 69 * MIB


def test_the_loras_of_a_gpu_fit_into_a_quarter_of_the_memory_once_they_are_page_locked(tmp_path):
    # Just over a power of two, where the rounding costs most.
    base = describe(save_tiny_model("llama", tmp_path, intermediate_size=1032))
    base = replace(base, dtype=torch.float16)
    factors = [
        64 * width * 2
        for name, shape in base.checkpoint.modules.items()
        if name.endswith("_proj")
        for width in (shape.inputs, shape.outputs)
    ]
    locked = sum(next(2**n for n in range(40) if 2**n >= size) for size in factors)
    flags = parse_serve_flags(["m"])
    assert Loras().size(flags, base, Machine(False, 4 * 50 * locked), []).loaded == 50
    assert Loras().size(flags, base, Machine(True, 4 * 50 * sum(factors)), []).loaded == 50


def test_embedding_and_head_loras_take_device_memory_only_while_they_are_loaded(monkeypatch):
    made, empty = [], torch.empty

    def counted(*shape, **options):
        tensor = empty(*shape, **options)
        made.extend([tensor.numel()] if "device" in options else [])
        return tensor

    monkeypatch.setattr(torch, "empty", counted)
    holder = VocabularyLoras(site(), 2)
    holder.load("plain", dict(zip(factor_keys("q_proj"), (torch.ones(1, 1),) * 2, strict=True)))
    assert not any(made)

    loras = {}
    for name, rank in (("a", 2), ("b", 4), ("c", 1)):
        lora = loras[name] = Factors(torch.randn(rank, 50), torch.randn(16, rank))
        holder.load(name, dict(zip(factor_keys(EMBEDDING), (lora.a, lora.b), strict=True)))
        embeds, ids = torch.zeros(len(loras), 16), torch.arange(len(loras))
        holder.apply(
            Step([segment(Kind.LORA, n, at, 1) for at, n in enumerate(loras)], ids, embeds)
        )
        expected = [each.b @ each.a[:, at] for at, each in enumerate(loras.values())]
        torch.testing.assert_close(embeds, torch.stack(expected))
    assert [size for size in made if size] == [2 * 66, 2 * 4 * 66]
    for name in loras:
        holder.drop(name)
    assert made[-1] == 0
