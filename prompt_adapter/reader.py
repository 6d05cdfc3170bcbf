"""Checks a saved soft prompt against the base model."""

from adapter_commons.adapter import Kind
from adapter_commons.base_model import BaseModel
from adapter_commons.canonical import CanonicalAdapter
from adapter_commons.errors import AdapterError, quote, quote_some
from adapter_commons.peft_folder import PeftConfig, PeftFolder

# PEFT evaluates a p-tuning encoder when it saves, so both types are plain rows on disk.
PEFT_TYPES = ("PROMPT_TUNING", "P_TUNING")
ROWS_KEY = "prompt_embeddings"


class SoftPromptConfig(PeftConfig, frozen=True):
    num_virtual_tokens: int


def read_soft_prompt(folder: PeftFolder, base: BaseModel) -> CanonicalAdapter:
    config = folder.config(SoftPromptConfig)
    if config.task_type != "CAUSAL_LM":
        raise AdapterError(
            f"its task_type is {quote(config.task_type)}; train it with task_type='CAUSAL_LM'"
        )
    if base.model_type == "falcon_h1":
        raise AdapterError(
            "vLLM scales Falcon-H1's input embeddings where PEFT does not; use a LoRA on this model"
        )
    tensors = folder.tensors()
    if ROWS_KEY not in tensors:
        raise AdapterError(f"it has no tensor {ROWS_KEY!r}; save it again with PEFT")
    if extra := tensors.keys() - {ROWS_KEY}:
        raise AdapterError(
            f"it also changes the base model ({quote_some(extra)}); train it without "
            "modules_to_save and without resizing the vocabulary"
        )
    rows = tensors[ROWS_KEY]
    if rows.ndim != 2 or len(rows) != config.num_virtual_tokens or not len(rows):
        raise AdapterError(
            f"its config says {config.num_virtual_tokens} virtual tokens but its tensor has shape "
            f"{list(rows.shape)}; use the config and the weights of one training run"
        )
    if rows.shape[1] != base.embedding_width:
        raise AdapterError(
            f"its rows have shape {list(rows.shape)} but the base model needs "
            f"{[len(rows), base.embedding_width]}; serve it on the model that it was trained for"
        )
    if len(rows) + 2 > base.max_model_len:
        raise AdapterError(
            f"its {len(rows)} virtual tokens leave no room for text in a context of "
            f"{base.max_model_len}; restart with a larger --max-model-len"
        )
    base.check_finite(ROWS_KEY, rows)
    return CanonicalAdapter(
        kind=Kind.SOFT_PROMPT,
        peft_type=config.peft_type,
        config={
            "peft_type": "PROMPT_TUNING",
            "task_type": "CAUSAL_LM",
            "num_virtual_tokens": len(rows),
        },
        tensors=tensors,
        virtual_tokens=len(rows),
        warnings=base.mismatch_warnings(config.base_model_name_or_path)
        + _scale_warnings(config, base),
    )


def check_fits_slot(virtual_tokens: int, slot_tokens: int) -> None:
    if virtual_tokens > slot_tokens:
        raise AdapterError(
            f"it has {virtual_tokens} virtual tokens but slots hold {slot_tokens}; restart with "
            f"--max-prompt-adapter-tokens {virtual_tokens}"
        )


def _scale_warnings(config: SoftPromptConfig, base: BaseModel) -> tuple[str, ...]:
    """The file does not say which Transformers trained it; an old PEFT is the only hint."""
    if base.model_type not in ("gemma", "gemma2") or config.peft_version:
        return ()
    return (
        "it was saved by an old PEFT, and Transformers before 5.4 scaled Gemma's soft prompts; "
        f"if it was trained that way, multiply its rows by {base.embedding_width**0.5:.4f}",
    )
