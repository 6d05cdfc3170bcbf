"""`adapter-server verify` for a classifier: compares the server's logits with PEFT's."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from adapter_server.client.api import Connection
from adapter_server.trust.chats import QUESTIONS, Speech, as_chat
from adapter_server.trust.reference import Reference


@dataclass(frozen=True)
class ClassifierReport:
    passed: bool
    dtype: str
    inputs: int
    # For how many of them the server's label is PEFT's too.
    agreeing_labels: int
    largest_difference: float
    tolerance: float
    problems: list[str]

    def __str__(self) -> str:
        return (
            f"{self.agreeing_labels} of {self.inputs} labels agree with PEFT.\nLargest logit "
            f"difference: {self.largest_difference:.2g} (limit {self.tolerance:g} in {self.dtype})."
        )


def class_logits(
    server: Connection, name: str, reference: Reference, speech: Speech, texts: Sequence[str]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The server's and PEFT's, each `[inputs, labels]`. Chats follow the texts."""
    bodies: list[dict[str, object]] = [{"input": list(texts)}]
    prompts = [speech.encode(text) for text in texts]
    if speech.can_chat:
        bodies.append({"messages": [as_chat(question) for question in QUESTIONS]})
        prompts += [speech.chat(question, prompts=False) for question in QUESTIONS]
    replies = (server.call("POST", "/classify", json={"model": name, **body}) for body in bodies)
    served = torch.tensor([each["logits"] for reply in replies for each in reply["data"]])
    expected = [reference.class_logits(prompt, speech.saved_pad_token) for prompt in prompts]
    return served, torch.stack(expected)


def compare_logits(
    served: torch.Tensor, expected: torch.Tensor, dtype: str, tolerance: float, problems: list[str]
) -> ClassifierReport:
    largest = float((served - expected).abs().max())
    if not largest <= tolerance:
        problems = ["the difference is more than rounding explains", *problems]
    agreeing = int((served.argmax(-1) == expected.argmax(-1)).sum())
    return ClassifierReport(
        not problems, dtype, len(served), agreeing, largest, tolerance, problems
    )
