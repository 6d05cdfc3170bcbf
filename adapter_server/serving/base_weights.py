"""Keeps what was computed from some base weights away from an engine that holds others."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from adapter_commons.errors import AdapterError
from adapter_commons.identity.adapter import Adapter, Basis, Kind
from adapter_commons.identity.weight_reads import watching_reads
from adapter_commons.identity.weights import Weights, measure_weights, stamp_weights

_REMEDY = "add it again from its source, or restart on the earlier weights"
OTHER_WEIGHTS = (
    "it was added when the base model had other weights; make sure that it suits the present ones"
)


class BaseWeights:
    def __init__(self, loaded: Weights, first: str | None = None) -> None:
        """The engine has `loaded`. The store's `first` are those of `Starts.first`."""
        self.fingerprint, self._stamps = loaded.in_engine, loaded.stamps
        self._of_files, self._first = loaded.fingerprint, first or loaded.in_engine

    def basis(self, *, is_derived: bool, source: str | None = None) -> Basis:
        """For an adapter that is converted now."""
        return Basis(self.fingerprint, is_derived, source if is_derived else None)

    def is_derived(self, adapter: Adapter) -> bool:
        return any(part.basis_or(self._first).is_derived for part in adapter.stored)

    def problem(self, adapter: Adapter) -> str | None:
        """Why it would not answer as PEFT does on the engine's weights."""
        for part in adapter.stored:
            basis = part.basis_or(self._first)
            if basis.is_derived and basis.weights != self.fingerprint:
                how = "was" if part.basis else "comes from an earlier release, and may have been"
                return (
                    f"its stored form {how} computed from base weights ({basis.weights[:12]}) "
                    f"that are not this server's ({self.fingerprint[:12]}); {_REMEDY}"
                )
        return None

    def check(self, adapter: Adapter) -> None:
        if problem := self.problem(adapter):
            raise AdapterError(problem)

    def are_new_to(self, adapter: Adapter) -> bool:
        """Whether it was added under other weights."""
        parts = (part for part in adapter.stored if part.kind is not Kind.TOKENIZER)
        return any(part.basis_or(self._first).weights != self.fingerprint for part in parts)

    def warnings(self, adapter: Adapter) -> list[str]:
        """An adapter that holds nothing of the weights may still have been trained for them."""
        return [OTHER_WEIGHTS] if self.are_new_to(adapter) and not self.problem(adapter) else []

    @contextmanager
    def reading(self) -> Iterator[set[Path]]:
        """As `watching_reads`, and it raises if the files no longer hold the engine's weights."""
        with watching_reads() as files:
            yield files
        for folder in {file.parent for file in files} if self._stamps else ():
            if stamp_weights(folder) != self._stamps:
                found = measure_weights(folder)
                if found.fingerprint != self._of_files:
                    raise AdapterError(
                        "it needs the base model's weights, whose files have changed since the "
                        "server loaded them; restart the server, or put the earlier files back"
                    )
                self._stamps = found.stamps
