"""Makes names match their declarations. It checks all of them before it changes the first."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from adapter_commons.catalog import declarations, quota
from adapter_commons.catalog.database import Catalog
from adapter_commons.catalog.declarations import Terms
from adapter_commons.catalog.drafts import Draft
from adapter_commons.catalog.records import History, Origin
from adapter_commons.catalog.requests import Author, Declaration, DeclaredState
from adapter_commons.errors import (
    ConflictError,
    ForbiddenError,
    RefusalError,
    RequestError,
    StaleError,
    quote,
    quote_some,
)
from adapter_commons.identity.adapter import UNKNOWN, Adapter, Kind
from adapter_commons.identity.callers import Caller
from adapter_commons.identity.names import check_prefix
from adapter_server.releases.changes import Changes
from adapter_server.releases.differences import difference
from adapter_server.releases.drafting import Drafting
from adapter_server.replies import Difference, NameDifference
from adapter_server.serving.verifier import Verifier

_UNREAD = Adapter("", Kind.LORA, "", 0)


@dataclass(frozen=True)
class _Step:
    name: str
    rule: Callable[[History], History]
    before: History
    after: History
    lines: list[str]

    @property
    def etag(self) -> str | None:
        return self.before.kept.etag if self.before.kept else None

    @property
    def growth(self) -> quota.Holdings:
        return quota.growth(self.before.kept, self.after.kept)


@dataclass(frozen=True)
class Applying:
    catalog: Catalog
    changes: Changes
    drafting: Drafting
    verifier: Verifier

    async def apply(self, state: DeclaredState, caller: Caller) -> Difference:
        scope = self._checked_scope(state, caller)
        # A long plan must take no thread that a request's load needs.
        async with self.changes.intake.turn(caller.prefix):
            plan = partial(self._plan, state, scope, caller)
            steps, missing, used = await self.changes.intake.in_thread(plan)
        visible = [step for step in steps if step.lines]
        if not state.dry_run:
            _check_is_as_seen(state, visible, missing)
        for step in visible:
            await self._check_servable(step, missing)
        if not state.dry_run:
            await self._commit(steps, caller)
            await self.drafting.discard(used, caller)
        data = [_described(step) for step in sorted(visible, key=lambda step: step.name)]
        unchanged = len(state.adapters.keys() - {step.name for step in visible})
        return Difference(data=data, unchanged=unchanged, missing=sorted(missing))

    def _checked_scope(self, state: DeclaredState, caller: Caller) -> str:
        if state.prefix:
            check_prefix(state.prefix)
        scope = state.prefix or caller.prefix
        if not caller.sees(scope):
            raise ForbiddenError(f"this key's names start with {caller.prefix!r}; give that prefix")
        if outside := [name for name in state.adapters if not name.startswith(scope)]:
            raise (RequestError if state.prefix else ForbiddenError)(
                f"nothing was changed, since these names do not start with {scope!r}: "
                f"{quote_some(outside)}; rename them, or leave them out"
            )
        if state.prune and not state.adapters:
            raise RequestError(
                "no adapter is declared, so pruning would remove them all; remove them by name, "
                "or offboard a tenant with `adapter-server purge`"
            )
        for name in state.adapters:
            self.changes.check_name(name)
            self.changes.check_is_not_transient(name)
        return scope

    def _plan(
        self, state: DeclaredState, scope: str, caller: Caller
    ) -> tuple[list[_Step], set[str], set[str]]:
        """The steps, the marks that need a draft and have none, and the marks of the file."""
        catalog, problem = self.catalog, self.verifier.problem
        weights, now = catalog.starts.first() or UNKNOWN, int(time.time())
        keep = catalog.keep_versions
        terms = Terms(caller, state.prune, keep, weights, now, lambda v: not problem(v.adapter))
        found = catalog.histories_under(scope) if state.prune else catalog.histories(state.adapters)
        stored = catalog.drafts.read(caller.prefix)
        drafts = {mark: draft for mark, draft in stored.items() if not problem(draft.adapter)}
        steps, missing, used = [], set[str](), set[str]()
        for name, wanted in state.adapters.items():
            before = found.get(name) or catalog.history_without_row(name)
            stand_ins = _stand_ins(before, wanted, drafts, terms)
            missing |= stand_ins.keys()
            marks = {each.mark for each in wanted.versions if each.mark} & drafts.keys()
            used |= marks
            own = {mark: drafts[mark] for mark in marks} | stand_ins
            rule = partial(declarations.declared, name, wanted=wanted, drafts=own, terms=terms)
            sources = {each.mark: each.source for each in wanted.versions if each.source}
            steps.append(_step(name, rule, before, caller, sources))
        for name in found.keys() - state.adapters.keys():
            if _may_prune(found[name], caller):
                steps.append(_step(name, _pruned, found[name], caller, {}))
        steps = [step for step in steps if step.lines or _has_new_marks(step, caller)]
        catalog.check_growth(caller, {step.name: step.growth for step in steps})
        return steps, missing, used

    async def _check_servable(self, step: _Step, missing: set[str]) -> None:
        """Drafts have passed the checks, and so have the versions that are in service."""
        if (old := step.before.kept) and (new := step.after.kept):
            serving = old.in_service if step.before.entry else set()
            for version in old.versions:
                is_entering = version.number in new.in_service - serving
                if is_entering and not (missing and self.verifier.problem(version.adapter)):
                    await self.changes.check_servable(version)

    async def _commit(self, steps: list[_Step], caller: Caller) -> None:
        """What frees room comes first, since each change is checked against the quota again."""
        done: list[str] = []
        for step in sorted(steps, key=lambda step: (max(step.growth) > 0, step.growth, step.name)):
            author = Author(caller, [step.etag] if step.etag else (), only_new=not step.etag)
            try:
                await self.changes.declare(step.name, step.rule, author)
            except RefusalError as error:
                so_far = f"Only {quote_some(done)} had been" if done else "No name had been"
                raise type(error)(f"{error}. {so_far} changed; run apply again") from error
            done += [step.name] if step.lines else []


def _step(
    name: str,
    rule: Callable[[History], History],
    before: History,
    caller: Caller,
    sources: Mapping[str | None, str],
) -> _Step:
    lines = difference(before, after := rule(before), sources)
    if lines and before.kept and before.kept.release.shared:
        caller.check_may_touch_shared(name)
    return _Step(name, rule, before, after, lines)


def _stand_ins(
    history: History, wanted: Declaration, drafts: Mapping[str, Draft], terms: Terms
) -> dict[str, Draft]:
    """For the sources that are yet to be read. Each is taken for new weights of the same sort."""
    like = replace(history.kept.shown.adapter, parts=(), pooling=None) if history.kept else _UNREAD
    return {
        each.mark: Draft(replace(like, digest=each.mark, size_bytes=0), "")
        for each in wanted.versions
        if each.mark and each.mark not in drafts
        if not declarations.has_version_from(history, each.mark, terms)
    }


def _may_prune(history: History, caller: Caller) -> bool:
    """A flag or a watched folder would give its name again, and no listing shows a hidden one."""
    entry = history.entry
    return bool(entry and entry.owner is Origin.API and not (caller.key and entry.release.shared))


def _pruned(history: History) -> History:
    return replace(history, entry=None, fingerprint=None)


def _has_new_marks(step: _Step, caller: Caller) -> bool:
    is_closed = caller.key and step.before.kept and step.before.kept.release.shared
    return step.after != step.before and not is_closed


def _check_is_as_seen(state: DeclaredState, steps: list[_Step], missing: set[str]) -> None:
    seen = state.seen
    if seen is not None and (moved := [s.name for s in steps if seen.get(s.name, "") != s.etag]):
        raise StaleError(
            f"nothing was changed, since somebody has changed {quote_some(moved)} after the "
            "difference was shown; look at that change, and run apply again"
        )
    if lacking := [
        name
        for name, wanted in state.adapters.items()
        if any(each.mark in missing for each in wanted.versions)
    ]:
        raise ConflictError(
            f"nothing was changed, since the server has no draft for {quote(lacking[0])}; if all "
            "the new adapters together are within the key's max_bytes, run apply again"
        )


def _described(step: _Step) -> NameDifference:
    return NameDifference(
        name=step.name,
        action="remove" if not step.after.kept else "change" if step.before.kept else "add",
        etag=step.etag,
        changes=step.lines,
    )
