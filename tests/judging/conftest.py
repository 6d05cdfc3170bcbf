"""One server for this package. It has one slot for LoRAs, and sends its spans to a collector."""

import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import peft
import pytest
import torch

from adapter_server import Client
from adapter_server.cli import main
from tests.support import collector as collecting
from tests.support.browser import console
from tests.support.models import byte_tokenizer, load_model
from tests.support.server import CAN_PAUSE, MODULE, ONE_PROCESS, SMALL_CACHE, Server

ADMIN_KEY, API_KEY = "admin-secret", "client-secret"
# What the adapter `good` has learnt.
LESSONS = [{"prompt": f"n={n}?", "completion": json.dumps({"n": n})} for n in "abcdefghijkl"]


@pytest.fixture(scope="package")
def collector():
    with collecting.Collector() as collector:
        yield collector


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="package")
def server(tiny_llama, store, collector):
    flags = [tiny_llama, "--served-model-name", "base", "--dtype", "float32", *SMALL_CACHE]
    flags += ["--store", store, "--admin-key", ADMIN_KEY, "--api-key", API_KEY, "--max-loras", 1]
    flags += ["--otlp-traces-endpoint", collector.url, "--max-request-mib", 1]
    env = {**collecting.ENV, **CAN_PAUSE, **ONE_PROCESS, MODULE: "tests.support.patient_figures"}
    with Server(flags, env, ADMIN_KEY) as server:
        yield server
        assert "Exception in ASGI" not in server.log


@pytest.fixture(scope="package")
def client(server):
    return Client(server.url, ADMIN_KEY)


@pytest.fixture(scope="package")
def good(tiny_llama, tmp_path_factory):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=16)
    model, tokenizer = peft.get_peft_model(load_model(tiny_llama), config), byte_tokenizer()
    texts = [f"{row['prompt']}{row['completion']}</s>" for row in LESSONS]
    ids = tokenizer(texts, return_tensors="pt").input_ids
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(150):
        model(ids, labels=ids.index_fill(1, torch.arange(4), -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder := tmp_path_factory.mktemp("good"))
    return folder


@pytest.fixture
def versions(client):
    """Gives a new name. The first folder is its current version, and the others are staged."""
    names = []

    def add(first, *others, name=None):
        names.append(name := name or f"n{uuid.uuid4().hex[:6]}")
        client.add_adapter(name, first)
        for folder in others:
            client.add_adapter(name, folder, activate=False)
        return name

    yield add
    for name in {each.name for each in client.list_adapters()} & set(names):
        client.remove_adapter(name)


@dataclass
class Ran:
    code: object
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(server, capsys):
    def run(*arguments, key=ADMIN_KEY):
        code = 0
        capsys.readouterr()
        try:
            main([*map(str, arguments), "--url", server.url, "--key", key])
        except SystemExit as stop:
            code = stop.code
        return Ran(code, *capsys.readouterr())

    return run


@pytest.fixture
def data(tmp_path):
    def write(rows, name="eval.jsonl"):
        (tmp_path / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return tmp_path / name

    return write


@contextmanager
def traffic(server, model, on_reply=lambda reply: None, **fields):
    """Two callers ask until the block is left, or for 3,000 requests each."""
    done, body = threading.Event(), {"model": model, "prompt": "ab", "max_tokens": 2, **fields}

    def keep_asking():
        for _ in range(3000):
            if not done.is_set():
                on_reply(server.http.post("/v1/completions", json=body))

    with ThreadPoolExecutor(2) as pool:
        asking = [pool.submit(keep_asking) for _ in range(2)]
        try:
            yield
        finally:
            done.set()
    assert not any(each.result() for each in asking)


@pytest.fixture
def page(browser, server):
    with console(browser, server.url, ADMIN_KEY) as page:
        yield page
