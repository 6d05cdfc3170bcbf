import io

import pytest
import torch

from adapter_commons.store.files import Store
from adapter_commons.store.packed import PackedCopies
from lora_bridge.factors import Factors, as_lora, is_linear_only
from lora_bridge.lora.cpu_kernel import Kernel, Layer, PackedLora
from tests.support.models import TINY_BASE
from tests.unit.test_cpu_kernel import OTHER, random_factors

FACTORS = Factors(torch.ones(2, 128), torch.ones(128, 2))
LORA = as_lora({"model.layers.0.self_attn.q_proj": FACTORS}, "LORA", TINY_BASE)


@pytest.fixture
def entry(tmp_path):
    store = Store(tmp_path)
    with store.put(LORA) as stored:
        return store, stored.digest, PackedCopies(store, "form")


def made(copies, digest, meanwhile=lambda: None):
    copy = copies.find(digest)
    assert copy.stem and not copy.file.exists()
    copy.file.write_bytes(b"packed" * 100_000)
    meanwhile()
    copies.keep(copy)
    return copies.find(digest)


def touch_weights(store, digest):
    file, stamp = store.path(digest) / "adapter_model.safetensors", store.stamp(digest)
    while store.stamp(digest) == stamp:
        file.write_bytes(file.read_bytes())


def test_a_copy_is_found_again_and_goes_with_its_entry(entry):
    store, digest, copies = entry
    copy = made(copies, digest)
    assert (copy.stem, copy.file.read_bytes()) == (None, b"packed" * 100_000)
    store.verify(digest)
    assert store.collect(digest, lambda _: False) and not copy.file.exists()


@pytest.mark.parametrize("change", ["form", "weights", "one bit", "cut short"])
def test_a_copy_that_may_be_wrong_is_replaced(entry, change):
    store, digest, copies = entry
    file = made(copies, digest).file
    if change == "form":
        copies = PackedCopies(store, "another")
    elif change == "weights":
        touch_weights(store, digest)
    else:
        file.write_bytes(file.read_bytes()[:-1] + b"e" * (change == "one bit"))
    assert [made(copies, digest).file] == list(store.path(digest).glob("packed*"))


def test_no_copy_is_kept_of_files_that_changed_during_the_load(entry):
    store, digest, copies = entry
    assert made(copies, digest, lambda: touch_weights(store, digest)).stem
    assert not list(store.path(digest).glob("packed*"))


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
