"""Classifies a list of prompts, each with its own adapter."""

from collections import defaultdict
from collections.abc import Sequence

from adapter_server.bridge.frontend.classify import Classifier
from adapter_server.bridge.frontend.generation.pool import work_through
from adapter_server.bridge.frontend.startup.engine import Running
from adapter_server.classification import Classification, ClassifyQuery

_ADAPTERS_AT_ONCE = 64


async def classify_each(
    running: Running, query: ClassifyQuery, names: Sequence[str]
) -> list[Classification]:
    """In the order of the prompts. One refusal ends them all."""
    places: dict[str, list[int]] = defaultdict(list)
    for at, name in enumerate(names):
        places[name].append(at)
    found: dict[int, Classification] = {}
    source, prompts = "messages" if query.messages else "input", query.prompts

    async def classify(name: str) -> None:
        own = query.model_copy(update={source: [prompts[at] for at in places[name]]})
        async with running.client.lease(name) as lease:
            for each in (await Classifier(running, lease).classify(own))[0]:
                each.index = places[name][each.index]
                found[each.index] = each

    await work_through(list(places), classify, _ADAPTERS_AT_ONCE)
    return [found[at] for at in range(len(names))]
