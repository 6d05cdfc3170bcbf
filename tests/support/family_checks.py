"""Gives a family of models one adapter of each of its kinds, and compares a server with PEFT."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import families
from tests.support.classifiers import Classifiers
from tests.support.experts import add_expert_loras
from tests.support.models import save_tiny_model
from tests.support.parity import TOLERANCES, assert_parity, concurrently, gap_to_peft, random_tokens
from tests.support.pooled import assert_vectors
from tests.support.vision import as_url, picture, save_vision_model
from tests.support.zoo import Zoo

_CONNECTORS = ("visual.merger", "multi_modal_projector", "embed_vision")
_NOT_LINEAR = torch.nn.Conv2d | torch.nn.Conv3d | torch.nn.Embedding
_ZERO_AT_FIRST = ("bias", "correct_output_scale")
_ALL = {"r": 4, "lora_alpha": 4, "target_modules": "all-linear"}


class FamilyZoo(Zoo):
    def __init__(self, family, folder):
        self.kinds, self.blind = family.kinds, set()
        if families.IMAGES in self.kinds:
            model = save_vision_model(family.model_type, folder / "model", **family.changes)
        else:
            model = save_tiny_model(family.model_type, folder / "model", **family.changes)
        _give_biases(model)
        super().__init__(model, folder)
        self.classifiers = Classifiers(model, folder)
        with warnings.catch_warnings(action="ignore"):
            self._add_all()

    def flags(self):
        """Gemma 4 may have to see a video in one step, which would need a far larger one."""
        looks_ahead = getattr(self._base.config.get_text_config(), "use_bidirectional_attention", 0)
        return [*super().flags(), *(["--limit-mm-per-prompt", '{"video": 0}'] * bool(looks_ahead))]

    def _add_all(self):
        modules = [name for name, _ in self._base.named_modules() if not _is_tower(name)]
        fused = ("q_proj", "v_proj", "qkv_proj", "c_attn", "query_key_value", "in_proj_z")
        usual = [name for name in fused if any(module.endswith(name) for module in modules)]
        # In Gemma 4's tower, PEFT cannot adapt the modules of those names.
        if self._base.config.model_type == "gemma4":
            usual = [module for module in modules if module.endswith(fused)]
        self.add("all", peft.LoraConfig(**_ALL), before_saving=_reset_tower)
        self.add("usual", peft.LoraConfig(r=4, target_modules=usual), before_saving=_reset_tower)
        inner = [module for module in modules if module.endswith((*fused, "in_proj_qkv"))]
        self.add("dora", peft.LoraConfig(r=4, target_modules=inner, use_dora=True))
        if families.SOFT in self.kinds:
            self.add_prompt("soft", 11)
        if families.PREFIX in self.kinds:
            self.add_prefix("prefix", 9)
        if families.EXPERTS in self.kinds:
            add_expert_loras(self)
        if families.IMAGES in self.kinds:
            self._add_towers(inner)
            self.add("ends", peft.LoraConfig(r=4, target_modules=["embed_tokens", "lm_head"]))
            whole = {"target_modules": inner, "modules_to_save": ["embed_tokens"]}
            self.add("whole", peft.LoraConfig(r=4, **whole), noise=0.03)
        if families.CLASSIFIER in self.kinds:
            self.classifiers.add("guard", peft.LoraConfig(r=4, target_modules=usual))
            self.classifiers.add("reward", peft.PromptTuningConfig(num_virtual_tokens=5), labels=1)

    def _add_towers(self, inner):
        """As Unsloth's vision recipe trains them, and in the other ways that PEFT has."""
        modules = {n: m for n, m in self._base.named_modules() if _is_tower(n)}
        linear = [name for name, module in modules.items() if isinstance(module, torch.nn.Linear)]
        others = [name for name, module in modules.items() if isinstance(module, _NOT_LINEAR)]
        connectors = [name for name in modules if name.endswith(_CONNECTORS)]
        self.add("tower", peft.LoraConfig(**_ALL))
        self.add("tower-alone", peft.LoraConfig(r=2, target_modules=linear + others), noise=0.05)
        self.add("tower-dora", peft.LoraConfig(r=4, target_modules=linear + inner, use_dora=True))
        scaled = [
            name for name in linear if name.endswith(("fc2", "down_proj", "down_proj.linear"))
        ]
        ia3 = peft.IA3Config(target_modules=linear + inner, feedforward_modules=scaled)
        self.add("tower-ia3", ia3, noise=0.3)
        if any(modules[name].bias is not None for name in linear):
            biases = {"target_modules": linear + inner, "bias": "lora_only"}
            self.add("tower-biases", peft.LoraConfig(r=4, **biases))
        # A trainer saves the processor too, and may have made the end of a turn its end token.
        processor = transformers.AutoProcessor.from_pretrained(self.model)
        processor.save_pretrained(self.loras["tower"])
        processor.tokenizer.eos_token = "<pad>"
        processor.save_pretrained(self.loras["tower-dora"])
        whole = {"target_modules": inner, "modules_to_save": connectors}
        self.add("connector", peft.LoraConfig(r=4, **whole), noise=0.05)
        # It changes no text, which the comparisons of texts would take for a fault.
        self.blind = {"tower-alone"}

    @property
    def _pair(self):
        return f"usual+{next(iter(self.prompts))}"

    def assert_served(self, server, dtype, *, brief=False):
        """Every kind at once, beside the base model. A rig gets it `brief`."""
        for name, folder in self.classifiers.folders.items():
            server.add(name, folder)
        loras = [name for name in self.loras if name not in self.blind]
        models = [*loras, "base", *self.prompts, self._pair, "base"]
        with ThreadPoolExecutor() as pool:
            gaps = {
                n: pool.submit(self.classifiers.gap, server, n) for n in self.classifiers.folders
            }
            assert_parity(server, self, models, dtype=dtype, echo=True, max_tokens=2)
        for name, gap in gaps.items():
            print(f"gap of the classifier {name}: {gap.result():.2g}")
            assert gap.result() <= TOLERANCES[dtype], name
        if families.CLASSIFIER in self.kinds and not brief:
            assert_vectors(server, self, dtype, {"usual": "mean", "soft": "lasttoken"})
        for _ in range(0 if brief else 2):
            assert_parity(server, self, models, dtype=dtype, seed=1)
        if dtype == "bfloat16":
            self._assert_within_the_base_models_gap(server)
        if families.IMAGES in self.kinds:
            self._assert_images(server, dtype, brief=brief)

    def _assert_within_the_base_models_gap(self, server):
        """Rounding decides single gaps, so this takes each adapter's median."""
        prompts = [(random_tokens(seed, 30),) for seed in range(9)]

        def gaps(model):
            replies = concurrently(lambda p: server.complete(model, p, echo=True), prompts)
            pairs = zip(prompts, replies, strict=True)
            return [gap_to_peft(self, model, *p, reply["choices"][0]) for p, reply in pairs]

        own = max(gaps("base"))
        medians = {model: median(gaps(model)) for model in ("all", "dora", *self.prompts)}
        print(f"the base model's gap: {own:.2g}; the adapters': {medians}")
        assert max(medians.values()) <= own

    def _assert_images(self, server, dtype, *, brief):
        # A refused request has been the first to show vLLM this image.
        refused = _chat("tower", 0, "Hm") | {"allowed_token_ids": [10**6]}
        server.refusal("/v1/chat/completions", 400, **refused)
        assert [server.show(name)["has_tokenizer"] for name in ("tower", "tower-dora")] == [0, 1]
        for model, reason in {"tower": "length", "tower-dora": "stop"}.items():
            padded = _chat(model, 0, "Hm") | {"allowed_token_ids": [0]}
            assert (
                server.post("/v1/chat/completions", **padded)["choices"][0]["finish_reason"]
                == reason
            )
        soft = ["soft", "usual+soft", "tower+soft"] if "soft" in self.prompts else []
        if soft and self._base.config.model_type == "gemma4":
            said, soft = server.refusal("/v1/chat/completions", 400, **_chat("soft", 0, "Hm")), []
            assert "does not put a soft prompt in front of images" in said
        models = ["base", *self.loras, *soft, "base"]
        # The second round finds the images, and some of their tokens, in vLLM's caches.
        for question in ["What is it?"] if brief else ["What is it?", "And now?"]:
            cases = [(model, at % 2, question) for at, model in enumerate(models)]
            replies = concurrently(
                lambda *case: server.post("/v1/chat/completions", **_chat(*case)), cases
            )
            gaps = [(self._image_gap(*c, r), c[0]) for c, r in zip(cases, replies, strict=True)]
            print(f"largest gap with images in {dtype}: {max(gaps)[0]:.2g}")
            assert max(gaps)[0] <= TOLERANCES[dtype], sorted(gaps, reverse=True)
        self._assert_a_uuid_names_no_image_of_a_tower(server, dtype)
        # Parity proves nothing unless the tower's share changes the answer.
        case, reply = next(
            (c, r) for c, r in zip(cases, replies, strict=True) if c[0] in self.blind
        )
        assert dtype != "float32" or self._image_gap("base", *case[1:], reply) > 0.01

    def _assert_a_uuid_names_no_image_of_a_tower(self, server, dtype):
        for model, uuid in {"base": f"[{server.show('tower')['digest']}]a", "tower": "a"}.items():
            body = _chat(model, 2, "Hm")
            body["messages"][0]["content"][1]["uuid"] = uuid
            reply = server.post("/v1/chat/completions", **body)
            assert self._image_gap(model, 2, "Hm", reply) <= TOLERANCES[dtype]

    def _image_gap(self, model, seed, question, reply):
        processor = transformers.AutoProcessor.from_pretrained(self.model)
        chat = _messages(question, {"type": "image", "image": picture(seed)})
        inputs = processor.apply_chat_template(
            chat, tokenize=True, return_dict=True, return_tensors="pt"
        )
        assert reply["prompt_token_ids"] == inputs["input_ids"][0].tolist()
        (choice,) = reply["choices"]
        new = torch.tensor([choice["token_ids"]])
        more = {"input_ids": new, "attention_mask": torch.ones_like(new)}
        more |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), torch.zeros_like(new))
        inputs = {k: torch.cat([v, more[k]], dim=1) if k in more else v for k, v in inputs.items()}
        with torch.no_grad():
            rows = self.reference(model)(**inputs).logits[0, -new.shape[1] - 1 : -1].log_softmax(-1)
        served = torch.tensor([token["logprob"] for token in choice["logprobs"]["content"]])
        return float((rows.gather(1, new.T)[:, 0] - served).abs().max())


def _messages(question, image):
    """The image lies across the end of a block of the KV cache."""
    parts = [{"type": "text", "text": "Look closely, please."}, image]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


def _chat(model, seed, question):
    image = {"type": "image_url", "image_url": {"url": as_url(picture(seed))}}
    body = {"model": model, "messages": _messages(question, image), "max_tokens": 3}
    # Transformers would take a generated mark for another image.
    body["allowed_token_ids"] = list(range(10, 250))
    return body | {"temperature": 0, "logprobs": True, "return_token_ids": True}


def _is_tower(name):
    return any(word in name for word in ("vision", "visual", "multi_modal"))


def _reset_tower(model):
    """Training on text leaves the tower's factors as they began."""
    for name, weight in model.named_parameters():
        if _is_tower(name) and "lora_B" in name:
            weight.data.zero_()


def _give_biases(folder):
    """A new model's are all zero, which would hide one that is lost or doubled."""
    file, noise = f"{folder}/model.safetensors", torch.Generator().manual_seed(0)
    tensors = {
        name: t + 0.1 * torch.randn(t.shape, generator=noise) * name.endswith(_ZERO_AT_FIRST)
        for name, t in load_file(file).items()
    }
    save_file(tensors, file, metadata={"format": "pt"})
