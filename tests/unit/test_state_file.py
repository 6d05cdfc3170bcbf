"""The file of `apply` as people type it, and the marks of its sources."""

import os
import shutil

import pytest

from adapter_commons.errors import RequestError
from adapter_commons.identity.options import NO_OPTIONS, Options
from adapter_commons.sources.downloads import source_mark
from adapter_commons.sources.peft_layout import CONFIG_FILE, WEIGHTS_FILE
from adapter_commons.sources.source import parse_source
from adapter_server.client import declaring, file_hashes
from adapter_server.client.state_file import read_state
from tests.unit.test_bucket import s3  # noqa: F401 (a fixture)
from tests.unit.test_hub import REPO, hub, publish  # noqa: F401 (fixtures)

CLEAN = """\
adapters:
  "007":
    source: runs/a
    labels: {eval: "0.10", day: "2027-01-02", ok: "no", é: x}
    aliases: ["on"]
    shared: true
    candidates: [{source: runs/b, traffic: 10, label_names: ["0", "yes"]}]
""".replace("é: x", 'note: "é"')
TYPED = """\
x-usual: &usual {shared: yes, source: elsewhere}
adapters:
  007:
    <<: *usual
    source: runs/a   # a comment
    labels:
      eval: 0.10
      day: 2027-01-02
      ok: no
      note: é
    aliases: on
    candidates:
    - {source: runs/b, traffic: 10%, label_names: [0, yes], labels: }
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "a.yaml").write_bytes(text.encode(encoding))
        return read_state(tmp_path / "a.yaml")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_typed_file_is_the_clean_one(read, encoding):
    found = read(TYPED.replace("\n", "\r\n"), encoding)
    assert found == read(CLEAN)
    assert found["007"].labels == {"eval": "0.10", "day": "2027-01-02", "ok": "no", "note": "é"}


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("{source: a, keep-loaded: true}", "did you mean 'keep_loaded'"),
        ("{source: a, source: b}", "'source' is given twice"),
        ("{source: a, shared: }", "shared has no value"),
        ("{source: a, shared: maybe}", "'x': shared: Input should be a valid boolean"),
        ("{source: a, version: 1}", "either a source"),
        ("{labels: {a: b}}", "either a source"),
        ('{source: a, labels: {a: "\\ud800"}}', "labels a: "),
        ("{}", "no weights"),
        ("runs/a", "give its keys"),
        ("{version: 1, scale: 2}", "belong to a `source`"),
        ("{source: a, aliases: {prod: 1}}", "list the aliases"),
        ("{source: a, aliases: [1st]}", "aliases 1: start with a letter"),
        ("{source: a, traffic: 90}", "give `traffic` to candidates"),
        ("{source: a, candidates: [{source: b, traffic: 100}]}", "all the traffic"),
        ("{source: a, candidates: [{source: b, traffic: .nan}]}", "candidates 1 traffic"),
        ("{source: a, candidates: [{source: b, shared: true}]}", "'shared' is no key here"),
        ("{source: a, aliases: p, candidates: [{source: b, aliases: p}]}", "given twice"),
    ],
)
def test_a_fault_is_named(read, entry, words):
    with pytest.raises(RequestError, match=words):
        read(f"adapters: {{x: {entry}}}")


def test_the_faults_of_several_entries_come_at_once(read):
    with pytest.raises(RequestError, match=r"(?s)'a b' cannot name.*'c': 'sorce'"):
        read("adapters: {a b: {source: a}, ok: {source: a}, c: {sorce: a}}")


@pytest.fixture
def marks(tmp_path, llama_zoo, read, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shutil.copytree(llama_zoo.loras["wide"], tmp_path / "runs/new")

    def marks(*sources):
        lines = (f"  a{at}: {{source: {source}}}\n" for at, source in enumerate(sources))
        entries = read("adapters:\n" + "".join(lines))
        return [
            source.mark for source in declaring._marked(tmp_path / "a.yaml", [*entries.items()])
        ]

    return marks


def test_a_path_has_either_slash_and_a_macs_litter_changes_nothing(marks, tmp_path):
    (first,) = marks("runs/new")
    for name in (".DS_Store", f"._{WEIGHTS_FILE}", "Thumbs.db", "optimizer.pt"):
        (tmp_path / "runs/new" / name).write_bytes(b"litter")
    assert marks(r"runs\new", r".\runs\new\ ", tmp_path / "runs/new") == [first] * 3
    with pytest.raises(RequestError, match=r"(?s)single quotes.*does not exist.*hf://"):
        marks(r'"runs\new"', "org/repo")


def test_a_large_file_is_hashed_again_only_once_it_has_changed(marks, tmp_path, monkeypatch):
    hashed, hash_file = [], file_hashes.hash_file
    monkeypatch.setattr(file_hashes, "hash_file", lambda f: hashed.append(f.name) or hash_file(f))
    marks("runs/new"), marks("runs/new")
    assert hashed.count(WEIGHTS_FILE) == 2, "it has only just been written"
    monkeypatch.setattr(file_hashes, "_SETTLED_NS", 0)
    assert marks("runs/new") == (first := marks("runs/new")) and hashed.count(WEIGHTS_FILE) == 3

    file = tmp_path / "runs/new" / WEIGHTS_FILE
    stat = file.stat()
    file.write_bytes(file.read_bytes()[::-1])
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert marks("runs/new") != first


def test_a_remote_sources_mark_follows_its_content_without_a_download(hub, publish, s3):  # noqa: F811
    def both(options=NO_OPTIONS):
        return [source_mark(parse_source(at), options) for at in (REPO, "s3://bucket/a")]

    publish(0)
    s3.objects |= {f"a/{CONFIG_FILE}": b"{}", f"a/{WEIGHTS_FILE}": b"old"}
    first = both()
    s3.objects["a/notes.txt"] = b"unread"
    assert both() == first
    assert not set(both(Options(scale=2))) & set(first)
    publish(1)
    s3.objects[f"a/{WEIGHTS_FILE}"] = b"new"
    assert not set(both()) & set(first)
    assert not any("/resolve/" in path for path in hub.downloads)
