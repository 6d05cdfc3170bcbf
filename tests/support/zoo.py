"""A base model with adapters that real PEFT saved, and PEFT's answers for them."""

import copy
import json
import zlib
from collections import defaultdict
from functools import cached_property

import peft
import torch

from tests.support.models import load_model
from tests.support.server import SMALL_CACHE

_KEPT_REFERENCES, _KEPT_ANSWERS = 32, 64


class Zoo:
    def __init__(self, model, folder):
        self.model = model
        self.folder = folder
        self.prompts = {}
        self.loras = {}
        self.options = defaultdict(dict)
        # Of the adapters that were trained on a resized vocabulary.
        self.sizes = {}
        self._references = {}
        self._answers = {}

    @cached_property
    def _base(self):
        return load_model(self.model)

    def save_prompt(self, name, tokens, *, p_tuning=False, dtype=torch.float32):
        """Random rows about as large as the model's embeddings. Returns the folder."""
        kind = peft.PromptEncoderConfig if p_tuning else peft.PromptTuningConfig
        options = {"encoder_hidden_size": 32} if p_tuning else {}
        config = kind(task_type="CAUSAL_LM", num_virtual_tokens=tokens, **options)
        model = self._seeded(name, config)
        if not p_tuning:
            size = self._base.get_input_embeddings()(torch.arange(100)).std()
            model.prompt_encoder["default"].embedding.weight.data.mul_(size.detach())
        model.prompt_encoder.to(dtype)
        model.save_pretrained(self.folder / name)
        return self.folder / name

    def save_lora(self, name, **options):
        options = {"r": 8, "lora_alpha": 8, "target_modules": "all-linear", **options}
        model = self._seeded(name, peft.LoraConfig(task_type="CAUSAL_LM", **options))
        for key, weight in model.named_parameters():
            if "lora_B" in key:
                weight.data.normal_(std=0.08)
        model.save_pretrained(self.folder / name)
        return self.folder / name

    def add(self, name, config, *, noise=0.08, before_saving=None, size=None, **options):
        """Any type, with noise on all that it would train. `options` go to the server."""
        config.task_type = "CAUSAL_LM"
        self.sizes |= {name: size} if size else {}
        model = self._seeded(name, config)
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data = weight.data + noise * torch.randn_like(weight)
        if before_saving:
            before_saving(model)
        model.save_pretrained(self.folder / name)
        (self.prompts if config.is_prompt_learning else self.loras)[name] = self.folder / name
        self.options[name] = options
        return self.folder / name

    def add_prefix(self, name, tokens, **options):
        return self.add(name, peft.PrefixTuningConfig(num_virtual_tokens=tokens, **options))

    def add_table(self, name):
        """A tuned input embedding, with a LoRA beside it."""
        whole = {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"]}
        return self.add(name, peft.LoraConfig(**whole))

    def add_prompt(self, name, tokens, **options):
        self.prompts[name] = self.save_prompt(name, tokens, **options)

    def add_lora(self, name, **options):
        self.loras[name] = self.save_lora(name, **options)

    def flags(self):
        flags = [self.model, "--served-model-name", "base"]
        flags += ["--max-embedding-adapters", "2"] if "table" in self.loras else []
        for flag, adapters in (("--prompt-adapters", self.prompts), ("--lora-modules", self.loras)):
            if adapters:
                flags += [flag, *(self._flag(name, folder) for name, folder in adapters.items())]
        return flags

    def _flag(self, name, folder):
        if options := self.options[name]:
            return json.dumps({"name": name, "path": str(folder), **options})
        return f"{name}={folder}"

    def reference(self, model):
        """PEFT in float32. For a pair the LoRA is merged first: nested, PEFT drops the prompt."""
        if model not in self._references:
            names = model.split("+")
            assert model == "base" or {*names} <= {*self.prompts, *self.loras}
            loaded = copy.deepcopy(self._base) if self.loras.keys() & names else self._shared_base()
            for name in self.loras.keys() & names:
                if name in self.sizes:
                    loaded.resize_token_embeddings(self.sizes[name], mean_resizing=False)
                loaded = peft.PeftModel.from_pretrained(
                    loaded, self.loras[name], torch_device="cpu"
                )
                if len(names) > 1:
                    loaded = _untied(loaded).merge_and_unload()
            for name in self.prompts.keys() & names:
                loaded = peft.PeftModel.from_pretrained(
                    loaded, self.prompts[name], torch_device="cpu"
                )
                if scale := self.options[name].get("scale"):
                    loaded.prompt_encoder["default"].embedding.weight.data.mul_(scale)
            if len(self._references) == _KEPT_REFERENCES:
                self._references.clear()
            self._references[model] = loaded.float().eval()
        return self._references[model]

    def logprobs(self, model, tokens):
        """`[len(tokens), vocab]`: row i is the distribution of the token after `tokens[i]`."""
        tasks = [self.options[name].get("task") for name in model.split("+")]
        tasks = [task for task in tasks if task is not None]
        extra = {"task_ids": torch.tensor(tasks)} if tasks else {}
        reference = self.reference(model)
        key = (reference, tuple(tasks), tuple(tokens))
        if (answer := self._answers.get(key)) is None:
            with torch.no_grad():
                logits = reference(input_ids=torch.tensor([tokens]), labels=None, **extra).logits
            if len(self._answers) >= _KEPT_ANSWERS:
                self._answers.clear()
            answer = self._answers[key] = logits[0, -len(tokens) :].log_softmax(-1)
        return answer.clone()

    def generate(self, model, tokens, **options):
        ids = torch.tensor([tokens])
        output = self.reference(model).generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, **options
        )
        return output[0, len(tokens) :].tolist()

    def _shared_base(self):
        """A model of its own that shares the weights, which prompt learning leaves alone."""
        return copy.deepcopy(self._base, {id(weight): weight for weight in self._base.parameters()})

    def _seeded(self, name, config):
        torch.manual_seed(zlib.crc32(name.encode()))
        changes_weights = getattr(config, "init_lora_weights", None) in ("pissa", "olora")
        changes_weights |= name in self.sizes or getattr(config, "bias", "none") != "none"
        base = copy.deepcopy(self._base) if changes_weights else self._shared_base()
        if name in self.sizes:
            base.resize_token_embeddings(self.sizes[name], mean_resizing=False)
        return peft.get_peft_model(base, config)


