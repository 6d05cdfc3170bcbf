"""A tiny model for each way of drafting tokens, in the form in which such models are published."""

import json
import shutil
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.activated import INVOCATION, activated, ask
from tests.support.classifiers import Classifiers
from tests.support.families import PER_LAYER
from tests.support.hostile import hostile_adapters
from tests.support.isolation import assert_overflows_fail_alone
from tests.support.models import VOCAB, WIDTH, save_tiny_model
from tests.support.parity import (
    TOLERANCES,
    assert_parity,
    every_model,
    gap_to_peft,
    random_tokens,
)
from tests.support.pooled import assert_vectors
from tests.support.saved import GROWN, NEW_IDS, SHRUNK, lora
from tests.support.zoo import Zoo, standard_zoo

_MIXTURE = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_MIXTURE |= {"first_k_dense_replace": 1, "partial_rotary_factor": 0.5}


def _random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)) * shape[-1] ** -0.5


def _save(folder, settings, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    save_file({key: each.clone() for key, each in tensors.items()}, folder / "model.safetensors")
    return {"model": str(folder)}


def _one_layer(model):
    """The model's config and tensors, with the first layer alone and no wrapper in the names."""
    settings = json.loads(Path(model, "config.json").read_text())
    settings |= {"num_hidden_layers": 1}
    settings |= {"layer_types": ["full_attention"]} if "layer_types" in settings else {}
    stored = load_file(f"{model}/model.safetensors").items()
    own = {key.removeprefix("model."): each for key, each in stored if ".layers.1." not in key}
    return settings, own


def _copy(model, folder):
    """The base model drafts for itself, so all its drafts are accepted, and few for an adapter."""
    return {"model": str(shutil.copytree(model, folder))}


def _eagle(model, folder):
    settings, own = _one_layer(model)
    layer = {k: v for k, v in own.items() if k.startswith("layers.") and "input_layernorm" not in k}
    return _save(folder, settings, layer | {"fc.weight": _random(WIDTH, 2 * WIDTH)})


def _eagle3(model, folder):
    """It has a smaller vocabulary of its own, and reads the embedding beside the hidden state."""
    settings, own = _one_layer(model)
    settings |= {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 128}
    settings["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    del own["embed_tokens.weight"]
    own |= {
        k: v.repeat(1, 2) for k, v in own.items() if k[-13:-7] in ("q_proj", "k_proj", "v_proj")
    }
    own |= {"layers.0.hidden_norm.weight": torch.ones(WIDTH), "d2t": torch.full((128,), 10)}
    own |= {"fc.weight": _random(WIDTH, 3 * WIDTH), "lm_head.weight": _random(128, WIDTH)}
    return _save(folder, settings, own)


def _medusa(_, folder):
    sizes = {"hidden_size": WIDTH, "vocab_size": VOCAB, "num_heads": 3, "num_hidden_layers": 1}
    own = {f"blocks.{at}.layers.0.weight": _random(WIDTH, WIDTH) for at in range(3)}
    own |= {f"lm_heads.{at}.weight": _random(VOCAB, WIDTH) for at in range(3)}
    return _save(folder, {"model_type": "medusa", "architectures": ["MedusaModel"], **sizes}, own)


def _dflash(model, folder):
    settings, own = _one_layer(model)
    settings |= {"architectures": ["DFlashDraftModel"], "block_size": 4}
    settings["dflash_config"] = {"mask_token_id": 3, "target_layer_ids": [0, 1]}
    del own["embed_tokens.weight"]
    own |= {"fc.weight": _random(WIDTH, 2 * WIDTH), "hidden_norm.weight": torch.ones(WIDTH)}
    return _save(folder, settings, own)


def _mtp(model, folder):
    """GLM keeps the layer that drafts in the model's own files, behind the last one."""
    deeper = save_tiny_model("glm4_moe", folder, **_MIXTURE, num_hidden_layers=3)
    stored = load_file(file := f"{model}/model.safetensors")
    more = {k: v for k, v in load_file(f"{deeper}/model.safetensors").items() if "layers.2." in k}
    own = {f"{name}.weight": torch.ones(WIDTH) for name in ("enorm", "hnorm", "shared_head.norm")}
    own["eh_proj.weight"] = _random(WIDTH, 2 * WIDTH)
    own["embed_tokens.weight"] = stored["model.embed_tokens.weight"].clone()
    own["shared_head.head.weight"] = stored["lm_head.weight"].clone()
    more |= {f"model.layers.2.{key}": each for key, each in own.items()}
    save_file(stored | more, file, metadata={"format": "pt"})
    return {}


def _assistant(model, folder):
    """Gemma 4's drafter has no cache of its own, and reads that of the model's last layers."""
    settings = json.loads(Path(model, "config.json").read_text())
    settings |= dict.fromkeys(("hidden_size_per_layer_input", "vocab_size_per_layer_input"), 0)
    settings |= {"num_kv_shared_layers": settings["num_hidden_layers"], "hidden_size": 64}
    config = transformers.Gemma4AssistantConfig(text_config=settings, backbone_hidden_size=WIDTH)
    transformers.Gemma4AssistantForCausalLM(config).save_pretrained(folder)
    return {"method": "mtp", "model": str(folder)}


# For each method: the base model's architecture and settings, and what makes its draft.
METHODS = {
    "draft_model": ("llama", {}, _copy),
    "eagle": ("llama", {}, _eagle),
    "eagle3": ("llama", {}, _eagle3),
    "medusa": ("llama", {}, _medusa),
    "dflash": ("qwen3", {}, _dflash),
    "mtp": ("glm4_moe", _MIXTURE | {"num_nextn_predict_layers": 1}, _mtp),
    "gemma4_mtp": ("gemma4_text", PER_LAYER | {"global_head_dim": 128}, _assistant),
    "ngram_gpu": ("llama", {}, lambda *_: {"prompt_lookup_min": 1, "prompt_lookup_max": 3}),
}


def draft_flags(method, model, folder):
    draft = {"method": method, "num_speculative_tokens": 3, **METHODS[method][2](model, folder)}
    return ["--speculative-config", json.dumps(draft)]


class Drafted:
    """A base model with a draft of one method, and an adapter of every kind."""

    def __init__(self, method, folder):
        architecture, changes, _ = METHODS[method]
        model = save_tiny_model(architecture, folder / "model", **changes)
        speculation = draft_flags(method, model, folder / "draft")
        self.zoo = zoo = standard_zoo(model, folder)
        zoo.add("dora", lora(use_dora=True))
        if architecture == "gemma4_text":
            # It takes no soft prompts and no other vocabulary.
            zoo.prompts = {name: zoo.prompts[name] for name in ("prefix", "cartridge")}
        else:
            zoo.add("grown", lora(modules_to_save=["embed_tokens", "lm_head"]), size=GROWN)
            zoo.add("shrunk", lora(), size=SHRUNK)
        zoo.add("head", lora(modules_to_save=["lm_head"]))
        self._classifiers = Classifiers(model, folder)
        config = transformers.AutoConfig.from_pretrained(model)
        if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            self._classifiers.add("verdict", peft.LoraConfig(target_modules=["q_proj"]))
        self.flags = [*zoo.flags(), *speculation, "--max-embedding-adapters", "4"]

    def assert_served(self, server, dtype="float32", *, brief=False):
        """A rig gets it `brief`."""
        zoo, limit = self.zoo, TOLERANCES[dtype]
        models = every_model(zoo)
        assert_parity(server, zoo, models, dtype=dtype, max_tokens=5 if brief else 12)
        assert server.metric("vllm:spec_decode_num_draft_tokens_total") > 0
        # The draft has no rows for the added tokens, whether they are read or generated.
        cases = [(NEW_IDS * 3, {}), ([5, 6], {"allowed_token_ids": NEW_IDS})]
        for ids, more in cases if zoo.sizes else ():
            choice = server.complete("grown", ids, **more)["choices"][0]
            assert gap_to_peft(zoo, "grown", ids, choice, greedy=not more) <= limit
        with server.stream("wide", random_tokens("beside", 4) * 3, max_tokens=8 if brief else 60):
            for name, folder in self._classifiers.folders.items():
                server.add(name, folder)
                # The second time, all but the last token of an input may be cached.
                assert max(self._classifiers.gap(server, name) for _ in range(2)) <= limit
        assert_vectors(server, zoo, dtype, {"qv": "mean", "prefix": "lasttoken"})
        if not brief:
            assert_parity(server, zoo, models, dtype=dtype, echo=True, max_tokens=5)
            self._assert_activation(server, dtype)
        if not brief and "short" in zoo.prompts:
            hostile = hostile_adapters(zoo.model, zoo.folder / "hostile")
            assert_overflows_fail_alone(server, zoo, hostile, rounds=1, dtype=dtype)

    def _assert_activation(self, server, dtype):
        """The base model and the adapters read each other's blocks, in both directions."""
        own, context = Zoo(self.zoo.model, self.zoo.folder), random_tokens("context", 100)
        for name, targets in {
            "guard": ["q_proj", "v_proj"],
            "judge": ["k_proj", "lm_head"],
        }.items():
            server.add(name, own.add(name, activated(target_modules=targets)))
        models = ("guard", "base", "judge", "guard")
        cached = [ask(server, own, m, [*context, *INVOCATION, 9], dtype) for m in models]
        assert cached[0] == 0 < min(cached[1:])
