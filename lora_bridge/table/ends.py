"""Works out the embedding and the output head that PEFT would have after loading an adapter."""

from collections.abc import Iterable, Iterator

import torch
from torch.nn.functional import pad

from adapter_commons.errors import AdapterError, MisfitError, quote
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.checkpoint import LinearShape, bare
from lora_bridge.config import MERGE_REMEDY, UpdateConfig
from lora_bridge.factors import EMBEDDING, HEAD, Factors, Term
from lora_bridge.fit import LARGEST_RANK
from lora_bridge.saved import SavedTensors, is_copy

TOKEN_ROWS = "trainable_tokens_delta"
_ORIGINAL = "original_module."
# The factors of the two ends that have an entry for each token, and in which dimension.
_BY_TOKEN = {"lora_embedding_A": 1, "lora_B.weight": 0}


class End:
    """The embedding or the head. Rows that the adapter needs and did not save are NaN."""

    def __init__(self, saved: SavedTensors, config: UpdateConfig, name: str) -> None:
        self._base = saved.base
        self.target = next((m for m in saved.base.modules if bare(m) == name), "")
        shape = saved.base.modules.get(self.target, LinearShape(0, 0))
        self.width = shape.outputs if name == EMBEDDING else shape.inputs
        found = [m for m in saved.modules_with() if self.target and saved.target(m) == self.target]
        # The name that the adapter saved it under.
        self.module = found[0] if found else self.target
        self.is_whole = bool(self.target) and config.saves(self.target)
        # What PEFT puts into its own copy of the module, and into the base model's weight.
        self.matrix = saved.take_if_there(self.module, "weight", None, None)
        self.under = saved.take_if_there(self.module, f"{_ORIGINAL}weight", None, None)
        if not self.is_whole and self.under is None:
            self.matrix, self.under = None, self.matrix
        for matrix in (self.matrix, self.under):
            if matrix is not None and matrix.shape[1] != self.width:
                raise MisfitError(
                    f"its {quote(self.module)} has rows of {matrix.shape[1]} values, but the base "
                    f"model's have {self.width}; serve it on the model that it was trained for"
                )

    def of_base(self, size: int, parameter: str = "weight") -> torch.Tensor:
        whole = self._base.weight(self.target, parameter)[:size]
        return torch.cat([whole, whole.new_full((size - len(whole), *whole.shape[1:]), torch.nan)])

    def load_under(self, under: torch.Tensor, vocabulary: int) -> None:
        """PEFT saves the base model's rows beside many adapters. Unchanged, they have no effect."""
        original, count = self.of_base(len(under)), min(len(under), vocabulary)
        if not is_copy(under[:count], original[:count]):
            self.matrix = under
        elif len(under) > vocabulary:
            self.matrix = torch.cat([original[:count], under[count:]])

    def edited(self, size: int) -> torch.Tensor:
        """A matrix that the caller may change."""
        self.matrix = self.of_base(size) if self.matrix is None else self.matrix.clone()
        return self.matrix


