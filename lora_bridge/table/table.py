"""The rows of the embedding and of the output head that an adapter replaces, as they are stored."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from adapter_commons.worker.holder import Tensors

# Up to this many changed rows of a matrix are kept without the rest.
FEW_ROWS = 1024
_SIZE, _SHIFT = "vocabulary", "head.shift"


@dataclass(frozen=True)
class Rows:
    values: torch.Tensor
    # Ascending. None if `values` is the whole matrix.
    ids: torch.Tensor | None = None


@dataclass(frozen=True)
class Table:
    # How many token ids the adapter has, or 0 for as many as the base model.
    vocabulary: int = 0
    # One object if they are tied.
    embedding: Rows | None = None
    head: Rows | None = None
    # What to add to each logit. In a row of `head`, that is the whole bias.
    shift: torch.Tensor | None = None

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> "Table":
        if _SIZE not in tensors:  # PEFT's own form of a whole embedding.
            return cls(embedding=Rows(*tensors.values()))

        def rows(name: str) -> Rows | None:
            values, ids = tensors.get(f"{name}.rows"), tensors.get(f"{name}.ids")
            return None if values is None else Rows(values, None if ids is None else ids.long())

        tied, size = rows("tied"), int(tensors[_SIZE])
        return cls(size, tied or rows("embedding"), tied or rows("head"), tensors.get(_SHIFT))

    def tensors(self) -> dict[str, torch.Tensor]:
        """All are floating-point, as in any adapter's file. Rows take 16 bits if that is exact."""
        tensors = {_SIZE: torch.tensor([float(self.vocabulary)])}
        for name, rows in self.matrices.items():
            narrow = rows.values.bfloat16()
            exact = narrow if narrow.float().equal(rows.values) else rows.values
            tensors[f"{name}.rows"] = exact.contiguous()
            if rows.ids is not None:
                tensors[f"{name}.ids"] = rows.ids.float()
        return tensors if self.shift is None else tensors | {_SHIFT: self.shift}

    @property
    def matrices(self) -> dict[str, Rows]:
        named = {"embedding": self.embedding, "head": self.head}
        named = {"tied": self.head} if self.embedding is self.head else named
        return {name: rows for name, rows in named.items() if rows}

    def moved(self, move: Callable[[Rows], Rows], shift: torch.Tensor | None) -> "Table":
        embedding = self.embedding and move(self.embedding)
        head = embedding if self.head is self.embedding else self.head and move(self.head)
        return Table(self.vocabulary, embedding, head, shift)
