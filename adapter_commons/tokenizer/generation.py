"""An adapter's `generation_config.json`."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from adapter_commons.errors import AdapterError, quote_some
from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.sources.peft_folder import validating
from adapter_commons.sources.peft_layout import GENERATION_FILE, MODEL_CONFIG_FILE
from adapter_commons.tokenizer.files import read_json

# The settings that vLLM has no defaults for. The server puts them into each request.
RULE_KEYS = ("stop_strings", "suppress_tokens", "bad_words_ids", "min_new_tokens")
# What the sampler of vLLM's V2 runner has room for in one request.
MAX_BANNED_SEQUENCES, MAX_BANNED_TOKENS = 128, 1024
# With these values, Transformers' `generate` does nothing. For any other key, that is no value.
_IDLE_AT_ONE = (
    *("num_beams", "num_beam_groups", "typical_p", "guidance_scale", "length_penalty"),
    *("encoder_repetition_penalty", "num_return_sequences"),
)
# The beginnings of the keys that change how `generate` runs or reports, but not what it writes.
_HARMLESS = (
    *("_", "transformers_version", "bos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("use_cache", "cache_", "max_cache_len", "compile_config", "disable_compile", "low_memory"),
    *("prefill_chunk_size", "continuous_batching", "output_", "return_dict", "renormalize_logits"),
    *("remove_invalid_values", "is_assistant", "assistant_", "num_assistant_", "prompt_lookup_"),
    *("max_matching_ngram_size", "target_lookbehind", "speculation_type", "use_mtp"),
)
_Share = Annotated[float, Field(ge=0, le=1)]
_Ends = Annotated[list[NonNegativeInt], Field(max_length=256)]
_Stop = Annotated[str, Field(min_length=1, max_length=1024)]


class _Settings(BaseModel):
    eos_token_id: NonNegativeInt | _Ends | None = None
    do_sample: bool | None = None
    temperature: Annotated[float, Field(ge=0, le=1e9)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    top_p: Annotated[_Share, Field(gt=0)] | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-9, le=1e9)] | None = None
    max_new_tokens: PositiveInt | None = None
    stop_strings: _Stop | Annotated[list[_Stop], Field(max_length=64)] | None = None
    suppress_tokens: list[NonNegativeInt] | None = None
    bad_words_ids: list[Annotated[list[NonNegativeInt], Field(min_length=1)]] | None = None
    min_new_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None


def own_generation(
    folder: Path, base: Checkpoint, size: int
) -> tuple[dict[str, Any] | None, list[str]]:
    """None if it has no settings, or only those that the base model has too. Then come warnings.

    `size` is how many token ids the adapter has.
    """
    if not (given := read_json(folder / GENERATION_FILE)):
        return None, []
    bases = base.settings(GENERATION_FILE) or base.settings(MODEL_CONFIG_FILE)
    ignored = [key for key in given if _is_ignored(key, given, bases)]
    warning = f"{GENERATION_FILE} sets {quote_some(ignored)}, which the server does not apply"
    warnings = [warning] if ignored else []
    has_rules = any(given.get(key) for key in RULE_KEYS)
    if not has_rules and all(given.get(key) == bases.get(key) for key in _Settings.model_fields):
        return None, warnings
    with validating(GENERATION_FILE):
        own = _for_vllm(given)
    _check_tokens(own, size)
    with suppress(ValidationError):
        # vLLM does not apply the base model's rules.
        usual = _for_vllm({key: value for key, value in bases.items() if key not in RULE_KEYS})
        if {"eos_token_id": usual.get("eos_token_id"), **own} == {"eos_token_id": None, **usual}:
            return None, warnings
    return own, warnings


def inexact_rules(settings: dict[str, Any], special_tokens: Collection[str]) -> Iterator[str]:
    """Warnings of the cases in which vLLM follows a rule otherwise than Transformers does."""
    stops = settings.get("stop_strings", ())
    if any(len(word) > 1 for word in settings.get("bad_words_ids", ())):
        yield f"of the bad_words_ids in {GENERATION_FILE}, none that begins in the prompt is banned"
    if stops and "min_new_tokens" in settings:
        yield f"the stop_strings in {GENERATION_FILE} do not end an answer before min_new_tokens"
    mixed = [s for s in stops if s not in special_tokens and any(t in s for t in special_tokens)]
    if mixed:
        yield (
            f"the stop_strings {quote_some(mixed)} have a special token among other text, so they "
            "end an answer only with skip_special_tokens=false"
        )


def _is_ignored(key: str, given: dict[str, Any], bases: dict[str, Any]) -> bool:
    value = given[key]
    if key in _Settings.model_fields or key.startswith(_HARMLESS):
        return False
    if key == "max_length":
        # Many base models give their context there, and trainers copy it.
        return bool(value) and value != bases.get(key) and not given.get("max_new_tokens")
    if key.endswith("_token_id"):
        return value is not None
    return bool(value) and not (key in _IDLE_AT_ONE and value == 1)


def _check_tokens(own: dict[str, Any], size: int) -> None:
    if (end := max(own.get("eos_token_id") or [0])) >= size:
        raise AdapterError(
            f"{GENERATION_FILE} ends an answer at token {end}, but the vocabulary ends at "
            f"{size - 1}; correct or remove the file"
        )
    words = [*own.get("bad_words_ids", ()), *([token] for token in own.get("suppress_tokens", ()))]
    if (token := max(map(max, words), default=0)) >= size:
        raise AdapterError(
            f"{GENERATION_FILE} bans token {token}, but the vocabulary ends at {size - 1}; "
            "correct or remove the file"
        )
    long = [len(word) for word in words if len(word) > 1]
    singles = len({word[0] for word in words if len(word) == 1})
    if len(long) > MAX_BANNED_SEQUENCES or max(sum(long), singles) > MAX_BANNED_TOKENS:
        raise AdapterError(
            f"{GENERATION_FILE} bans more than the engine has room for; ban at most "
            f"{MAX_BANNED_TOKENS} single tokens, and {MAX_BANNED_SEQUENCES} sequences with "
            f"{MAX_BANNED_TOKENS} tokens in all"
        )


def _for_vllm(given: dict[str, Any]) -> dict[str, Any]:
    settings = _Settings.model_validate(given).model_dump(exclude_none=True)
    if settings.pop("do_sample", None) is False:
        settings["temperature"] = 0
    if (ends := settings.get("eos_token_id")) is not None:
        settings["eos_token_id"] = [ends] if isinstance(ends, int) else sorted(set(ends))
    if isinstance(stop := settings.get("stop_strings"), str):
        settings["stop_strings"] = [stop]
    return {key: value for key, value in settings.items() if value or key not in RULE_KEYS}
