"""An adapter's `generation_config.json`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from adapter_commons.errors import AdapterError, first_complaint, quote_some
from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.sources.peft_layout import GENERATION_FILE
from adapter_commons.tokenizer.files import read_json

# Transformers' `generate` follows these, and vLLM has no defaults for them. With their idle values.
_IGNORED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_new_tokens", "min_length", "stop_strings")),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "sequence_bias")),
}
_Share = Annotated[float, Field(ge=0, le=1)]


class _Settings(BaseModel):
    eos_token_id: NonNegativeInt | Annotated[list[NonNegativeInt], Field(max_length=256)] | None = (
        None
    )
    do_sample: bool | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    top_p: Annotated[_Share, Field(gt=0)] | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-9, le=1e9)] | None = None
    max_new_tokens: PositiveInt | None = None


def own_generation(
    folder: Path, base: Checkpoint, size: int
) -> tuple[dict[str, Any] | None, list[str]]:
    """None if it has no settings, or those of the base model. Then come warnings.

    `size` is how many token ids the adapter has.
    """
    if not (given := read_json(folder / GENERATION_FILE)):
        return None, []
    bases = base.settings(GENERATION_FILE) or base.settings("config.json")
    ignored = [k for k, idle in _IGNORED.items() if given.get(k) and given[k] != idle]
    warning = f"{GENERATION_FILE} sets {quote_some(ignored)}, which the server does not apply"
    warnings = [warning] if ignored else []
    if all(given.get(key) == bases.get(key) for key in _Settings.model_fields):
        return None, warnings
    try:
        own = _for_vllm(given)
    except ValidationError as error:
        raise AdapterError(
            f"{GENERATION_FILE} is not valid ({first_complaint(error)}); correct or remove it"
        ) from error
    if (end := max(own.get("eos_token_id") or [0])) >= size:
        raise AdapterError(
            f"{GENERATION_FILE} ends an answer at token {end}, but the vocabulary ends at "
            f"{size - 1}; correct or remove the file"
        )
    with suppress(ValidationError):
        usual = _for_vllm(bases)
        if {"eos_token_id": usual.get("eos_token_id"), **own} == {"eos_token_id": None, **usual}:
            return None, warnings
    return own, warnings


def _for_vllm(given: dict[str, Any]) -> dict[str, Any]:
    settings = _Settings.model_validate(given).model_dump(exclude_none=True)
    if settings.pop("do_sample", None) is False:
        settings["temperature"] = 0
    if (ends := settings.get("eos_token_id")) is not None:
        settings["eos_token_id"] = [ends] if isinstance(ends, int) else sorted(set(ends))
    return settings
