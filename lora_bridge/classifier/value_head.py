"""The value head that LLaMA-Factory saves beside a reward model, and beside a PPO policy too."""

import re
from pathlib import Path

import torch

from adapter_commons.errors import AdapterError, quote_some
from adapter_commons.identity.options import Options
from adapter_commons.sources.facts import read_facts
from adapter_commons.sources.peft_folder import read_tensors, read_text
from adapter_commons.sources.peft_layout import TRAINER_STATE_FILE, VALUE_HEAD_FILES

VALUE_HEAD = "v_head.summary"


def value_head_file(folder: Path) -> Path | None:
    return next(filter(Path.is_file, (folder / name for name in VALUE_HEAD_FILES)), None)


def gives_rewards(file: Path, options: Options) -> bool:
    """The option decides, then an export's facts, and then the trainer's log."""
    if chosen := options.value_head or read_facts(file.parent).value_head:
        return chosen == "reward"
    state = file.parent / TRAINER_STATE_FILE
    logged = set(re.findall(r'"([\w/]+)":', read_text(state))) if state.is_file() else set()
    # PPO logs the mean reward of each step. A reward model's training logs only its loss.
    if "reward" in logged:
        return False
    if logged & {"loss", "train_loss"} and not any("reward" in key for key in logged):
        return True
    raise AdapterError(
        f"it has a {file.name}, as both a reward model and a PPO policy do, and no "
        f"{TRAINER_STATE_FILE} that tells which it is; add it with value_head=reward to score "
        "texts, or with value_head=ignore to generate"
    )


def read_value_head(file: Path, max_bytes: int) -> dict[str, torch.Tensor]:
    """Its weight `[1, width]` and its bias, by those names."""
    saved = read_tensors(file, max_bytes)
    head = {key.removeprefix(f"{VALUE_HEAD}."): tensor for key, tensor in saved.items()}
    if head.keys() - {"bias"} != {"weight"} or head["weight"].shape[:-1] != (1,):
        raise AdapterError(
            f"{file.name} holds {quote_some(saved)}, and not one row of {VALUE_HEAD}.weight with "
            "its bias; use the file that training saved"
        )
    return head
