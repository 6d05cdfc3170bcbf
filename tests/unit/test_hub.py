"""Hub sources when the Hub falters, is down or may not be asked."""

import random
import time
from itertools import repeat

import pytest
from huggingface_hub import constants, snapshot_download

from adapter_commons.errors import AdapterError, OutageError, TooLargeError
from adapter_commons.sources import downloads
from adapter_commons.sources.peft_layout import CONFIG_FILE, TEMPLATE_FILE, WEIGHTS_FILE, hash_files
from adapter_commons.sources.source import parse_source
from adapter_server.startup.entries import NamedSource
from adapter_server.startup.preflight import measure
from tests.support.hub import CUT, DROP, Hub, Reply
from tests.support.models import TINY_BASE

REPO = "team/sql"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield hub


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The pauses between tries, which are noted and not waited for."""
    monkeypatch.setattr(time, "sleep", (pauses := []).append)
    return pauses


@pytest.fixture
def publish(hub, tmp_path_factory):
    """Moves `main` to new files, and returns their hash and the commit."""

    def publish(seed=0, subfolder=""):
        folder = tmp_path_factory.mktemp("published")
        (folder / CONFIG_FILE).write_text(f'{{"r": {seed}}}')
        (folder / WEIGHTS_FILE).write_bytes(random.Random(seed).randbytes(5000))
        (folder / TEMPLATE_FILE).write_text("{{ messages }}")
        return hash_files(folder), hub.publish(REPO, "main", folder, subfolder)

    return publish


@pytest.fixture
def fetch(tmp_path_factory):
    """The hash of a source's files."""

    def fetch(text=REPO, limit=2**20):
        return hash_files(
            downloads.fetch(parse_source(text), tmp_path_factory.mktemp("got"), limit)[0]
        )

    return fetch


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("fault", [Reply(429), Reply(503), Reply(502), DROP], ids=str)
def test_each_request_is_repeated_after_a_passing_fault(hub, publish, fetch, method, fault):
    files, _ = publish()
    hub.fail(method, [fault, None] * 8)
    assert fetch() == files


def test_a_cut_body_is_resumed(hub, publish, fetch):
    files, _ = publish()
    hub.fail("GET", [None, CUT, CUT])
    assert fetch() == files


@pytest.mark.parametrize(
    ("method", "fault"),
    [("HEAD", Reply(503)), ("HEAD", Reply(429)), ("HEAD", DROP), ("GET", Reply(503))],
    ids=str,
)
def test_a_lasting_fault_is_an_outage(hub, publish, fetch, pauses, method, fault):
    publish()
    hub.fail(method, repeat(fault))
    with pytest.raises(OutageError, match=r"the Hub is unavailable .*'team/sql'.*try again"):
        fetch()
    assert sum(pauses) <= 10


@pytest.mark.parametrize(
    ("source", "fault", "words"),
    [
        ("team/none", None, "RepositoryNotFound"),
        ("team/a--b", None, "check the id"),
        (f"{REPO}@v9", None, "RevisionNotFound"),
        (f"{REPO}/deep", None, "no adapter_config.json"),
        (REPO, Reply(403, {"X-Error-Code": "GatedRepo"}), "Gated.*HF_TOKEN"),
    ],
)
def test_a_mistake_is_named_and_not_retried(hub, publish, fetch, pauses, source, fault, words):
    publish()
    hub.fail("HEAD", repeat(fault))
    with pytest.raises(AdapterError, match=words):
        fetch(source)
    assert pauses == []


@pytest.mark.parametrize("subfolder", ["", "deep/er"])
def test_offline_the_cache_serves(hub, publish, fetch, monkeypatch, subfolder):
    files, commit = publish(subfolder=subfolder)
    snapshot_download(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    source = f"{REPO}/{subfolder}".rstrip("/")
    assert fetch(source) == fetch(f"{source}@{commit}") == files
    with pytest.raises(TooLargeError):
        fetch(source, limit=100)
    with pytest.raises(OutageError, match=r"HF_HUB_OFFLINE.*'team/other'.*hf download"):
        fetch("team/other")
    assert hub.requests == []


def test_in_an_outage_a_flag_starts_only_if_its_name_is_stored(hub, tmp_path):
    hub.fail("HEAD", repeat(Reply(503)))
    flags = [NamedSource(name="sql", source=REPO)]
    assert measure(flags, TINY_BASE, tmp_path, 2**20, stored={"sql"}) == []
    with pytest.raises(OutageError):
        measure(flags, TINY_BASE, tmp_path, 2**20, stored={"other"})
