"""Puts adapters into a vLLM request, and takes their placeholders out of its output."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Any

from torch.nn.functional import pad
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams

from adapter_commons.errors import RequestError, quote
from adapter_commons.identity.adapter import Kind, Selection
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.callers import Caller
from adapter_server.bridge.frontend.generation.score_from import with_scored_rows
from adapter_server.bridge.messages import (
    RESERVED,
    STAMPS_KEY,
    TENANT_KEY,
    has_foreign_connector,
    stamps_for,
    with_extra_args,
)
from prompt_adapter.placeholders import cache_salt, placeholders
from prompt_adapter.soft.inline import PROMPT_EMBEDS, checked_rows

EngineInput = dict[str, Any]
# The id at a position that came as an embedding. vLLM itself puts this one there.
NO_TOKEN = 0


def with_ids_for_embeds(prompt: EngineInput, base: BaseModel) -> EngineInput:
    """`prompt_embeds`, checked, and with an id at every position.

    Without ids, vLLM 0.32 penalises memory that it never wrote, and the engine dies.
    """
    if base.has_layer_embeddings:
        raise RequestError(
            f"this model has per-layer embeddings, which {PROMPT_EMBEDS} lacks; send text or ids"
        )
    rows = checked_rows(PROMPT_EMBEDS, prompt["prompt_embeds"], base)
    ids = prompt.get("prompt_token_ids") or [NO_TOKEN] * len(rows)
    is_token = list(map(bool, prompt.get("is_token_ids") or [False] * len(rows)))
    if not len(ids) == len(is_token) == len(rows):
        raise RequestError(f"{PROMPT_EMBEDS} and its token ids differ in length; correct them")
    ids = [int(id) if real else NO_TOKEN for id, real in zip(ids, is_token, strict=True)]
    # To the prefix cache, a real token of that id looks like a row of zeros.
    lookalikes = [at for at, id in enumerate(ids) if is_token[at] and id == NO_TOKEN]
    salt = f"{lookalikes} {prompt.get('cache_salt')}"
    fields = {"prompt_token_ids": ids, "is_token_ids": is_token, "cache_salt": salt}
    return {**prompt, "prompt_embeds": rows, **fields}


def stamped(
    prompt: EngineInput,
    params: SamplingParams,
    selection: Selection,
    caller: Caller,
    base: BaseModel,
    config: Any,
) -> tuple[EngineInput, SamplingParams]:
    """The request as the engine gets it. `config` is the `VllmConfig`.

    The arguments stay as they are, since callers reuse them.
    """
    for key in params.extra_args or ():
        if str(key).startswith(RESERVED):
            raise RequestError(
                f"{quote(key)} is reserved; remove it and pick adapters with `model`"
            )
    if prompt["type"] == "multimodal":
        _check_takes_images(selection, base)
    if selection.adapters and prompt["prompt_token_ids"]:
        _check_marks(prompt, config)
    salt = cache_salt(_salted(selection, config), prompt.get("cache_salt"), caller.cache_owner)
    prompt = {**prompt, "cache_salt": salt}
    ours = {STAMPS_KEY: stamps_for(selection, salt), TENANT_KEY: caller.prefix}
    if ours := {key: value for key, value in ours.items() if value}:
        params = with_extra_args(params, ours)
    params = with_scored_rows(params, len(prompt["prompt_token_ids"]), selection.virtual_tokens)
    if count := selection.virtual_tokens:
        _add_placeholders(prompt, params, count, config.model_config.max_model_len)
    return prompt, params


def _salted(selection: Selection, config: Any) -> Iterator[str]:
    """An activated LoRA is left out, since the scheduler marks the blocks that it changes.

    Another's KV connector may know nothing of those marks, so there it shares no block.
    """
    for adapter in selection.adapters:
        if not adapter.invocation:
            yield adapter.digest
        elif has_foreign_connector(config):
            yield f"{adapter.digest} from {selection.lora_start}"


def text_ids(prompt: EngineInput) -> list[int]:
    """Those that are looked up in the embedding table, as an image's are not."""
    ids = list(prompt["prompt_token_ids"])
    for places in prompt.get("mm_placeholders", {}).values():
        for place in places:
            ids[place.offset : place.offset + place.length] = [NO_TOKEN] * place.length
    return ids