class Ends:
    """Takes all tensors that replace rows. `bias` is None while the head has the base model's."""

    def __init__(self, saved: SavedTensors, config: UpdateConfig, base: BaseModel) -> None:
        self._saved, self._config, self._vocabulary = saved, config, base.vocabulary
        self.embedding, self.head = both = [End(saved, config, name) for name in (EMBEDDING, HEAD)]
        self._both, self._is_tied = both, self.head.target in saved.base.tied
        self._tie_whole_modules()
        self._tokens = {
            end: trained_tokens(saved, config, end.module)
            for end in both
            if end.module in saved.modules_with(TOKEN_ROWS)
        }
        self.size = self._size()
        self._check_tie_is_clear()
        for end in both:
            self._load(end)
        self.bias = self._take_bias()
        self._put_tokens()

    @property
    def trains_unknown_tokens(self) -> bool:
        """Among the base model's rows, which its tokenizer need not all use."""
        known = self._saved.base.tokenizer
        ids = (at for each in self._tokens.values() for at in each)
        return bool(known) and any(len(known) <= at < self._vocabulary for at in ids)

    def absorbing(self, terms: Iterable[Term]) -> Iterator[Term]:
        """A LoRA keeps the base model's token ids. What it does to others goes into their rows."""
        for module, factors in terms:
            target = self._saved.target(module)
            end = next((end for end in self._both if end.target == target), None)
            if end and self._config.use_dora:
                self._merge_dora(end, factors)
            else:
                yield module, self._cut(end, factors) if end else factors

    def add_to_bias(self, shift: torch.Tensor) -> None:
        self.bias = (self.base_bias() if self.bias is None else self.bias) + shift

    def base_bias(self) -> torch.Tensor:
        has_bias = f"{self.head.target}.bias" in self._saved.base.parameters
        return self.head.of_base(self.size, "bias") if has_bias else torch.zeros(self.size)

    def _tie_whole_modules(self) -> None:
        """With `ensure_weight_tying`, PEFT gives both one weight, which it saves for each."""
        if not (self._is_tied and self._config.ensure_weight_tying):
            return
        if self.embedding.is_whole or self.head.is_whole:
            own = self.head.under if self.head.matrix is None else self.head.matrix
            rows = self.embedding.matrix
            if rows is None or own is None or not rows.equal(own):
                raise AdapterError(
                    "it sets ensure_weight_tying, but its embedding and its head differ; set that "
                    "to false in its config, and name the trained ones in modules_to_save"
                )
            self.head.matrix, self.head.is_whole, self.embedding.is_whole = rows, True, True

    def _check_tie_is_clear(self) -> None:
        follows_config = self._tokens or self._config.ensure_weight_tying
        is_resized = self.size != self._vocabulary
        if (follows_config or is_resized) and self._saved.base.is_tied_by_config_only:
            raise AdapterError(
                "it resizes the vocabulary, trains tokens or sets ensure_weight_tying, and the "
                "base model's config ties a head that its files keep apart, so PEFT would tie the "
                "two in part; set tie_word_embeddings to false in that config, and train on that"
            )

    def _size(self) -> int:
        matrices = [matrix for end in self._both for matrix in (end.matrix, end.under)]
        sizes = {len(matrix) for matrix in matrices if matrix is not None}
        for end, (name, dimension) in zip(self._both, _BY_TOKEN.items(), strict=True):
            if end.module in self._saved.modules_with(name):
                sizes.update(self._saved.peek(end.module, name).shape[dimension : dimension + 1])
        if len(sizes) > 1:
            raise AdapterError(
                f"its tensors have {min(sizes)} and {max(sizes)} token rows; use the weights of "
                "one training run"
            )
        needed = max((max(ids) + 1 for ids in self._tokens.values()), default=0)
        # Each row beyond the base model's must be a trained one, so there cannot be more.
        trained = max(map(len, self._tokens.values()), default=0)
        size = sizes.pop() if sizes else max(self._vocabulary, needed)
        has_rows = any(matrix is not None for matrix in matrices)
        if needed > size or (size > self._vocabulary + trained and not has_rows):
            raise unsaved_rows(self._vocabulary)
        return size

    def _load(self, end: End) -> None:
        if end.is_whole and (end.matrix is None or self._saved.holds(end.module, "lora_")):
            raise AdapterError(
                f"its modules_to_save names {quote(end.module)}, but it has no such weight, or "
                "adapts it too; save it again with PEFT, and train one of the two"
            )
        # Tied ends load into the same memory, and the head is loaded last.
        sources = (self.head.under, self.embedding.under) if self._is_tied else (end.under,)
        under = next((matrix for matrix in sources if matrix is not None), None)
        if end.matrix is None and under is not None:
            end.load_under(under, self._vocabulary)

    def _take_bias(self) -> torch.Tensor | None:
        self._saved.take_if_there(self.head.module, f"{_ORIGINAL}bias", None)
        bias = self._saved.take_if_there(self.head.module, "bias", self.size)
        return None if bias is None or is_copy(bias, self.base_bias()) else bias

    def _put_tokens(self) -> None:
        """Writes the trained tokens into the matrices, unless they fit into an ordinary LoRA."""
        if self._is_tied and self.embedding in self._tokens and self.head.is_whole:
            raise AdapterError(
                f"it trains tokens of an embedding that is tied to its saved {HEAD}, which PEFT "
                f"itself cannot load; train it with modules_to_save=['{EMBEDDING}', '{HEAD}']"
            )
        # They act before an activated LoRA's invocation too, so they cannot be a part of it.
        is_special = self._config.use_dora or self._config.alora_invocation_tokens
        is_plain = self.size == self._vocabulary and not is_special
        fits = all(len(ids) <= LARGEST_RANK for ids in self._tokens.values())
        on_base = all(
            end.matrix is None or (end.is_whole and end not in self._tokens) for end in self._both
        )
        if is_plain and fits and on_base:
            return
        for end, ids in self._tokens.items():
            rows = self._saved.take(end.module, TOKEN_ROWS, len(ids), end.width)
            follows = self._is_tied and end is self.embedding and self.head not in self._tokens
            for each in (end, self.head) if follows else (end,):
                each.edited(self.size)[ids] = rows

    def _by_token(self, end: End, factors: Factors) -> Factors:
        """The factors, turned so that `b` has a row for each token."""
        turned = Factors(factors.b.T, factors.a.T) if end is self.embedding else factors
        if (len(turned.b), turned.a.shape[1]) != (self.size, end.width):
            raise MisfitError(
                f"its factors for {quote(end.module)} do not fit the base model's; serve it on the "
                "model that it was trained for"
            )
        return turned

    def _cut(self, end: End, factors: Factors) -> Factors:
        if self.size == self._vocabulary:
            return factors
        turned, usual = self._by_token(end, factors), self._vocabulary
        if self.size > usual:
            end.edited(self.size)[usual:] += turned.b[usual:] @ turned.a
        rows = pad(turned.b, (0, 0, 0, usual - self.size))
        return Factors(rows.T, factors.b) if end is self.embedding else Factors(factors.a, rows)

    def _merge_dora(self, end: End, factors: Factors) -> None:
        if end in self._tokens:
            raise AdapterError(
                f"it has DoRA and trained tokens on {quote(end.module)}; {MERGE_REMEDY}"
            )
        turned, along = self._by_token(end, factors), int(end is self.head)
        matrix = end.edited(self.size)
        norms = matrix.addmm_(turned.b, turned.a).norm(dim=along)
        magnitude = self._saved.take(end.module, "lora_magnitude_vector", len(norms))
        matrix.mul_((magnitude / norms).unsqueeze(along))


def trained_tokens(saved: SavedTensors, config: UpdateConfig, module: str) -> list[int]:
    """A tied head has those of the embedding, unless it has its own."""
    tied_to = saved.base.tied.get(saved.target(module), module)
    indices = config.tokens_of(module) or config.tokens_of(tied_to) or []
    if not indices or len(set(indices)) < len(indices):
        raise AdapterError("its trainable token indices are missing or repeated; list each once")
    return indices


def unsaved_rows(vocabulary: int) -> AdapterError:
    return AdapterError(
        f"it was trained with more than the base model's {vocabulary} tokens, and some new rows of "
        "its embedding or head were not saved, so PEFT would draw them at random; save it again "
        "with save_embedding_layers=True. That saves both only if the adapter targets both or "
        f"neither, so otherwise train it with modules_to_save=['{EMBEDDING}', '{HEAD}']"
    )
