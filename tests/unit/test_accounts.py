"""One record of a finished request feeds usage, metrics, versions' figures and the log."""

import asyncio
from functools import partial

from prometheus_client import CollectorRegistry

from adapter_commons.catalog.records import Origin, Version
from adapter_commons.catalog.totals import UsageQuery
from adapter_commons.identity.adapter import Adapter, Kind
from adapter_commons.identity.callers import ADMIN
from adapter_commons.store.folder import open_store
from adapter_server.serving import accounts as accounts_module
from adapter_server.serving.accounts import Accounts
from adapter_server.serving.records import Account, Fault, Overflow, Run
from adapter_server.serving.stats import MAX_LABELS, OTHER_LABEL, Stats
from adapter_server.tenants.ledger import Ledger


def version_of(name):
    return Version(name, 1, Adapter("digest", Kind.LORA, "LORA", 1), Origin.API, 0)


def written(ledger, folder):
    asyncio.run(ledger.close())
    rows = folder.catalog.totals.read(UsageQuery(ADMIN), 0, 9)
    return [(row.model, row.requests, row.prompt_tokens, row.completion_tokens) for row in rows]


def test_all_figures_agree_once_the_last_run_has_ended(tmp_path, monkeypatch):
    registry, version, logged = CollectorRegistry(), version_of("a"), []
    monkeypatch.setattr(accounts_module.logger, "warning", lambda _, line: logged.append(line))

    def metric(name):
        return registry.get_sample_value(f"adapter_server_{name}", {"adapter": "a"})

    with open_store(tmp_path, "m", 2) as folder:
        ledger, stats = Ledger(folder.catalog.totals), Stats(registry)
        accounts, account = Accounts(ledger, stats.count), Account(ADMIN, "a@prod", (version,))
        late_run = accounts.kept_open(account)
        with accounts.kept_open(account), stats.active("a"):
            account.runs += [partial(Run, 5, 7, 0.25), lambda: None]
            late_run.__enter__()
        assert accounts.has_open() and metric("requests_total") is None
        account.runs.append(partial(Run, 1, 2))
        account.fault, account.overflow = Fault.FAILURE, Overflow("it overflowed", True)
        late_run.__exit__(None, None, None)
        assert written(ledger, folder) == [("a@prod", 1, 6, 9)]
    names = ("requests", "errors", "prompt_tokens", "generation_tokens")
    assert [metric(f"{name}_total") for name in names] == [1, 1, 6, 9]
    assert metric("time_to_first_token_seconds_sum") == 0.25
    figures = stats.versions.of(version)
    assert (figures.requests, figures.errors, figures.first_token_ms) == (1, 1, 250)
    assert (stats.of("a").overflows, logged) == ({"digest": 1}, ["it overflowed"])


def test_a_stop_bills_once_what_it_cuts_off_and_nothing_that_never_ran(tmp_path):
    with open_store(tmp_path, "m", 2) as folder:
        ledger = Ledger(folder.catalog.totals)
        accounts, runs = Accounts(ledger, lambda _: None), [partial(Run, 5, 7)]
        with (
            accounts.kept_open(Account(ADMIN, "cut-off", runs=runs)),
            accounts.kept_open(Account(ADMIN, "waiting", runs=[lambda: None])),
            accounts.kept_open(Account(None, "from-python", runs=runs)),
        ):
            accounts.close()
        assert written(ledger, folder) == [("cut-off", 1, 5, 7)]


def test_labels_are_bounded_and_a_removed_name_frees_its_own():
    registry = CollectorRegistry()
    stats = Stats(registry)

    def requests(label):
        return registry.get_sample_value("adapter_server_requests_total", {"adapter": label})

    def use(name):
        with stats.active(name):
            stats.count(Account(None, name, (version_of(name),), [partial(Run, 1, 1, 0.1)]).close())

    for number in range(MAX_LABELS + 30):
        use(f"a{number}")
    samples = (sample for metric in registry.collect() for sample in metric.samples)
    labels = {sample.labels["adapter"] for sample in samples if sample.labels}
    assert (len(labels), requests(OTHER_LABEL)) == (MAX_LABELS + 1, 30)
    assert stats.of(f"a{MAX_LABELS + 1}").requests == 1

    stats.follow("a0", None)
    use("new")
    assert (requests("a0"), requests("new")) == (None, 1)