def _check_marks(prompt: EngineInput, config: Any) -> None:
    """Gemma 3n has tables of its own for the marks of images and sounds, which vLLM passes over."""
    tower = getattr(config.model_config.hf_config, "vision_config", None)
    if (first := getattr(tower, "vocab_offset", 0)) and max(prompt["prompt_token_ids"]) >= first:
        raise RequestError(
            "vLLM embeds this model's marks of images and sounds otherwise than PEFT, so its "
            "adapters take neither those inputs nor their marks; send plain text"
        )


def _check_takes_images(selection: Selection, base: BaseModel) -> None:
    if any(adapter.is_text_only for adapter in selection.weights):
        raise RequestError(
            "this adapter has trained a tower that was left out of it; send text alone, or add it "
            "again from the folder that training saved, which serves it whole or names the obstacle"
        )
    if base.why_no_tower and any(adapter.has_tower for adapter in selection.weights):
        raise RequestError(f"this adapter takes text alone, since {base.why_no_tower}")
    if selection.prompt and selection.prompt.kind is Kind.PREFIX:
        raise RequestError("a prefix cannot go in front of images or sounds; send text alone")
    # PEFT does not move Gemma 4's token types along, so the wrong positions count as the image's.
    if selection.prompt and base.model_type.startswith("gemma4"):
        raise RequestError(
            "on this model, PEFT does not put a soft prompt in front of images or sounds "
            "correctly; send text alone"
        )


def _add_placeholders(
    prompt: EngineInput, params: SamplingParams, count: int, max_model_len: int
) -> None:
    room = room_to_generate(prompt, count, max_model_len)
    tokens = prompt["prompt_token_ids"]
    front = placeholders(count, tokens, params.repetition_penalty)
    if prompt["type"] == "embeds":
        front = [NO_TOKEN] * count
        prompt["prompt_embeds"] = pad(prompt["prompt_embeds"], (0, 0, count, 0))
        prompt["is_token_ids"] = [False] * count + prompt["is_token_ids"]
    if prompt["type"] == "multimodal":
        prompt["mm_placeholders"] = {
            modality: [replace(place, offset=place.offset + count) for place in places]
            for modality, places in prompt["mm_placeholders"].items()
        }
    prompt["prompt_token_ids"] = [*front, *tokens]
    params.max_tokens = min(params.max_tokens or room, room)
    if params.min_tokens > params.max_tokens:
        raise RequestError(
            f"min_tokens is {params.min_tokens}, but the prompt and {count} virtual "
            f"tokens leave room for {room}; lower it or shorten the prompt"
        )
    params.routed_experts_prompt_start = max(params.routed_experts_prompt_start, 0) + count
    if params.prompt_logprob_token_ids is not None or params.prompt_logprob_start is not None:
        params.prompt_logprob_start = (params.prompt_logprob_start or 0) + count


def room_to_generate(prompt: EngineInput, virtual_tokens: int, max_model_len: int) -> int:
    """How many tokens fit behind the virtual ones and `prompt`. Refuses one that cannot run."""
    length = len(prompt["prompt_embeds" if prompt["type"] == "embeds" else "prompt_token_ids"])
    if not length:
        raise RequestError("the prompt is empty; send at least one token")
    room = max_model_len - virtual_tokens - length
    if room < 1:
        raise RequestError(
            f"the prompt's {length} tokens and the adapter's {virtual_tokens} virtual tokens fill "
            f"the context of {max_model_len}; shorten the prompt by {1 - room}"
        )
    return room


def without_placeholders(output: RequestOutput, virtual_tokens: int) -> RequestOutput:
    """`output` as if the prompt had only its real tokens. vLLM shares the lists, so copy."""
    output = copy(output)
    if output.prompt_token_ids is not None:
        output.prompt_token_ids = output.prompt_token_ids[virtual_tokens:]
    if scores := output.prompt_logprobs:
        # Counted from the end, since a prefix is not scored. Nor does the API score a first token.
        first = len(scores) - len(output.prompt_token_ids or ()) + 1
        output.prompt_logprobs = [None, *scores[first:]]
    if output.num_cached_tokens is not None:
        cached = output.num_cached_tokens
        output.num_cached_tokens = max(cached - virtual_tokens, 0)
        if output.num_cache_creation_tokens is not None:
            virtual_written = max(virtual_tokens - cached, 0)
            written = output.num_cache_creation_tokens
            output.num_cache_creation_tokens = max(written - virtual_written, 0)
    return output
