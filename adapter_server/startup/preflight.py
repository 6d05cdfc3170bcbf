"""Reads the adapters given by flag before the engine starts, to size it and to fail early."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from adapter_commons.errors import AdapterError, OutageError, naming_adapter, quote, with_cause
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.names import check_name
from adapter_commons.identity.options import Options
from adapter_commons.sources.downloads import fetch
from adapter_commons.sources.source import parse_source
from adapter_server.kinds import read_adapter
from adapter_server.startup.entries import NamedSource

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Measured:
    name: str
    folder: Path
    source: str
    options: Options
    # Without its tensors.
    adapter: CanonicalAdapter


def measure(
    sources: Sequence[NamedSource],
    base: BaseModel,
    scratch: Path,
    max_bytes: int,
    stored: Collection[str] = (),
) -> list[Measured]:
    """Downloads go into `scratch`. A folder's config decides its kind, whichever flag gave it.

    A `stored` name whose source is down is left out, so that its stored version serves.
    """
    measured: dict[str, Measured] = {}
    for number, given in enumerate(sources):
        name = given.name
        check_name(name)
        with naming_adapter(name):
            if name in measured or name in base.served_names:
                raise AdapterError("another adapter or the base model has that name; rename it")
            try:
                folder, place = fetch(parse_source(given.source), scratch / str(number), max_bytes)
            except OutageError as error:
                if name not in stored:
                    raise
                line = "Adapter %s serves from the store, since its source cannot be read: %s"
                logger.warning(line, quote(name), with_cause(error))
                continue
            found = read_adapter(folder, base, max_bytes, given.options)
        measured[name] = Measured(name, folder, place, given.options, found.without_tensors())
    return list(measured.values())
