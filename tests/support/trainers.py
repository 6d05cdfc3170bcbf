"""Folders as trainers leave them. LLaMA-Factory's and ms-swift's files follow their source code."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import WIDTH


def save_with_trainer(model, tokenizer, folder):
    """Returns the `Trainer` that has saved them."""
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to="none")
    trainer = transformers.Trainer(model, arguments, processing_class=tokenizer)
    trainer.save_model()
    return trainer


def save_value_head(folder, *log):
    """`log` has what training logged at each step."""
    noise = torch.randn(WIDTH + 1, generator=torch.Generator().manual_seed(0)) / 4
    head = {"weight": noise[None, 1:].clone(), "bias": noise[:1].clone()}
    named = {f"v_head.summary.{name}": tensor for name, tensor in head.items()}
    save_file(named, folder / "value_head.safetensors", metadata={"format": "pt"})
    if log:
        state = transformers.TrainerState(log_history=list(log))
        state.save_to_json(str(folder / "trainer_state.json"))


@torch.no_grad()
def reward_of(model, folder, tokens):
    """The value head reads the last hidden state of the last token."""
    head = load_file(folder / "value_head.safetensors")
    output = model(input_ids=torch.tensor([tokens]), output_hidden_states=True)
    hidden = output.hidden_states[-1][0, -1]
    return head["v_head.summary.weight"] @ hidden + head["v_head.summary.bias"]


def save_swift_arguments(folder, **changes):
    arguments = {"model": "base", "task_type": "causal_lm", "hub_token": "secret"}
    arguments |= {"template": "default", "system": None, "template_backend": "swift"}
    arguments |= {"use_chat_template": True, "response_prefix": None, "max_time": float("inf")}
    (folder / "args.json").write_text(json.dumps(arguments | changes, indent=2))
