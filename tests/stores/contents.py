"""All that a catalog holds, as JSON. It runs on the code of every release that has a fixture."""

import json
from dataclasses import asdict, replace


def contents(catalog):
    found = {f"name {name}": _history(history) for name, history in catalog.histories().items()}
    if hasattr(catalog, "events"):
        found["keys"] = {hash: key.model_dump() for hash, key in catalog.keys.changes()[1].items()}
        found |= {f"event {event.id}": event.model_dump() for event in catalog.events.read()}
        found["usage"] = sorted(catalog.totals.rows(), key=str)
    if hasattr(catalog, "starts"):
        found["first weights"] = catalog.starts.first()
    return json.loads(json.dumps(found, default=str))


def _history(history):
    found = asdict(history)
    for field in filter(found.get, ("entry", "hidden")):
        entry = getattr(history, field)
        found[field]["current"] = entry.current.number
        found[field]["rollbacks"] = [_rollback(entry, version) for version in entry.versions]
    return found


def _rollback(entry, version):
    """The number that a rollback from this version leads to."""
    if hasattr(entry, "before"):
        return getattr(entry.before(version), "number", None)
    is_first = version is entry.versions[0]
    return None if is_first else replace(entry, current=version).rollback_target(None).number
