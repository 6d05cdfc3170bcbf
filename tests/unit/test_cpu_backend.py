"""vLLM's real layers with the CPU's kernels in this process, against PEFT in float32."""

import errno
import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.platforms import current_platform

from adapter_commons.identity.adapter import Kind
from adapter_commons.store import packed
from adapter_commons.store.files import Store
from adapter_commons.worker.step import Stamp
from adapter_server.bridge.worker.cpu import direct_pass
from adapter_server.bridge.worker.cpu.decoder_stages import DecoderStages
from adapter_server.bridge.worker.cpu.packing import why_no_packing
from tests.support.cpu_model import CpuModel, one_rank, request
from tests.support.models import CONTEXT, save_tiny_model
from tests.support.zoo import Zoo
from tests.unit.test_packed_copies import LORA

pytestmark = [
    pytest.mark.usefixtures("two_threads"),
    pytest.mark.skipif(
        not current_platform.is_cpu() or bool(why_no_packing()), reason="needs our CPU kernels"
    ),
]
# Of a row's difference from PEFT, as a share of its norm.
TOLERANCES = {"float32": 5e-5, "float16": 1e-2, "bfloat16": 8e-2}
ALL_ON = "CPU kernels: LoRA kernel on; packed weights on; direct pass on"
SOFT_ROWS = 5


def rope(kind, **settings):
    settings |= {"rope_type": kind, "rope_theta": 1e4}
    return {"rope_parameters": settings}


def sizes(heads, kv_heads, head, width, inner):
    names = ("num_attention_heads", "num_key_value_heads", "head_dim")
    given = dict(zip(names, (heads, kv_heads, head), strict=True))
    return given | {"hidden_size": width, "intermediate_size": inner}


BIASES = {"attention_bias": True, "mlp_bias": True}
TRAINED = {"factor": 4.0, "original_max_position_embeddings": CONTEXT // 4}
LLAMA_3 = rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED)
DIRECT = {
    "llama, biases, no groups": ("llama", "float32", BIASES | sizes(3, 3, 32, 48, 80)),
    "llama 3, one kv head": ("llama", "bfloat16", LLAMA_3 | sizes(7, 1, 64, 112, 208)),
    "llama, linear rope, heads of 80": (
        *("llama", "float16"),
        rope("linear", factor=2.0) | sizes(2, 1, 80, 96, 112),
    ),
    "qwen 2, yarn": ("qwen2", "float32", rope("yarn", **TRAINED)),
    "qwen 2, three layers": ("qwen2", "float16", {"num_hidden_layers": 3}),
    "qwen 3, heads of 128": ("qwen3", "float32", sizes(6, 2, 128, 144, 400)),
    "qwen 3, one layer": ("qwen3", "bfloat16", {"num_hidden_layers": 1}),
    "phi 3, which inherits llama's layers": ("phi3", "float32", sizes(4, 2, 32, 128, 192)),
    "phi 3, sliding window": ("phi3", "float32", sizes(2, 2, 64, 128, 64) | {"sliding_window": 8}),
}
FACTORS = {"short_factor": [1.5] * 32, "long_factor": [1.5] * 32}
NOT_DIRECT = {
    "a layer's width is no multiple of 16": ("llama", {"intermediate_size": 100}),
    "it lacks this model's kind of rotary embedding": (
        "llama",
        rope("longrope", original_max_position_embeddings=CONTEXT, **FACTORS),
    ),
    "it does not know the layers of vLLM's MistralForCausalLM": ("mistral", {}),
}


@pytest.fixture(scope="module", autouse=True)
def rank(tmp_path_factory):
    with one_rank(tmp_path_factory.mktemp("rank")):
        yield


def made_zoo(folder, architecture="llama", **changes):
    """Its norms and biases are not neutral, and its LoRAs have mixed ranks and layers."""
    model = save_tiny_model(architecture, folder / "model", **changes)
    weights = load_file(file := f"{model}/model.safetensors")
    noisy = {name: w + torch.randn_like(w) / 4 for name, w in weights.items() if w.ndim == 1}
    save_file(weights | noisy, file, metadata={"format": "pt"})
    zoo = Zoo(model, folder)
    zoo.add_lora("wide", r=3, lora_alpha=3)
    zoo.add_lora("deep", r=20, lora_alpha=20, target_modules=["v_proj", "o_proj", "up_proj"])
    return zoo


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    return made_zoo(tmp_path_factory.mktemp("zoo"))


