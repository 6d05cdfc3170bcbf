"""Makes a table of the rows that an adapter changes in the embedding and the head."""

import torch

from adapter_commons.errors import AdapterError
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.options import Options
from adapter_commons.sources.peft_folder import PeftFolder
from lora_bridge.table.ends import End, Ends, unsaved_rows
from lora_bridge.table.table import FEW_ROWS, Rows, Table

# For a table that has no form in PEFT.
STORED_TYPE = "adapter_server_table"
# Sizes and ids are stored in float32.
_MAX_TOKENS = 2**24


def table_of(ends: Ends, peft_type: str, base: BaseModel) -> CanonicalAdapter | None:
    """None if nothing differs."""
    matrix, size = ends.embedding.matrix, ends.size * (ends.size != base.vocabulary)
    is_alone = not size and ends.head.matrix is None and ends.bias is None
    if is_alone and matrix is not None and ends.embedding.is_whole:
        base.check_finite(key := f"base_model.model.{ends.embedding.target}.weight", matrix)
        config = {"peft_type": "LORA", "modules_to_save": [key.split(".")[-2]]}
        return CanonicalAdapter(Kind.EMBEDDING, peft_type, config, {key: matrix})
    embedding, head = (_changed(end, ends.size, base) for end in (ends.embedding, ends.head))
    if embedding and head and _are_equal(embedding, head):
        head = embedding
    table = Table(size, embedding, head, _shift(ends, head, base))
    return _canonical(table, peft_type, base) if len(table.tensors()) > 1 or size else None


def read_stored_table(folder: PeftFolder, base: BaseModel, options: Options) -> CanonicalAdapter:
    options.allow_only()
    tensors = folder.tensors()
    try:
        table = Table.from_tensors(tensors)
        is_whole = table.tensors().keys() == tensors.keys() and _fits(table, base)
    except (TypeError, ValueError, OverflowError, RuntimeError, IndexError):
        is_whole = False
    if not is_whole:
        raise AdapterError("its table does not fit this model; add the folder that PEFT saved")
    return _canonical(table, "LORA", base)


def _changed(end: End, size: int, base: BaseModel) -> Rows | None:
    if end.matrix is None and size <= base.vocabulary:
        return None
    # Of the rows that `Ends` had to make up, every value is NaN.
    if end.matrix is None or end.matrix[base.vocabulary :].isnan().all(1).any():
        raise unsaved_rows(base.vocabulary)
    try:
        ids = (end.matrix != end.of_base(size)).any(1).nonzero()[:, 0]
    except AdapterError:  # The base model's rows are quantised, and the adapter needs none.
        return Rows(end.matrix)
    if len(ids) > min(FEW_ROWS, size // 2):
        return Rows(end.matrix)
    return Rows(end.matrix[ids], ids) if len(ids) else None


def _are_equal(one: Rows, other: Rows) -> bool:
    if one.ids is None or other.ids is None:
        return one.ids is other.ids and one.values.equal(other.values)
    return one.ids.equal(other.ids) and one.values.equal(other.values)


def _shift(ends: Ends, head: Rows | None, base: BaseModel) -> torch.Tensor | None:
    if ends.bias is None and head is None:
        return None
    included = ends.base_bias()
    bias = included.clone() if ends.bias is None else ends.bias
    if bias[base.vocabulary :].isnan().any():
        raise unsaved_rows(base.vocabulary)
    if head:
        included[slice(None) if head.ids is None else head.ids] = 0
    return shift if (shift := bias - included).any() else None


def _fits(table: Table, base: BaseModel) -> bool:
    size = table.vocabulary or base.vocabulary
    added = max(size - base.vocabulary, 0)

    def fits(rows: Rows | None) -> bool:
        if rows is None:
            return not added
        ids = torch.arange(size) if rows.ids is None else rows.ids
        is_ordered = ids.ndim == 1 and ids[0] >= 0 and ids[-1] < size and (ids.diff() > 0).all()
        is_complete = (ids >= base.vocabulary).sum() == added
        is_few = rows.ids is None or len(ids) <= FEW_ROWS
        has_shape = rows.values.shape == (len(ids), base.embedding_width)
        return bool(is_ordered and is_complete and is_few and has_shape)

    has_shift = table.shift is None or table.shift.shape == (size,)
    return 0 < size <= _MAX_TOKENS and has_shift and fits(table.embedding) and fits(table.head)


def _canonical(table: Table, peft_type: str, base: BaseModel) -> CanonicalAdapter:
    for name, rows in table.matrices.items():
        base.check_finite(f"its {name}", rows.values)
    if table.shift is not None:
        base.check_finite("its head's bias", table.shift)
    has_matrix = any(rows.ids is None for rows in table.matrices.values())
    return CanonicalAdapter(
        Kind.EMBEDDING if has_matrix else Kind.TOKEN_ROWS,
        peft_type,
        {"peft_type": STORED_TYPE},
        table.tensors(),
        vocabulary=table.vocabulary,
        has_head=bool(table.head or table.vocabulary) or table.shift is not None,
    )
