"""Takes an embedder apart: into its pooling, and an adapter that the other readers know."""

import sys
from dataclasses import replace
from functools import lru_cache

import msgspec
import pydantic
import torch

from adapter_commons.errors import AdapterError, quote, quote_some
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.encoding import NORMALIZE, Framing, Pooling, PoolingMode
from adapter_commons.identity.options import Options
from adapter_commons.kind import Reader
from adapter_commons.sources import peft_layout as layout
from adapter_commons.sources.peft_folder import PeftConfig, PeftFolder
from adapter_commons.sources.sentence_folder import (
    ELSEWHERE,
    SentenceFolder,
    read_sentence_folder,
)
from lora_bridge.config import EMBEDDING_TASK
from lora_bridge.embedder.stages import read_stages
from lora_bridge.headless import check_attention, check_hidden_states, without_task

STORED_TYPE = "adapter_server_embedder"
# Older releases save a boolean for each mode.
_OLD_MODES = {"pooling_mode_lasttoken": "lasttoken", "pooling_mode_mean_tokens": "mean"}


class _SavedPooling(pydantic.BaseModel, extra="allow"):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True

    @property
    def modes(self) -> list[str]:
        if given := self.pooling_mode:
            return [given] if isinstance(given, str) else given
        old = (k for k, on in (self.model_extra or {}).items() if on and "pooling_mode_" in k)
        return [_OLD_MODES.get(key, key) for key in old] or ["mean"]


class _StoredConfig(PeftConfig, frozen=True):
    adapter_server_pooling: Pooling
    adapter_server_framing: Framing


def is_embedder(folder: PeftFolder, saved: SentenceFolder | None, options: Options) -> bool:
    if saved:
        return not saved.is_reranker
    task = folder.config(PeftConfig).task_type
    return task == EMBEDDING_TASK or (options.pooling is not None and task != "SEQ_CLS")


def read_embedder(
    read_rest: Reader,
    folder: PeftFolder,
    saved: SentenceFolder | None,
    base: BaseModel,
    options: Options,
) -> CanonicalAdapter:
    """A folder that says nothing of its pooling gets the base model's, or that of `options`."""
    check_attention(folder)
    if saved:
        part = _saved_part(saved, base, folder.max_bytes)
        _check_agrees(part, options)
    else:
        part = _with_options(base_embedder(base) or _bare_part(base, options), options, base)
    plain = options.model_copy(update={"pooling": None, "normalize": None})
    rest = read_rest(without_task(folder, folder.tensors(), base, is_bare=True), base, plain)
    if rest.kind is Kind.SOFT_PROMPT and part.pooling and part.pooling.mode is PoolingMode.MEAN:
        raise AdapterError(
            "it is a soft prompt, and nothing says whether a mean includes its virtual tokens; "
            "train it with last-token pooling"
        )
    return rest.with_parts(replace(part, peft_type=rest.peft_type))


@lru_cache(1)
def base_embedder(base: BaseModel) -> CanonicalAdapter | None:
    """The pooling that was saved with the base model, if any."""
    if not (folder := base.checkpoint.sentence_folder):
        return None
    try:
        saved = read_sentence_folder(folder, base.checkpoint)
        return _saved_part(saved, base, sys.maxsize) if saved and not saved.is_reranker else None
    except AdapterError as error:
        raise AdapterError(f"the base model's pooling is not served, since {error}") from error


def read_stored_pooling(folder: PeftFolder, base: BaseModel, options: Options) -> CanonicalAdapter:
    options.allow_only()
    config = folder.config(_StoredConfig)
    pooling = config.adapter_server_pooling
    tensors = folder.tensors() if pooling.has_weights else {}
    return _canonical(pooling, config.adapter_server_framing, tensors, base)


def _saved_part(saved: SentenceFolder, base: BaseModel, max_bytes: int) -> CanonicalAdapter:
    kinds = [kind for kind, _ in saved.modules]
    if saved.task != "feature-extraction" or kinds[:1] != ["Pooling"]:
        raise AdapterError(
            f"it has the task {quote(saved.task)} and the modules {quote(kinds)}, but an embedder "
            f"must pool the hidden states first; {ELSEWHERE}"
        )
    config = saved.config(saved.modules[0][1], _SavedPooling)
    if config.modes not in (["lasttoken"], ["mean"]):
        raise AdapterError(
            f"it pools by {quote_some(config.modes)}, and only lasttoken or mean is served; "
            f"{ELSEWHERE}"
        )
    stages, tensors, width = read_stages(saved, base.embedding_width, max_bytes)
    dimensions = min(saved.settings.truncate_dim or width, width)
    mode, similarity = PoolingMode(config.modes[0]), saved.settings.similarity_fn_name or "cosine"
    pooling = Pooling(mode, dimensions, config.include_prompt, stages, similarity)
    return _canonical(pooling, saved.framing, tensors, base)


def _check_agrees(part: CanonicalAdapter, options: Options) -> None:
    assert part.pooling
    saved = {"pooling": part.pooling.mode, "normalize": part.pooling.normalizes}
    for name, value in saved.items():
        if getattr(options, name) not in (None, value):
            raise AdapterError(
                f"its {layout.MODULES_FILE} leads to {name}={str(value).lower()}; leave that "
                "option out, or change the model in sentence-transformers"
            )


def _bare_part(base: BaseModel, options: Options) -> CanonicalAdapter:
    if options.pooling is None:
        raise AdapterError(
            f"its task_type is {EMBEDDING_TASK}, but nothing says how it pools; give the whole "
            "folder if sentence-transformers saved it, or add it with pooling=lasttoken or "
            "pooling=mean"
        )
    pooling = Pooling(options.pooling, base.embedding_width, stages=(NORMALIZE,))
    return _canonical(pooling, Framing(), {}, base)


def _with_options(part: CanonicalAdapter, options: Options, base: BaseModel) -> CanonicalAdapter:
    assert part.pooling and part.framing
    stages = part.pooling.stages
    if options.normalize not in (None, part.pooling.normalizes):
        stages = (*stages, NORMALIZE) if options.normalize else stages[:-1]
    pooling = replace(part.pooling, mode=options.pooling or part.pooling.mode, stages=stages)
    return _canonical(pooling, part.framing, part.tensors, base)


def _canonical(
    pooling: Pooling, framing: Framing, tensors: dict[str, torch.Tensor], base: BaseModel
) -> CanonicalAdapter:
    check_hidden_states(base)
    for name, tensor in tensors.items():
        base.check_finite(name, tensor)
    settings = {"adapter_server_pooling": pooling, "adapter_server_framing": framing}
    config = {"peft_type": STORED_TYPE, **msgspec.to_builtins(settings)}
    return CanonicalAdapter(
        Kind.EMBEDDER, STORED_TYPE, config, tensors, has_head=True, pooling=pooling, framing=framing
    )