def loaded(zoo, *args, **settings):
    model = CpuModel(zoo.model, *args, **settings)
    for name, folder in zoo.loras.items():
        model.load_lora(name, folder)
    return model


def assert_like_peft(model, zoo, dtype):
    """Prompts, and then more rows behind them. Two rounds share a soft prompt's rows."""
    torch.manual_seed(0)
    rows = partial(torch.normal, 0, 0.08)
    width, loras = model.model_config.get_hidden_size(), ["wide", None, "deep", "wide", None]
    soft, stamps = rows((SOFT_ROWS, width)), {Kind.SOFT_PROMPT: Stamp("soft", SOFT_ROWS)}
    for reads_all in (False, True):
        texts = [rows((length, width)) for length in (9, 40, 2, 35, 11)]
        texts[3][:SOFT_ROWS] = soft
        with torch.no_grad():
            outputs = (
                zoo.reference(lora or "base")(inputs_embeds=text[None], output_hidden_states=True)
                for lora, text in zip(loras, texts, strict=True)
            )
            expected = [output.hidden_states[-1][0] for output in outputs]
        firsts = (8, 33, 1, 30, 1)
        for spans in ([slice(0, first) for first in firsts], [slice(f, None) for f in firsts]):
            requests = [
                request(text[span], span.start, lora, stamps if text is texts[3] else None)
                for text, span, lora in zip(texts, spans, loras, strict=True)
            ]
            found = model.step(*requests, reads_all=reads_all)
            wanted = [e[s][-len(f) :] for e, s, f in zip(expected, spans, found, strict=True)]
            gaps = (torch.cat(found) - torch.cat(wanted)).norm(dim=1) / torch.cat(wanted).norm(
                dim=1
            )
            assert gaps.max() < TOLERANCES[dtype]


@pytest.mark.parametrize(("architecture", "dtype", "changes"), DIRECT.values(), ids=DIRECT)
def test_the_direct_pass_matches_peft(tmp_path, monkeypatch, architecture, dtype, changes):
    zoo = made_zoo(tmp_path, architecture, **changes)
    model, reuses = loaded(zoo, dtype), []
    assert model.backend.summary() == ALL_ON
    sparingly = direct_pass.DirectPass._run_sparingly

    def run_and_note(*args):
        reuses.append(len(args[3].known))
        return sparingly(*args)

    monkeypatch.setattr(direct_pass.DirectPass, "_run_sparingly", run_and_note)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(model.model.model.layers[0], "forward", None)
    assert_like_peft(model, zoo, dtype)
    assert reuses == ([] if "sliding_window" in changes else [0, 0, SOFT_ROWS])


@pytest.mark.parametrize("reason", NOT_DIRECT)
def test_other_models_keep_vllms_layers_and_the_line_says_why(tmp_path, reason):
    architecture, changes = NOT_DIRECT[reason]
    zoo = made_zoo(tmp_path, architecture, **changes)
    model = loaded(zoo)
    assert model.backend.summary() == ALL_ON.replace("pass on", f"pass off ({reason})")
    assert_like_peft(model, zoo, "float32")


@pytest.mark.parametrize(("kernels", "dtype"), [("lora", "float32"), ("off", "bfloat16")])
def test_the_flag_turns_kernels_off(zoo, kernels, dtype):
    model, off = loaded(zoo, dtype, kernels), f"off (--cpu-kernels {kernels})"
    lora = "on" if kernels == "lora" else off
    line = f"CPU kernels: LoRA kernel {lora}; packed weights {off}; direct pass {off}"
    assert model.backend.summary() == line
    assert not any(hasattr(layer, "panels") for layer in model.model.modules())
    assert bool(model.backend.packed_files) == (kernels == "lora")
    assert_like_peft(model, zoo, dtype)


