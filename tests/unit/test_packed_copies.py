import asyncio
import io
import os

import pytest
import torch

from adapter_commons.errors import UnavailableError
from adapter_commons.store import packed
from adapter_commons.store.files import Store
from adapter_commons.store.packed import PackedCopies
from adapter_cpu.lora.factors import Layer
from adapter_cpu.lora.kernel import Kernel, PackedLora
from lora_bridge.factors import Factors, as_lora, is_linear_only
from tests.support.memory_workers import manager_in_memory
from tests.support.models import TINY_BASE
from tests.unit.test_cpu_kernel import OTHER, random_factors

pytestmark = pytest.mark.usefixtures("two_threads")
FACTORS = Factors(torch.ones(2, 128), torch.ones(128, 2))
LORA = as_lora({"model.layers.0.self_attn.q_proj": FACTORS}, "LORA", TINY_BASE)


@pytest.fixture(autouse=True)
def room(monkeypatch):
    monkeypatch.setattr(packed, "_FREE_BYTES", 0)


@pytest.fixture
def entry(tmp_path):
    store = Store(tmp_path)
    with store.put(LORA) as stored:
        return store, stored.digest, PackedCopies(store, "form")


def made(copies, digest, meanwhile=lambda: None):
    copy = copies.find(digest)
    assert copy.is_new and not copy.file.exists()
    copy.file.write_bytes(b"packed" * 100_000)
    meanwhile()
    copies.keep(copy)
    return copies.find(digest)


def touch_weights(store, digest):
    file, stamp = store.path(digest) / "adapter_model.safetensors", store.stamp(digest)
    while store.stamp(digest) == stamp:
        file.write_bytes(file.read_bytes())


def test_a_copy_outlasts_another_add_and_goes_with_its_entry(entry):
    store, digest, copies = entry
    copy = made(copies, digest)
    assert (copy.is_new, copy.file.read_bytes()) == (False, b"packed" * 100_000)
    with store.put(LORA):
        assert copies.find(digest) == copy
    store.verify(digest)
    assert store.collect(digest, lambda _: False) and not copy.file.exists()


@pytest.mark.parametrize("last_byte", [b"e", b""])
def test_a_damaged_copy_is_replaced(entry, last_byte):
    store, digest, copies = entry
    file = made(copies, digest).file
    file.write_bytes(file.read_bytes()[:-1] + last_byte)
    assert [made(copies, digest).file] == list(store.path(digest).glob("packed*"))


def test_each_form_has_a_copy_of_its_own_until_it_is_old(entry):
    store, digest, copies = entry
    first, second = made(copies, digest), made(PackedCopies(store, "second"), digest)
    assert copies.find(digest) == first != second
    os.utime(first.file, (0, 0))
    third = made(PackedCopies(store, "third"), digest)
    assert set(store.path(digest).glob("packed*")) == {second.file, third.file}


def test_no_copy_is_kept_of_files_that_changed_during_the_load(entry):
    store, digest, copies = entry
    assert made(copies, digest, lambda: touch_weights(store, digest)).is_new
    assert not list(store.path(digest).glob("packed*"))


def test_no_copy_is_made_on_a_disk_that_is_nearly_full_and_the_log_says_so_once(
    entry, monkeypatch, caplog
):
    _, digest, copies = entry
    for reserve in (2**62, 0, 2**62):
        monkeypatch.setattr(packed, "_FREE_BYTES", reserve)
        assert (copies.find(digest) is None) == bool(reserve)
    assert caplog.text.count("no packed copy") == 1


def test_a_copy_that_vanishes_before_the_load_gives_way_to_verified_files(tmp_path):
    async def run():
        async with manager_in_memory(tmp_path) as (manager, workers):

            async def load(_, copy):
                loads.append(copy and copy.file.read_bytes())

            residency, workers.load = manager.residency, load
            residency.verifier.packed = PackedCopies(manager.store, "form")
            with manager.store.put(LORA) as stored:
                residency.verifier.passed_checks(stored.digest)
                for is_damaged in (False, True):
                    copy = made(residency.verifier.packed, stored.digest)
                    if is_damaged:
                        (copy.file.parent / "adapter_model.safetensors").write_bytes(b"rot")
                    await residency.verifier.verify(stored)
                    copy.file.unlink()
                    await residency.verifier.load(stored)

    loads = []
    with pytest.raises(UnavailableError, match="damaged"):
        asyncio.run(run())
    assert loads == [None]


@pytest.mark.parametrize("victim", ["packed-*", "adapter_model.safetensors"])
def test_what_changed_while_a_worker_read_it_is_not_served(tmp_path, victim):
    async def run():
        async with manager_in_memory(tmp_path) as (manager, workers):

            async def load(adapter, copy):
                if not loads:
                    next(manager.store.path(adapter.digest).glob(victim)).write_bytes(b"rot")
                loads.append(bool(copy))
                workers.held.add(adapter.digest)

            residency, workers.load, loads = manager.residency, load, []
            with manager.store.put(LORA) as stored:
                residency.verifier.passed_checks(stored.digest)
                if victim == "packed-*":
                    residency.verifier.packed = PackedCopies(manager.store, "form")
                    made(residency.verifier.packed, stored.digest)
                await residency.verifier.verify(stored)
                try:
                    await residency.verifier.load(stored)
                except UnavailableError as error:
                    loads.append("damaged" in str(error) and "refused")
                return loads, len(workers.held)

    expected = ([True, False], 1) if victim == "packed-*" else ([False, "refused"], 0)
    assert asyncio.run(run()) == expected


def test_files_that_are_damaged_while_they_are_read_are_refused(entry):
    store, digest, _ = entry
    with store.reading(digest), store.put(LORA):
        pass
    with pytest.raises(UnavailableError, match="damaged"), store.reading(digest) as folder:
        (folder / "adapter_model.safetensors").write_bytes(b"rot")


def test_only_plain_factors_are_packed():
    assert is_linear_only(LORA.tensors)
    assert not is_linear_only({**LORA.tensors, "a.scale": torch.ones(2)})
    of_experts = Factors(FACTORS.a[None], FACTORS.b[None])
    for other in ({"lm_head": FACTORS}, {"model.embed_tokens": FACTORS}, {"experts.a": of_experts}):
        assert not is_linear_only(LORA.tensors | as_lora(other, "LORA", TINY_BASE).tensors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_restored_lora_adds_exactly_what_it_did(dtype):
    torch.manual_seed(0)
    layer = Layer(1, 37, (19, 1, 70))
    factors = {OTHER: random_factors(2, OTHER, dtype)}
    factors[layer] = [None, *random_factors(21, layer, dtype)[1:]]
    loras, stream = {1: PackedLora(factors, 4, dtype), 2: PackedLora({}, 4, dtype)}, io.BytesIO()
    loras[1].save(stream)
    loras[2].restore(io.BytesIO(stream.getvalue()))
    with pytest.raises(AssertionError):
        PackedLora({}, 4, dtype).restore(io.BytesIO(stream.getvalue()[:-1]))
    kernel, x, y = Kernel(dtype), torch.randn(1, 37).expand(2, 37).to(dtype), torch.zeros(2, 90)
    kernel.plan([1, 2], loras)
    kernel.add(y, x, layer)
    assert y[0, 19:].all() and torch.equal(y[0], y[1]) and loras[2].rank == 21
