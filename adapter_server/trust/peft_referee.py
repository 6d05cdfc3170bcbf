"""Has PEFT load and save again each adapter that a proof makes up, and give its answers."""

import warnings
from dataclasses import replace
from textwrap import shorten
from typing import Any

import peft
import torch

from adapter_server.proof.miniature import Miniature, shallow_copy
from adapter_server.proof.subjects import Forward, Subject


def through_peft(subject: Subject, miniature: Miniature) -> Subject:
    """The server then gets the files that PEFT wrote. If PEFT fails, the subject stays."""
    folder = subject.folder
    assert folder

    def adapt(model: Any) -> Forward:
        with warnings.catch_warnings(action="ignore"):
            return Forward(peft.PeftModel.from_pretrained(model, folder, torch_device="cpu").eval())

    try:
        adapted = adapt(shallow_copy(miniature.model))
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            adapted(range(3, 11))
            adapted.model.save_pretrained(saved := folder / "saved", save_embedding_layers=False)
    except Exception as error:  # Each model fails in its own way.
        return replace(subject, peft_failure=shorten(f"{type(error).__name__}: {error}", 160))
    return Subject(subject.what, adapt, saved)
