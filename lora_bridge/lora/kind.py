"""The kind `lora`."""

from argparse import Namespace
from collections.abc import Mapping, Sequence

from adapter_commons.admission.limits import Room
from adapter_commons.errors import AdapterError
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.checkpoint import LinearShape
from adapter_commons.identity.peft_files import PeftFiles
from adapter_commons.kind import AdapterKind, Machine, Sized
from adapter_commons.worker.holder import Site
from lora_bridge.export import export_lora
from lora_bridge.factors import EMBEDDING, HEAD, canonical_factors, is_vision, last_name
from lora_bridge.fit import slot_rank_for
from lora_bridge.lora.probes import PROBES
from lora_bridge.lora.reader import PEFT_TYPES, read_lora
from lora_bridge.lora.towers import as_matrix, whole_in
from lora_bridge.lora.vocabulary import VocabularyLoras

_DEFAULT_RANK = 64
# A GPU's slot has factors of this rank for every expert.
_DEFAULT_RANK_WITH_EXPERTS = 16
_MAX_LOADED = 1024
# On a CPU a slot holds no weights, so it costs nothing.
_CPU_SLOTS = 32
# Our kernel fills a factor A up to this rank.
_CPU_RANK_STEP = 16
# TRL's asynchronous trainer wants six.
_GPU_SLOTS = 8
# A LoRA on all linear layers of a Llama-like block has about this many values per rank and width.
# It stands in for the layers' shapes where Transformers lacks the model.
_SIZE_FACTOR = 18
_SCALED = "it scales or shifts layers (DoRA, IA3, or saved biases or norms)"
_NO_SCALES = f"{_SCALED}, and no room is set aside for that; restart with --enable-scaled-adapters"
_DUAL_BATCHES = f"{_SCALED}, which a split batch would mix up; restart without --enable-dbo"
_NO_EXPERTS = (
    "it adapts experts, and no room is set aside for that; restart with --enable-expert-adapters"
)


def _host_bytes(base: BaseModel, machine: Machine, rank: int, expert_rank: int) -> int:
    """What a worker's copy of a LoRA on all linear layers takes."""
    checkpoint, rank = base.checkpoint, max(rank, _CPU_RANK_STEP) if machine.is_cpu else rank
    factors = [
        rank * width
        for name, shape in checkpoint.modules.items()
        if last_name(name) not in (EMBEDDING, HEAD)
        and (not checkpoint.is_in_tower(name) or (is_vision(name) and not base.why_no_tower))
        for width in (shape.inputs, shape.outputs)
    ] or [rank * base.embedding_width] * base.cache_shape.layers * _SIZE_FACTOR
    for shape in checkpoint.experts.values() if expert_rank else ():
        factors += [shape.experts * expert_rank * width for width in (shape.inputs, shape.outputs)]
    sizes = (values * base.dtype.itemsize for values in factors)
    # For a GPU each factor is page-locked, and torch rounds such a block up to a power of two.
    return sum(size if machine.is_cpu else 1 << (size - 1).bit_length() for size in sizes)


class Loras(AdapterKind):
    name = Kind.LORA
    readers = dict.fromkeys(PEFT_TYPES, read_lora)
    probes = PROBES
    off_flag = "--no-enable-lora"

    def size(
        self, flags: Namespace, base: BaseModel, machine: Machine, adapters: Sequence[Sized]
    ) -> Room:
        """By default, as many of the largest are loaded as fit into a quarter of the memory."""
        default_slots = _CPU_SLOTS if machine.is_cpu else _GPU_SLOTS
        slots = flags.max_loras or min(default_slots, flags.max_cpu_loras or default_slots)
        if (has_experts := flags.enable_expert_adapters) is None:
            has_experts = any(adapter.expert_rank for adapter in adapters)
        least = _DEFAULT_RANK_WITH_EXPERTS if has_experts and not machine.is_cpu else _DEFAULT_RANK
        rank = flags.max_lora_rank or slot_rank_for(max([least, *(a.rank for a in adapters)]))
        # vLLM has this flag from 0.36.
        expert_rank = getattr(flags, "max_expert_lora_rank", None) or rank
        size = _host_bytes(base, machine, rank, expert_rank if has_experts else 0)
        fitting = min(machine.host_bytes // 4 // size, _MAX_LOADED)
        # A CPU skips the scales in every step that has none.
        if (is_scaled := flags.enable_scaled_adapters) is None:
            is_scaled = machine.is_cpu or any(adapter.is_scaled for adapter in adapters)
        scales_off = _DUAL_BATCHES if flags.enable_dbo else None if is_scaled else _NO_SCALES
        loaded = flags.max_cpu_loras or max(slots, fitting)
        experts_off = None if has_experts else _NO_EXPERTS
        return Room(slots, rank, loaded, slots, None, scales_off, experts_off, expert_rank)

    def check_room(self, adapter: Sized, room: Room) -> None:
        if adapter.rank > room.slot_size:
            raise AdapterError(
                f"it has rank {adapter.rank} but slots hold rank {room.slot_size}; restart with "
                f"--max-lora-rank {slot_rank_for(adapter.rank)}"
            )
        if adapter.expert_rank and room.experts_off:
            raise AdapterError(room.experts_off)
        if adapter.expert_rank > room.expert_rank:
            raise AdapterError(
                f"it has rank {adapter.expert_rank} on experts but slots hold rank "
                f"{room.expert_rank} there; restart with a larger --max-expert-lora-rank"
            )

    def missing_flags(self, adapter: Sized, room: Room) -> Mapping[str, object]:
        larger = f"--max-lora-rank {slot_rank_for(adapter.rank)}"
        return {
            "--enable-lora": room.off,
            larger: adapter.rank > room.slot_size,
            "--enable-scaled-adapters": adapter.is_scaled and room.scales_off,
            "--enable-expert-adapters": adapter.expert_rank and room.experts_off,
        }

    def shapes(self, adapter: CanonicalAdapter, base: BaseModel) -> dict[str, LinearShape]:
        shapes = {name: each.shape for name, each in canonical_factors(adapter.tensors).items()}
        shapes |= {name: as_matrix(each.shape) for name, each in whole_in(adapter.tensors).items()}
        return {n: shape for n, shape in shapes.items() if not (base.why_no_tower and is_vision(n))}

    def export(self, stored: PeftFiles, into: PeftFiles, base: BaseModel) -> None:
        export_lora(stored, into, base.checkpoint)

    def hold(self, site: Site, slots: int, slot_size: int) -> VocabularyLoras:
        return VocabularyLoras(site, slots)
