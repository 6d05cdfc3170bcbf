"""What the reader, `check`, merges and exports make of a trained vision tower."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers

from adapter_commons.errors import AdapterError
from adapter_commons.identity.options import NO_OPTIONS
from adapter_commons.store.files import digest_of
from adapter_server.kinds import read_adapter
from adapter_server.releases.fingerprint import fingerprint_of
from lora_bridge.factors import canonical_factors, is_linear_only, is_vision
from lora_bridge.lora.merge import merge
from tests.support.folders import edit_config, edit_tensors, rename_keys, tensors_of
from tests.support.models import describe
from tests.support.vision import picture
from tests.unit.test_check import check as check
from tests.unit.test_export import exported
from tests.unit.test_models import changes, refusal, zoo_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TRAINED = ("tower", "tower-alone", "tower-dora", "tower-ia3", "tower-biases", "connector")


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return zoo_of("Gemma 3", tmp_path_factory)


def read(zoo, name):
    return read_adapter(zoo.loras[name], describe(zoo.model))


def test_only_a_tower_that_was_trained_is_kept(gemma):
    idle = read(gemma, "all")
    assert not (idle.has_tower or any(map(is_vision, idle.tensors)))
    for name in TRAINED:
        lora = read(gemma, name)
        assert (lora.has_tower, lora.is_text_only, lora.warnings[1:]) == (True, False, ())
        # A packed copy would lack the tower.
        assert not is_linear_only(lora.tensors)
    dora = peft.LoraConfig(target_modules=["q_proj"], use_dora=True)
    ia3 = peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    for noise in (0, 0.01):
        for config in (dora, ia3):
            folder = gemma.add(name := f"{config.peft_type}-{noise}", config, noise=noise)
            edit_tensors(folder, {k: 0 * t for k, t in tensors_of(folder).items() if "lora_B" in k})
            assert read(gemma, name).has_tower == bool(noise)


@pytest.mark.parametrize("name", ["usual", "tower", "tower-alone", "connector"])
def test_the_names_of_transformers_4_give_the_same_adapter(gemma, name, tmp_path):
    older = shutil.copytree(gemma.loras[name], tmp_path / "older")
    rename_keys(older, "model.model.language_model.", "model.language_model.model.")
    rename_keys(older, "model.model.vision_tower.", "model.vision_tower.vision_model.")
    rename_keys(older, "model.model.multi_modal_projector.", "model.multi_modal_projector.")
    assert digest_of(read_adapter(older, describe(gemma.model))) == digest_of(read(gemma, name))


def test_a_tower_of_another_model_is_refused(gemma, tmp_path):
    folder = shutil.copytree(gemma.loras["connector"], tmp_path / "other")
    key = next(key for key in tensors_of(folder) if "mm_input_projection" in key)
    edit_tensors(folder, {key: torch.ones(3, 3)})
    assert "serve it on the model that it was trained for" in refusal(folder, gemma)
    edit_tensors(
        folder, {key: torch.full_like(tensors_of(gemma.loras["connector"])[key], torch.inf)}
    )
    assert "NaN or infinite" in refusal(folder, gemma)


def test_what_cannot_be_applied_leaves_the_adapter_to_text_and_says_why(gemma, tmp_path):
    folder = shutil.copytree(gemma.loras["tower"], tmp_path / "activated")
    edit_config(folder, alora_invocation_tokens=[4, 5])
    lora = read_adapter(folder, describe(gemma.model))
    assert (lora.is_text_only, lora.has_tower) == (True, False)
    assert any("text alone, since an activated LoRA" in warning for warning in lora.warnings)
    gemma.add("conv-dora", peft.LoraConfig(target_modules=["patch_embedding"], use_dora=True))
    assert "which is no linear layer" in refusal(gemma.loras["conv-dora"], gemma)


def test_check_says_whether_images_are_served(check, gemma):
    for name in TRAINED:
        said = check(gemma.loras[name], model=gemma.model)[1]
        assert "with a trained vision tower\nIt fits, with no further flag" in said
    flags = ["--compilation-config", '{"compile_mm_encoder": true}', "--json"]
    verdict = json.loads(check(gemma.loras["tower"], *flags, model=gemma.model)[1])
    assert (verdict["fits"], verdict["is_text_only"]) == (True, True)
    assert "restart without compile_mm_encoder" in verdict["warnings"][0]
    assert check(gemma.loras["tower"], "--enable-tower-connector-lora", model=gemma.model)[0] == 0


def test_towers_merge_unless_a_part_was_saved_whole(gemma):
    base, idle, trained = describe(gemma.model), read(gemma, "all"), read(gemma, "tower")
    merged = merge([(idle, 1), (trained, 0.5)], base, 2**30)
    assert merged.has_tower
    for name in filter(is_vision, canonical_factors(trained.tensors)):
        assert changes(merged)[name].allclose(0.5 * changes(trained)[name], atol=1e-6)
    with pytest.raises(AdapterError, match=r"replaces .* whole"):
        merge([(idle, 1), (read(gemma, "connector"), 1)], base, 2**30)


def test_a_flag_whose_tower_was_left_out_before_is_read_again(gemma):
    def fingerprint(adapter):
        return fingerprint_of(gemma.loras["tower"], NO_OPTIONS, adapter, describe(gemma.model))

    assert fingerprint(read(gemma, "tower")) != fingerprint(read(gemma, "all"))


def test_peft_sees_an_image_the_same_with_an_export(gemma, tmp_path):
    image = [{"role": "user", "content": [{"type": "image", "image": picture(0)}]}]
    processor = transformers.AutoProcessor.from_pretrained(gemma.model)
    inputs = processor.apply_chat_template(
        image, tokenize=True, return_dict=True, return_tensors="pt"
    )
    folders = {name: gemma.loras[name] for name in TRAINED}
    for name, folder in exported(gemma.model, folders, tmp_path, model_type="gemma3_text").items():
        again = peft.PeftModel.from_pretrained(copy.deepcopy(gemma._base), folder)
        with torch.no_grad():
            gap = again(**inputs).logits - gemma.reference(name)(**inputs).logits
        assert gap.abs().max() < 1e-3, name
        assert read_adapter(folder, describe(gemma.model)).has_tower


def test_parts_of_a_tower_that_training_has_not_reached_are_left_out(gemma):
    targets = ["q_proj", "patch_embedding", "position_embedding"]
    gemma.add("unreached", peft.LoraConfig(target_modules=targets, bias="all"), noise=0)
    assert not read(gemma, "unreached").has_tower


def test_tensors_and_a_config_that_disagree_are_not_applied(gemma, tmp_path):
    lacking = shutil.copytree(gemma.loras["connector"], tmp_path / "lacking")
    edit_tensors(lacking, dict.fromkeys(filter(is_vision, tensors_of(lacking))))
    assert "lacks the weights of 'model.multi_modal_projector'" in refusal(lacking, gemma)
    untargeted = shutil.copytree(gemma.loras["tower-alone"], tmp_path / "untargeted")
    edit_config(untargeted, exclude_modules=["patch_embedding"])
    assert "so PEFT would ignore those tensors" in refusal(untargeted, gemma)
