"""LoRA on a CPU: tokens are grouped by adapter once per step, then multiplied in batches.

Needs only torch.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Bucket:
    """Adapters with about as many tokens each, padded to one length for `bmm`."""

    slots: list[int]
    # The same slots as an index. A slice makes a view of the weights, and not a copy.
    slot_index: slice | torch.Tensor
    # [len(slots) * length]: the batch row that each padded position reads.
    padded_rows: torch.Tensor
    # The positions that are not padding (None if all), and their batch rows.
    real_positions: torch.Tensor | None
    real_rows: torch.Tensor


def group_tokens(token_slots: Sequence[int]) -> list[Bucket]:
    """Buckets for one step. Tokens without LoRA have slot -1 and are in no bucket.

    Counts within a bucket differ less than twofold, so a long prefill beside single decode
    tokens makes none of them pay for its length.
    """
    rows_by_slot: dict[int, list[int]] = defaultdict(list)
    for row, slot in enumerate(token_slots):
        if slot >= 0:
            rows_by_slot[slot].append(row)
    by_size: dict[int, dict[int, list[int]]] = defaultdict(dict)
    for slot, rows in sorted(rows_by_slot.items()):
        # Up to 8 rows cost less than one more round of calls.
        by_size[max(len(rows) - 1, 7).bit_length()][slot] = rows
    return [_bucket(groups) for groups in by_size.values()]


def add_lora(
    y: torch.Tensor, x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, bucket: Bucket
) -> None:
    """`y[row] += b[slot] @ a[slot] @ x[row]` for the bucket's rows, in place.

    y: `[tokens, outputs]`; x: `[tokens, inputs]`; a: `[slots, rank, inputs]`;
    b: `[slots, outputs, rank]`. Other rows of `y` are neither read nor written.
    """
    grouped = x.index_select(0, bucket.padded_rows).view(len(bucket.slots), -1, x.shape[1])
    shrunk = torch.bmm(grouped.to(a.dtype), a[bucket.slot_index].mT)
    delta = torch.bmm(shrunk, b[bucket.slot_index].mT).flatten(0, 1)
    if bucket.real_positions is not None:
        delta = delta.index_select(0, bucket.real_positions)
    y.index_copy_(0, bucket.real_rows, y.index_select(0, bucket.real_rows).add_(delta))


def used_rank(a: torch.Tensor) -> int:
    """The rows of `a` (`[rank, inputs]`) up to its last that is not zero."""
    used = a.any(dim=1).nonzero()
    return int(used[-1]) + 1 if len(used) else 0


def _bucket(rows_by_slot: dict[int, list[int]]) -> Bucket:
    slots, groups = list(rows_by_slot), list(rows_by_slot.values())
    length = max(map(len, groups))
    padded = [row for rows in groups for row in rows + rows[:1] * (length - len(rows))]
    real = [index * length + at for index, rows in enumerate(groups) for at in range(len(rows))]
    adjacent = slots[-1] - slots[0] + 1 == len(slots)
    return Bucket(
        slots=slots,
        slot_index=slice(slots[0], slots[-1] + 1) if adjacent else torch.tensor(slots),
        padded_rows=torch.tensor(padded),
        real_positions=torch.tensor(real) if len(real) < len(padded) else None,
        real_rows=torch.tensor([padded[position] for position in real]),
    )
