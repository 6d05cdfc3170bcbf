"""Saves models with Transformers and bitsandbytes, and PEFT's answers on those very models.

It runs as a program of its own, since PEFT behaves differently once it can import bitsandbytes.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import torch
import transformers

from tests.support.server import ROOT, environment
from tests.support.services import RIGS
from tests.support.zoo import Zoo

PACKAGES = RIGS / "bnb"
BITSANDBYTES = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, PACKAGES))), "HF_HUB_OFFLINE": "1"}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def quantise_and_adapt(model, folder, settings, prompts):
    """Saves `folder/model` and adapters of it. Returns their zoo, and PEFT's logprobs by name.

    The zoo's own references are those of `model`, which is not quantised.
    """
    assert PACKAGES.exists(), "run `make tools` first"
    job = json.dumps([model, str(folder), settings, prompts])
    command = [sys.executable, "-m", "tests.support.qlora", job]
    subprocess.run(command, env=environment() | BITSANDBYTES, cwd=ROOT, check=True)
    zoo, answers = Zoo(model, folder), torch.load(folder / "answers.pt")
    zoo.loras = {name: folder / name for name in ("qlora", "ends")}
    zoo.prompts = {name: folder / name for name in ("soft", "prefix")}
    return zoo, answers


class _QuantisedZoo(Zoo):
    """Each adapter gets a model that is loaded anew, as a trainer's would be."""

    def _shared_base(self):
        auto = transformers.AutoModelForCausalLM
        if hasattr(transformers.AutoConfig.from_pretrained(self.model), "vision_config"):
            auto = transformers.AutoModelForImageTextToText
        options = {"dtype": "float32", "attn_implementation": "eager", "device_map": "cpu"}
        return auto.from_pretrained(self.model, **options)

    @torch.no_grad()
    def answers(self, name, prompts):
        model = self._shared_base()
        if name != "base":
            model = peft.PeftModel.from_pretrained(model, self.folder / name)
        logits = (model.eval()(input_ids=torch.tensor([p])).logits[0, -len(p) :] for p in prompts)
        return [each.log_softmax(-1) for each in logits]


def _main(model, folder, settings, prompts):
    scheme = transformers.BitsAndBytesConfig(**settings)
    options = {"dtype": "float32", "device_map": "cpu", "quantization_config": scheme}
    config = transformers.AutoConfig.from_pretrained(model)
    model_class = getattr(transformers, config.architectures[0])
    saved = Path(shutil.copytree(model, Path(folder) / "model"))
    model_class.from_pretrained(model, **options).save_pretrained(saved)
    zoo = _QuantisedZoo(str(saved), Path(folder))
    layers = r"(?!.*(vision|visual)).*\.(q|k|v|o|gate|up|down)_proj"
    zoo.add_lora("qlora", target_modules=layers)
    zoo.add_lora("dora", target_modules=layers, use_dora=True)
    zoo.add("ends", peft.LoraConfig(r=4, lora_alpha=2, target_modules=["embed_tokens", "lm_head"]))
    zoo.add_prompt("soft", 20)
    zoo.add_prefix("prefix", 45)
    names = ("base", "qlora", "ends", "soft", "prefix")
    torch.save({name: zoo.answers(name, prompts) for name in names}, zoo.folder / "answers.pt")


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
