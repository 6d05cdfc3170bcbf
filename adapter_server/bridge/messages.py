"""What the three processes tell each other inside vLLM's own messages."""

from collections.abc import Mapping
from copy import copy
from typing import Any, NamedTuple

from adapter_commons.identity.adapter import Kind, Selection
from adapter_commons.worker.step import Stamp, Stamps

# In `additional_config`: the slots' count and size for each kind that is on, and the class that
# our scheduler extends.
SLOTS_KEY, SCHEDULER_KEY = "adapter_server", "adapter_server_scheduler"
# There too, an `EngineRoom`. vLLM keys its compiled models by all of these.
ROOM_KEY = "adapter_server_room"
# And the value of `--cpu-kernels`.
CPU_KERNELS_KEY = "adapter_server_cpu_kernels"
# And, only for an embedder that was saved without its head, what its weights' names lack in front.
NAME_PREFIX_KEY = "adapter_server_name_prefix"
# And, with speculation, whether replies tell of their drafts. The engine always counts those.
SHOWS_DRAFTS_KEY = "adapter_server_shows_drafts"
# In GPT-2's config: the place of `scale_attn_by_inverse_layer_idx`, which vLLM refuses.
SCALES_BY_LAYER = "adapter_server_scales_by_layer"
# In `SamplingParams.extra_args`: a request's stamps. Clients may use no key with this beginning.
RESERVED = "adapter_server_"
STAMPS_KEY = f"{RESERVED}stamps"
# There too, for a scoped key's request: its tenant.
TENANT_KEY = f"{RESERVED}tenant"
# There too, for a request with a grammar: the stored folder of its adapter's own tokenizer.
TOKENIZER_KEY = f"{RESERVED}tokenizer"
# And its `GrammarCost`.
GRAMMAR_KEY = f"{RESERVED}grammar"
# As `stop_reason`: why the engine ended a request with an error. A dead end is a grammar that
# allows none of the tokens that the request's other fields leave.
OVERFLOW, BAD_GRAMMAR, DEAD_END = (f"adapter_server.{name}" for name in ("nan", "grammar", "stuck"))
SLOW_GRAMMAR = "adapter_server.slow"


class EngineRoom(NamedTuple):
    # The base model's token ids, and how many more there are for adapters.
    vocabulary: int
    extra_tokens: int
    takes_scales: bool
    adapts_experts: bool
    adapts_towers: bool = False


def engine_room(config: Any) -> EngineRoom:
    return EngineRoom(*config.additional_config[ROOM_KEY])


def widen(config: Any) -> None:
    """Samplers and grammars get the extra ids. Layers go by `hf_config`, and keep their size.

    The API process does not call it, so there vLLM refuses those ids to all other requests.
    """
    room = engine_room(config)
    config.model_config.model_arch_config.vocab_size = room.vocabulary + room.extra_tokens


def with_extra_args(params: Any, more: Mapping[str, object]) -> Any:
    """A copy of `SamplingParams`, since callers reuse theirs."""
    params = copy(params)
    params.extra_args = {**(params.extra_args or {}), **more}
    return params


def stamps_for(selection: Selection, salt: str | None = None) -> dict[str, list[Any]]:
    starts = {Kind.LORA: selection.lora_start}
    return {
        each.kind.value: [each.digest, each.virtual_tokens, salt, starts.get(each.kind, 0)]
        for each in selection.adapters
    }


def read(sent: dict[str, list[Any]]) -> Stamps:
    return {Kind(kind): Stamp(*stamp) for kind, stamp in sent.items()}


def stamps_in(params: Any) -> Stamps:
    """The stamps in a request's `SamplingParams`."""
    return read(params.extra_args.get(STAMPS_KEY, {})) if params and params.extra_args else {}


def lora_start_in(params: Any) -> int:
    """The first position that the LoRA in a request's `SamplingParams` acts on."""
    return stamp.start if (stamp := stamps_in(params).get(Kind.LORA)) else 0


def has_foreign_connector(config: Any) -> bool:
    """Whether the `VllmConfig` has another KV connector than ours."""
    return getattr(config.kv_transfer_config, "kv_connector", None) not in (None, "PrefixConnector")


def tenant_in(params: Any) -> str:
    """The tenant in a request's `SamplingParams`, which is empty for the operator's requests."""
    return str(params.extra_args.get(TENANT_KEY, "")) if params and params.extra_args else ""
