"""A bucket that falters, and one that is down."""

import random
from itertools import repeat

import pytest
from s3fs import S3FileSystem

from adapter_commons.errors import AdapterError, OutageError
from adapter_commons.sources import bucket as bucket_module
from adapter_commons.sources.bucket import Bucket
from adapter_commons.sources.downloads import fetch
from adapter_commons.sources.peft_layout import CONFIG_FILE, TOOL_TEMPLATE_FILE, WEIGHTS_FILE
from adapter_commons.sources.source import parse_source
from tests.support.s3 import BROKEN, CUT, DENIED, DROP, HANG, SLOW_DOWN, STALL, FaultyS3

OLD, NEW = (random.Random(seed).randbytes(4 * 2**20) for seed in (1, 2))


@pytest.fixture
def s3(monkeypatch):
    with FaultyS3() as s3:
        for name, value in s3.env.items():
            monkeypatch.setenv(name, value)
        # A rest outlasts the test.
        monkeypatch.setattr(bucket_module, "_REST_SECONDS", 600)
        s3.objects |= {"run/big": OLD, "run/small": b"small"}
        # fsspec reuses a client, and with it the endpoint.
        S3FileSystem.clear_instance_cache()
        yield s3
        S3FileSystem.clear_instance_cache()


@pytest.fixture
def bucket(s3):
    return Bucket("s3://bucket/run")


@pytest.fixture
def impatient(s3, monkeypatch):
    monkeypatch.setitem(bucket_module._CLIENT, "read_timeout", 1)
    return Bucket("s3://bucket/run")


@pytest.mark.parametrize("fault", [SLOW_DOWN, BROKEN, DROP], ids=str)
def test_every_call_outlasts_a_few_faults(s3, bucket, tmp_path, fault):
    def faltering(call, *arguments):
        s3.fail([fault] * 2)
        return call(*arguments)

    assert faltering(bucket.read, "small") == b"small"
    assert faltering(bucket.entries) == {"big": len(OLD), "small": 5}
    faltering(bucket.download, "big", tmp_path / "file")
    faltering(bucket.upload, tmp_path / "file", "copy")
    faltering(bucket.write, "small", b"changed")
    faltering(bucket.delete, "big")
    assert s3.objects == {"run/copy": OLD, "run/small": b"changed"}


def test_a_cut_listing_is_repeated(s3, bucket):
    s3.fail([CUT] * 2)
    assert bucket.entries().keys() == {"big", "small"}


@pytest.mark.parametrize("fault", [CUT, STALL])
def test_a_broken_read_is_resumed(s3, impatient, tmp_path, fault):
    s3.fail([fault])
    impatient.download("big", tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == OLD
    (_, _, first), (_, _, second) = s3.requests
    assert first is None
    assert not second.startswith("bytes=0-")


def test_a_large_file_outlasts_faults_too(s3, bucket):
    s3.objects["run/big"] = content = OLD * 14
    s3.fail([CUT, SLOW_DOWN, CUT])
    assert bucket.read("big") == content


def test_a_source_never_joins_the_files_of_two_saves(s3, tmp_path):
    s3.objects = {f"run/{CONFIG_FILE}": b"old", f"run/{WEIGHTS_FILE}": b"old"}

    def save_again_once_the_config_is_read():
        if s3.requests[-1][1].endswith(WEIGHTS_FILE):
            s3.objects = dict.fromkeys(s3.objects, b"new")

    s3.fail(repeat(save_again_once_the_config_is_read))
    with pytest.raises(AdapterError, match="changed during the download"):
        fetch(parse_source("s3://bucket/run"), tmp_path, 100)


def test_a_template_in_a_subfolder_is_of_the_same_save(s3, tmp_path):
    s3.objects = {f"run/{name}": b"old" for name in (CONFIG_FILE, WEIGHTS_FILE, TOOL_TEMPLATE_FILE)}

    def replace_the_template():
        if s3.requests[-1][1].endswith(WEIGHTS_FILE):
            s3.objects[f"run/{TOOL_TEMPLATE_FILE}"] = b"new"

    fetch(parse_source("s3://bucket/run"), tmp_path, 100)
    assert (tmp_path / TOOL_TEMPLATE_FILE).read_bytes() == b"old"
    s3.fail(repeat(replace_the_template))
    with pytest.raises(AdapterError, match="changed during the download"):
        fetch(parse_source("s3://bucket/run"), tmp_path, 100)


def test_a_source_carries_its_tokenizer(s3, tmp_path):
    names = {CONFIG_FILE, WEIGHTS_FILE, "tokenizer.json", "generation_config.json"}
    s3.objects = {f"run/{name}": b"{}" for name in (*names, "optimizer.pt")}
    fetch(parse_source("s3://bucket/run"), tmp_path, 100)
    assert {file.name for file in tmp_path.iterdir()} == names


@pytest.mark.parametrize("fault", [BROKEN, CUT], ids=str)
def test_one_bad_key_is_no_outage_for_the_others(s3, bucket, fault):
    s3.fail(repeat(lambda: fault if s3.requests[-1][1] == "run/small" else None))
    with pytest.raises(OutageError):
        bucket.read("small")
    assert bucket.read("big") == OLD


def test_after_a_bucket_has_hung_the_queue_drains(s3, impatient, tmp_path):
    s3.fail(repeat(HANG))
    for name in ("big", "small"):
        with pytest.raises(OutageError):
            impatient.download(name, tmp_path / name)
    assert {key for _, key, _ in s3.requests} == {"run/big"}


def test_a_closed_port_is_an_outage_without_further_tries(s3, bucket, monkeypatch):
    s3.__exit__()
    monkeypatch.setattr("time.sleep", (pauses := []).append)
    with pytest.raises(OutageError):
        bucket.read("small")
    assert pauses == []


def test_a_refusal_and_a_missing_key_are_not_repeated(s3, bucket, tmp_path):
    s3.fail([DENIED, DENIED])
    for name in ("big", "small"):
        with pytest.raises(OutageError) as raised:
            bucket.download(name, tmp_path / name)
        assert isinstance(raised.value.__cause__, PermissionError)
    with pytest.raises(FileNotFoundError):
        bucket.download("none", tmp_path / "none")
    assert (len(s3.requests), list(tmp_path.iterdir())) == (3, [])
