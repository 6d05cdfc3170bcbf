"""A stateful property test of catalog, store, registry and host cache, against a plain model."""

import asyncio
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from adapter_commons.admission.host_cache import HostCache
from adapter_commons.errors import RefusalError
from adapter_commons.store.folder import open_store
from adapter_server.catalog_copy.registry import Registry
from tests.support.invariants import check_cache
from tests.unit.test_store import add, canonical

KEEP, CAPACITY, IN_USE = 2, 3, 2
names = st.sampled_from("abcd")


class Lifecycle(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.path = Path(self.stack.enter_context(TemporaryDirectory()))
        self.loop = self.stack.enter_context(asyncio.Runner()).get_loop()
        self.folder = self.stack.enter_context(open_store(self.path, "m", KEEP))
        self.registry, self.revision = Registry(["base"]), 0
        self.cache = HostCache(CAPACITY, IN_USE, self)
        self.in_memory = set()
        # (digest, the task that waits for admission, the hold on the files)
        self.requests = []
        # The model: name -> version -> digest, and each name's current and last number.
        self.kept, self.current, self.last = {}, {}, {}
        for value, name in enumerate("abcd"):
            self.add(name, value)

    async def verify(self, adapter):
        await asyncio.sleep(0)

    async def load(self, adapter):
        await asyncio.sleep(0)
        assert adapter.digest not in self.in_memory
        self.in_memory.add(adapter.digest)

    async def unload(self, adapter):
        self.in_memory.remove(adapter.digest)
        await asyncio.sleep(0)

    def sync(self):
        self.revision, changes = self.folder.catalog.changes(self.revision)
        self.registry.apply(changes)

    @rule(name=names, value=st.integers(0, 5))
    def add(self, name, value):
        digest = add(self.folder, name, canonical(value)).current.adapter.digest
        kept, replaced = self.kept.get(name, {}), self.current.get(name)
        if kept.get(replaced) != digest:
            number = self.current[name] = self.last[name] = self.last.get(name, 0) + 1
            self.kept[name] = {n: d for n, d in kept.items() if n == replaced} | {number: digest}
        self.sync()

    @rule(name=names)
    def roll_back(self, name):
        if earlier := [n for n in self.kept.get(name, ()) if n < self.current[name]]:
            self.folder.catalog.rollback(name, None)
            self.current[name] = max(earlier)
            self.sync()
        else:
            with pytest.raises(RefusalError):
                self.folder.catalog.rollback(name, None)

    @rule(name=names)
    def remove(self, name):
        if self.kept.pop(name, None):
            self.folder.catalog.remove(name, self.registry.entry(name).owner)
            del self.current[name]
            self.sync()

    @rule(batch=st.lists(names, min_size=1, max_size=4))
    def request(self, batch):
        for name in (name for name in batch if name in self.kept):
            adapter, hold = self.registry.resolve(name)[0].adapter, ExitStack()
            hold.enter_context(self.folder.store.hold(adapter.digest))
            task = self.loop.create_task(self.cache.use(adapter))
            self.requests.append((adapter.digest, task, hold))

    @rule(turns=st.integers(1, 8))
    def let_time_pass(self, turns):
        for _ in range(turns):
            self.loop.run_until_complete(asyncio.sleep(0))

    @precondition(lambda self: self.requests)
    @rule(index=st.integers(0, 9))
    def finish_or_abort(self, index):
        _, task, hold = self.requests.pop(index % len(self.requests))
        if not task.cancel():
            task.result().place.close()
        hold.close()

    @rule()
    def collect(self):
        store = self.folder.store
        for digest in store.digests() | self.in_memory:
            if not self.registry.references(digest):
                store.collect(digest, self.folder.catalog.is_referenced)
                self.loop.run_until_complete(self.cache.drop(digest))
        assert store.digests() == self.needed()

    @rule()
    def restart(self):
        with open_store(self.path, "m", KEEP) as reopened:
            entries = reopened.catalog.changes()[1]
        assert {name: entry for name, entry in entries.items() if entry} == self.registry.entries

    def needed(self):
        referenced = {digest for kept in self.kept.values() for digest in kept.values()}
        return referenced | {digest for digest, _, _ in self.requests}

    @invariant()
    def names_mean_what_the_model_says(self):
        entries = self.registry.entries
        assert self.registry.names == sorted(self.current)
        assert {name: entry.current.number for name, entry in entries.items()} == self.current
        assert self.kept == {
            name: {version.number: version.adapter.digest for version in entry.versions}
            for name, entry in entries.items()
        }

    @invariant()
    def what_is_needed_is_there_and_within_bounds(self):
        check_cache(self.cache)
        running = {digest for digest, task, _ in self.requests if task.done()}
        assert self.needed() <= self.folder.store.digests()
        assert running <= self.in_memory
        assert len(running) <= IN_USE
        assert len(self.in_memory) <= CAPACITY

    def teardown(self):
        # Nobody starves: as running requests end, every waiting one gets its turn.
        for _ in range(len(self.requests) + 1):
            self.let_time_pass(20)
            while done := [at for at, (_, task, _) in enumerate(self.requests) if task.done()]:
                self.finish_or_abort(done[0])
        assert self.requests == []
        self.stack.close()


TestLifecycle = Lifecycle.TestCase
TestLifecycle.settings = settings(
    derandomize=True, max_examples=40, stateful_step_count=40, deadline=None
)
