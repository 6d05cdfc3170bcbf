"""The rules of a rollout. Its state and the name's traffic change in one transaction."""

from dataclasses import replace

from adapter_commons.catalog import releases
from adapter_commons.catalog.plans import Plan, Rollout, Stage
from adapter_commons.catalog.records import Entry, History
from adapter_commons.catalog.requests import Update
from adapter_commons.errors import ConflictError, RequestError, quote


def started(entry: Entry, plan: Plan, actor: str, now: float) -> Entry:
    """A running rollout of the same version goes on from its share, with the new plan."""
    check_may_start(entry, plan)
    running, share = entry.release.running_rollout, entry.release.traffic.get(plan.version, 0)
    step = max((at for at, each in enumerate(plan.steps) if each <= share), default=0)
    is_same_step = running and plan.steps[step] == running.share
    rollout = Rollout(
        id=running.id if running else entry.edition + 1,
        plan=plan,
        incumbent=entry.require_current().number,
        started_by=running.started_by if running else actor,
        step=step,
        changed_at=running.changed_at if running and is_same_step else now,
    )
    return _at_step(entry, rollout, now)


def check_may_start(entry: Entry, plan: Plan) -> None:
    version, current = entry.version(plan.version), entry.require_current()
    if version is current:
        raise ConflictError(f"{quote(str(version))} is current already; name another version")
    if others := entry.release.traffic.keys() - {version.number, current.number}:
        what = "rollout" if entry.release.running_rollout else "split"
        raise ConflictError(
            f"{quote(entry.name)} has a {what} with version {min(others)}; end that first"
        )
    if plan.steps[0] == 100 and not plan.allow_no_evidence:
        raise RequestError("a first step of 100 tries nothing out; put a smaller share before it")


def advanced(entry: Entry, seen: Rollout, now: float) -> Entry:
    """Nothing changes unless the rollout is still as it was `seen`."""
    if entry.release.running_rollout != seen:
        return entry
    if seen.step + 1 == len(seen.plan.steps):
        reason = f"version {seen.plan.version} keeps {seen.share:g}% of the traffic"
        return _with(entry, seen.ended(Stage.FINISHED, reason, now))
    return _at_step(entry, seen.model_copy(update={"step": seen.step + 1, "changed_at": now}), now)


def given_back(entry: Entry, id: int, state: Stage, reason: str, now: float) -> Entry:
    """It counts as a rollback, so that one more by hand goes no further back."""
    if not (running := entry.release.running_rollout) or running.id != id:
        return entry
    return _with(releases.rolled_back(entry, None), running.ended(state, reason, now))


def settled(before: History, after: History, actor: str, now: float) -> History:
    """What follows from any change of a name.

    New shares start a new window of figures. A change that moves the traffic ends a rollout that
    did not make it.
    """
    if not (was := before.kept) or not (entry := after.kept):
        return after
    old, running = was.release, entry.release.running_rollout
    has_moved = (old.traffic, was.shown.number) != (entry.release.traffic, entry.shown.number)
    if running and after.hidden:
        entry = given_back(entry, running.id, Stage.STOPPED, f"{actor} has unloaded the name", now)
    elif running and running == old.rollout and has_moved:
        reason = f"{actor} has changed where the traffic goes"
        entry = _with(entry, running.ended(Stage.OVERTAKEN, reason, now))
    if has_moved or (running and not old.running_rollout):
        entry = replace(entry, release=replace(entry.release, split=before.edition + 1))
    return replace(after, hidden=entry) if after.hidden else replace(after, entry=entry)


def _at_step(entry: Entry, rollout: Rollout, now: float) -> Entry:
    number, share = rollout.plan.version, rollout.share
    shares = {rollout.incumbent: round(100 - share, 10), number: share}
    traffic = {at: int(each) if each == int(each) else each for at, each in shares.items()}
    if share == 100:
        rollout = rollout.ended(Stage.FINISHED, f"version {number} is current", now)
    return _with(releases.updated(entry, Update(traffic=traffic)), rollout)


def _with(entry: Entry, rollout: Rollout) -> Entry:
    return replace(entry, release=replace(entry.release, rollout=rollout))
