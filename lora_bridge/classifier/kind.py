"""The kind `classifier`."""

from types import MappingProxyType

import torch

from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.classes import ProblemType
from adapter_commons.identity.peft_files import Module, PeftFiles
from adapter_commons.kind import Claim, Probe
from adapter_commons.worker.holder import Site, Tensors
from lora_bridge.classifier.holder import Heads
from lora_bridge.classifier.reader import (
    CLASSES_KEY,
    STORED_TYPE,
    TOKENS,
    VALUE_HEAD_KEY,
    WEIGHT,
    read_stored_head,
)
from lora_bridge.classifier.value_head import VALUE_HEAD
from lora_bridge.export import without_head
from lora_bridge.head_kind import HeadKind


def _head(site: Site, *_: list[int]) -> Tensors:
    noise = torch.randn(3, site.width, generator=torch.Generator().manual_seed(0))
    return {WEIGHT: noise / site.width**0.5} if site.adapts_head else {}


class Classifiers(HeadKind):
    name = Kind.CLASSIFIER
    # PEFT saves a head as a part of another adapter, where `read_with_head` finds it.
    readers = MappingProxyType({STORED_TYPE: read_stored_head})
    probes = (Probe("a classifier", Claim.CHANGES_ANSWER, _head),)

    def export(self, stored: PeftFiles, into: PeftFiles, base: BaseModel) -> None:
        has_sigmoid = stored.config[CLASSES_KEY]["problem_type"] in (None, ProblemType.MULTI_LABEL)
        into.sentence_settings["activation_fn"] = (
            f"torch.nn.{'Sigmoid' if has_sigmoid else 'Identity'}"
        )
        if TOKENS in stored.tensors:
            ids = zip(
                ("true_token_id", "false_token_id"),
                stored.tensors[TOKENS].long().tolist(),
                strict=False,
            )
            into.modules.append(Module("LogitScore", dict(ids)))
            return
        head = {key.removeprefix("score."): tensor for key, tensor in stored.tensors.items()}
        if stored.config.get(VALUE_HEAD_KEY):
            # The `score` of Transformers' classifiers has no bias, so PEFT would drop this one's.
            into.value_head = {f"{VALUE_HEAD}.{name}": tensor for name, tensor in head.items()}
            return
        without_head(into, base.checkpoint)
        into.config["task_type"] = "SEQ_CLS"
        into.save_whole("score", head)

    def hold(self, site: Site, slots: int, slot_size: int) -> Heads:
        return Heads(site)