def test_a_newer_vllm_is_named(zoo, monkeypatch):
    monkeypatch.setattr(direct_pass.patches.DECODE, "_until", (0, 1))
    assert "direct pass off (it knows vLLM's layers up to" in CpuModel(zoo.model).backend.summary()


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        ("parallel_config", "world_size", 2, "it takes no tensor parallelism"),
        ("compilation_config", "mode", 3, "the model is compiled; --enforce-eager turns that off"),
        (None, "speculative_config", SimpleNamespace(method="eagle"), "it takes no draft model"),
    ],
)
def test_a_flag_that_rules_the_pass_out_is_named(zoo, owner, name, value, reason):
    model = CpuModel(zoo.model)
    config = model.vllm_config
    setattr(getattr(config, owner) if owner else config, name, value)
    assert direct_pass.why_no_direct_pass(model.model, config, model.loras) == reason


def test_the_check_fits_the_smallest_step(zoo):
    model = CpuModel(zoo.model, max_num_batched_tokens=1, max_num_seqs=1)
    assert model.backend.summary() == ALL_ON


def without_loras(linear, stages, op, layer, *args):
    return linear(stages, op, layer.base_layer, *args)


def keeping_the_first(keep_only, stages, rows):
    return keep_only(stages, rows * 0)


def keeping_zeros(keep, cache, reuse, values):
    keep(cache, reuse, values * 0)


def in_another_block(describe, attention, caches, step, slots, places):
    step.block_table[:], slots[:] = step.block_table.flip(0), slots ^ 32
    describe(attention, caches, step, slots, places)


def failing(*_):
    raise AttributeError("moved")


FAULTS = {
    "its outputs around vLLM's attention differ": (DecoderStages, "_linear", without_loras),
    "its keys and values differ": (direct_pass.OwnAttention, "describe", in_another_block),
    "its outputs beside skipped rows differ": (DecoderStages, "keep_only", keeping_the_first),
    "its outputs with reused rows differ": (direct_pass.ComputedRows, "keep", keeping_zeros),
    "its comparison with vLLM's layers fails": (direct_pass.OwnAttention, "prepare", failing),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_broken_pass_gives_way(zoo, monkeypatch, words):
    owner, name, fault = FAULTS[words]
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: fault(sound, *args))
    model = loaded(zoo)
    assert f"direct pass off ({words}" in model.backend.summary()
    assert_like_peft(model, zoo, "float32")


@pytest.fixture
def entry(tmp_path, monkeypatch):
    """A store, and the digest of a LoRA in it."""
    monkeypatch.setattr(packed, "_FREE_BYTES", 0)
    store = Store(tmp_path)
    with store.put(LORA) as stored:
        return store, stored.digest


def pack(model, store, digest):
    """As the first load of the LoRA "wide" does."""
    copies = packed.PackedCopies(store, model.backend.packed_files.form())
    copy = copies.find(digest)
    assert copy.is_new
    model.backend.packed_files.write(model.request_for("wide"), copy.file)
    copies.keep(copy)


def test_a_packed_copy_serves_the_next_worker_unless_its_dtype_differs(zoo, entry):
    store, digest = entry
    pack(loaded(zoo), store, digest)

    model = CpuModel(zoo.model)
    copy = packed.PackedCopies(store, model.backend.packed_files.form()).find(digest)
    assert not copy.is_new
    model.backend.packed_files.read(model.request_for("wide"), copy.file)
    model.load_lora("deep", zoo.loras["deep"])
    assert_like_peft(model, zoo, "float32")
    other = CpuModel(zoo.model, "bfloat16").backend.packed_files.form()
    assert packed.PackedCopies(store, other).find(digest).is_new


@pytest.mark.parametrize("failing_step", ["open", "write", "replace"])
def test_a_failed_write_of_a_packed_copy_costs_only_the_copy(zoo, entry, monkeypatch, failing_step):
    model, (store, digest) = loaded(zoo), entry
    files, sound = set(store.path(digest).iterdir()), Path.open

    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def open_on_a_full_disk(file, mode="r", *args, **kwargs):
        if mode != "wb":
            return sound(file, mode, *args, **kwargs)
        if failing_step == "open":
            fail()
        file.touch()
        return sound(Path("/dev/full"), mode)

    with monkeypatch.context() as disk:
        broken = ("replace", fail) if failing_step == "replace" else ("open", open_on_a_full_disk)
        disk.setattr(Path, *broken)
        pack(model, store, digest)
    assert set(store.path(digest).iterdir()) == files
    assert_like_peft(model, zoo, "float32")
    pack(model, store, digest)
    assert len(list(store.path(digest).glob("packed-*"))) == 1
