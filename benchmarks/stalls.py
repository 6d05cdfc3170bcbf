"""How long the event loop stands still for a request that is just within a limit."""

import json
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx

from benchmarks import page
from tests.support.models import WIDTH, save_tiny_model
from tests.support.server import SMALL_CACHE, Server
from tests.support.zoo import Zoo

_ROWS = 2**20 // WIDTH
_CHAT = [{"role": "user", "content": "hi"}]
_ONE = {"model": "base", "max_tokens": 1}
_SLOW_TEMPLATE = (
    "{% if messages[0].content == 'hi' %}{% for a in range(99999) %}{% for b in range(99999) %}"
    "{% endfor %}{% endfor %}{% endif %}x"
)


def cases() -> Iterator[tuple[str, str, dict[str, Any]]]:
    completions, chat = "/v1/completions", "/v1/chat/completions"
    yield "One short prompt", completions, {"prompt": "a"}
    yield "8 prompts with `n: 2048`", completions, {"prompt": ["a"] * 8, "n": 2048}
    yield "1,024 prompts of 500 token ids", completions, {"prompt": [[5] * 500] * 1024, "n": 17}
    scoring = {"query": "a", "items": ["b"] * 1024, "label_token_ids": [5]}
    yield "1,024 items to score", "/generative_scoring", scoring
    rows = [[0.0123456789] * WIDTH] * _ROWS
    yield "A `soft_prompt` of a million numbers", completions, {"prompt": "a", "soft_prompt": rows}
    yield "A chat of 5,000 messages", chat, {"messages": _CHAT * 5000}
    allowed = {"prompt": ["a"] * 1024, "allowed_token_ids": [5] * 1024}
    yield "1,024 prompts with 1,024 allowed ids", completions, allowed
    yield "A chat of 20,000 numbers", chat, {"messages": [1] * 20_000}
    parts = [{"role": "user", "content": [{}] * 5000}]
    yield "A message of 5,000 empty parts", chat, {"messages": parts}
    yield "A chat template that never ends", chat, {"model": "slow", "messages": _CHAT}
    choices = {"choice": [f"word{at}" for at in range(20_000)]}
    yield "A grammar of 20,000 choices", completions, {"prompt": "a", "structured_outputs": choices}


def longest_stall(url: str, route: str, body: dict[str, Any]) -> tuple[float, int]:
    """In seconds, as the slowest reply of `/version` meanwhile, and the request's status."""
    content, done, waits = json.dumps(_ONE | body).encode(), threading.Event(), [0.0]

    def probe() -> None:
        with httpx.Client(base_url=url, trust_env=False, timeout=300) as http:
            while not done.wait(0.005):
                waits.append(http.get("/version").elapsed.total_seconds())

    prober = threading.Thread(target=probe)
    prober.start()
    time.sleep(0.2)
    try:
        headers = {"Content-Type": "application/json"}
        options = {"headers": headers, "trust_env": False, "timeout": 300}
        status = httpx.post(url + route, content=content, **options).status_code
    finally:
        done.set()
        prober.join()
    return max(waits), status


def run() -> list[str]:
    with TemporaryDirectory() as folder:
        model = save_tiny_model("llama", Path(folder, "model"), max_position_embeddings=2 * _ROWS)
        zoo = Zoo(model, Path(folder))
        zoo.add_prompt("slow", 3)
        (zoo.prompts["slow"] / "chat_template.jinja").write_text(_SLOW_TEMPLATE)
        flags = [*zoo.flags(), *SMALL_CACHE, "--max-prompt-adapter-tokens", _ROWS]
        with Server([*flags, "--dtype", "float32"], show_log=False) as server:
            server.post("/v1/chat/completions", messages=_CHAT, **_ONE)
            found = [(name, *longest_stall(server.url, *case)) for name, *case in cases()]
    rows = [[name, str(status), f"{1000 * seconds:.0f}"] for name, seconds, status in found]
    return [page.table(["Request", "Status", "Longest stall, ms"], rows)]
