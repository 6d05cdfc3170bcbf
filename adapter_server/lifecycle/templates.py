"""The chat templates of stored adapters."""

from collections.abc import Mapping
from functools import lru_cache

from adapter_commons.adapter import Selection
from adapter_commons.chat_template import stored_templates
from adapter_commons.errors import RequestError
from adapter_commons.store import Store

_CACHED = 1024


class Templates:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._cached = lru_cache(_CACHED)(self._read)

    def of(self, selection: Selection) -> Mapping[str, str]:
        """Empty if the base model's apply. It may read from the store, so call it in a thread."""
        found = [self._cached(a.digest) for a in selection.adapters if a.has_chat_template]
        if found and found[0] != found[-1]:
            raise RequestError(
                "the two adapters have different chat templates; add one of them without its "
                "own, or use /v1/completions"
            )
        return found[0] if found else {}

    def _read(self, digest: str) -> Mapping[str, str]:
        self._store.verify(digest)
        return stored_templates(self._store.path(digest))