def _untied(model):
    for module in model.get_output_embeddings().modules():
        if "weight" in module._parameters:
            module.weight = torch.nn.Parameter(module.weight.detach().clone())
    return model


def standard_zoo(model, folder, *, lora=True, prefixes=True):
    """More soft prompts than `TIGHT_FLAGS` has slots, and more LoRAs too."""
    zoo = Zoo(model, folder)
    zoo.add_prompt("short", 3)
    zoo.add_prompt("twin-a", 40)
    zoo.add_prompt("twin-b", 40, dtype=torch.bfloat16)
    zoo.add_prompt("long", 100)
    zoo.add_prompt("p-tuned", 20, p_tuning=True)
    if prefixes:
        zoo.add_prefix("prefix", 45)
        zoo.add("cartridge", peft.CartridgeConfig(num_virtual_tokens=128, num_frozen_tokens=1))
    if lora:
        zoo.add_lora("wide")
        zoo.add_lora("qv", r=4, lora_alpha=16, target_modules=["q_proj", "v_proj"])
        zoo.add_lora(
            "patterned",
            use_rslora=True,
            lora_alpha=3,
            rank_pattern={"k_proj": 3, r"layers\.1\.mlp\.up_proj": 20},
            alpha_pattern={"down_proj": 6},
        )
        ends = ["embed_tokens", "v_proj", "lm_head"]
        zoo.add("ends", peft.LoraConfig(r=4, lora_alpha=2, target_modules=ends))
        zoo.add_table("table")
    return zoo


# Two slots of each kind, and steps that end inside the virtual tokens.
TIGHT_FLAGS = [
    *SMALL_CACHE,
    *("--max-prompt-adapters", "2", "--max-loras", "2"),
    *("--max-num-batched-tokens", "72", "--max-num-seqs", "16", "--max-model-len", "512"),
    *("--enable-prompt-tokens-details", "--enable-prompt-embeds"),
]
_DRAFTS = {"num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
NGRAM = ["--speculative-config", json.dumps({"method": "ngram", **_DRAFTS})]
