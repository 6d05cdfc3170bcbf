"""Checks a saved soft prompt against the base model."""

import torch

from adapter_commons.errors import AdapterError, MisfitError
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.options import Options
from adapter_commons.sources.peft_folder import PeftFolder
from prompt_adapter.rows import ROWS_KEY, PromptConfig, take_rows

MULTITASK = "MULTITASK_PROMPT_TUNING"
PEFT_TYPES = ("PROMPT_TUNING", "P_TUNING", "CPT", MULTITASK)


def read_soft_prompt(folder: PeftFolder, base: BaseModel, options: Options) -> CanonicalAdapter:
    config = folder.config(PromptConfig)
    config.check_supported()
    return soft_prompt(folder.tensors(), config, base, options)


def soft_prompt(
    tensors: dict[str, torch.Tensor], config: PromptConfig, base: BaseModel, options: Options
) -> CanonicalAdapter:
    check_takes_soft_prompts(base)
    if config.peft_type == MULTITASK:
        factors = [tensors.pop(f"prefix_task_{name}", None) for name in ("cols", "rows")]
        rows = _for_task(take_rows(tensors, config, base), factors[0], factors[1], options.task)
    else:
        options.allow_only("scale")
        rows = take_rows(tensors, config, base)
    if rows.shape[1] != base.embedding_width:
        raise MisfitError(
            f"its rows have shape {list(rows.shape)} but the base model needs "
            f"{[len(rows), base.embedding_width]}; serve it on the model that it was trained for"
        )
    rows = rows * (options.scale or 1)
    base.check_finite(ROWS_KEY, rows)
    return CanonicalAdapter(
        kind=Kind.SOFT_PROMPT,
        peft_type=config.peft_type,
        config={
            "peft_type": "PROMPT_TUNING",
            "task_type": "CAUSAL_LM",
            "num_virtual_tokens": len(rows),
        },
        tensors={ROWS_KEY: rows},
        virtual_tokens=len(rows),
        warnings=base.mismatch_warnings(config.base_model_name_or_path)
        + (() if options.scale else _scale_warnings(config, base)),
    )


def check_takes_soft_prompts(base: BaseModel) -> None:
    if base.model_type == "falcon_h1":
        raise AdapterError(
            "vLLM scales Falcon-H1's input embeddings where PEFT does not; use a LoRA on this model"
        )
    if base.has_layer_embeddings and base.model_type.startswith("gemma4"):
        raise AdapterError(
            "this model has per-layer embeddings, for which Transformers needs a token at every "
            "position, so PEFT cannot run a soft prompt on it; use a prefix or a LoRA"
        )


def _for_task(
    shared: torch.Tensor, cols: torch.Tensor | None, rows: torch.Tensor | None, task: int | None
) -> torch.Tensor:
    """cols: `[tasks, virtual tokens, rank]`; rows: `[tasks, rank, width]`."""
    if (
        cols is None
        or rows is None
        or cols.ndim != 3
        or cols.shape[1] != len(shared)
        or rows.shape != (len(cols), cols.shape[2], shared.shape[1])
    ):
        raise AdapterError(
            "its prefix_task_cols and prefix_task_rows are missing or do not fit its rows; save it "
            "again with PEFT"
        )
    task = 0 if task is None and len(cols) == 1 else task
    if task is None or task >= len(cols):
        raise AdapterError(
            f"it holds {len(cols)} tasks; add it with a `task` from 0 to {len(cols) - 1}"
        )
    return shared * (cols[task] @ rows[task])


def _scale_warnings(config: PromptConfig, base: BaseModel) -> tuple[str, ...]:
    """The file does not say which Transformers trained it; an old PEFT is the only hint."""
    if base.model_type not in ("gemma", "gemma2") or config.peft_version:
        return ()
    return (
        "it was saved by an old PEFT, and Transformers before 5.4 scaled Gemma's soft prompts; "
        f"if it was trained that way, add it with a `scale` of {base.embedding_width**0.5:.4f}",
    )
