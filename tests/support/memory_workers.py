"""A manager on a real store whose workers are a set, for tests of policy alone."""

import asyncio
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace

from prometheus_client import CollectorRegistry

from adapter_commons.admission.limits import Limits, Room
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.checkpoint import bare
from adapter_commons.store.folder import open_store
from adapter_server.kinds import KINDS
from adapter_server.manager import AdapterManager
from adapter_server.serving.checker import Checker
from adapter_server.serving.stats import Stats
from adapter_server.startup.base_weights import WeightsAtStart
from tests.support.models import TINY_BASE


class MemoryWorkers:
    def __init__(self, base):
        self._base, self.held, self.failing = base, set(), False
        self.awake = asyncio.Event()
        self.awake.set()

    async def adaptable_shapes(self, _modules):
        modules = self._base.checkpoint.modules
        return modules | {bare(name): shape for name, shape in modules.items()}

    async def load(self, adapter, _packed=None):
        if self.failing:
            raise MemoryError
        self.held.add(adapter.digest)

    async def unload(self, adapter):
        self.held.remove(adapter.digest)

    async def slot_reports(self):
        return {}


@asynccontextmanager
async def manager_in_memory(path, base=TINY_BASE, keep=2, may_defer=False, rooms=None, folder=None):
    """Unless it gets `rooms`, it serves soft prompts of up to 4 tokens: 2 loaded, and 1 in use."""
    off = dict.fromkeys(KINDS, Room(0, 0, 0, 0, "off"))
    limits = Limits(off | (rooms or {Kind.SOFT_PROMPT: Room(1, 4, 2, 1)}), 1, *[2**20] * 5)
    limits = replace(limits, vocabulary=base.vocabulary)
    workers = MemoryWorkers(base)
    with nullcontext(folder) if folder else open_store(path, "m", keep) as folder:
        weights = await WeightsAtStart(base.checkpoint, None).loaded(folder.catalog.starts)
        checker = Checker(base, weights, limits, workers)
        manager = AdapterManager(folder, checker, workers, Stats(CollectorRegistry()))
        async with manager.running(may_defer=may_defer):
            yield manager, workers
