"""Starts the real server with the shipped adapters, and asks it over HTTP."""

import json
import shlex
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from adapter_commons.errors import StartupError
from adapter_server.bridge.frontend.http.launch import serve
from adapter_server.terminal import console, say

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = Path(__file__).parent / "adapters"

_REVIEWS = (
    "The noodles were fantastic.",
    "Our flight was a disaster.",
    "I loved every night at this hotel.",
)
_MODELS = {
    MODEL: "base model",
    "mood": "mood (soft prompt)",
    "topic": "topic (LoRA)",
    "topic+mood": "topic+mood (both)",
}


def run_demo(flags: list[str], once: bool) -> None:
    async def show(url: str) -> bool:
        await _show_answers(url)
        if not once:
            console.print("The server keeps running until you press Ctrl+C.")
        return not once

    adapters = [
        *("--prompt-adapters", f"mood={ADAPTERS / 'mood'}"),
        *("--lora-modules", f"topic={ADAPTERS / 'topic'}"),
    ]
    # A store of its own keeps the demo apart from the user's adapters for this model.
    with TemporaryDirectory(prefix="adapter-server-demo-") as scratch:
        # In a file, so that the user's flags may override them.
        config = Path(scratch, "demo.yaml")
        config.write_text(
            json.dumps({"store": f"{scratch}/store", "disable-uvicorn-access-log": True})
        )
        serve([MODEL, *adapters, f"--config={config}", *flags], show)


async def _show_answers(url: str) -> None:
    route = f"{url}/v1/chat/completions"
    async with httpx.AsyncClient(timeout=300, trust_env=False) as client:
        for review in _REVIEWS:
            console.print(f"\n{review}", style="bold")
            for model, label in _MODELS.items():
                reply = await client.post(route, json=_question(model, review))
                if reply.is_error:
                    raise StartupError(f"the demo's request failed: {reply.text}")
                answer = reply.json()["choices"][0]["message"]["content"]
                say(f"  {label:<20} {' '.join(answer.split())}")
    body = json.dumps(_question("topic+mood", "The soup was terrible."))
    curl = shlex.join(["curl", route, "-H", "Content-Type: application/json", "-d", body])
    say(f"\nTry it:\n\n  {curl}\n")


def _question(model: str, review: str) -> dict[str, object]:
    messages = [{"role": "user", "content": review}]
    return {"model": model, "messages": messages, "temperature": 0, "max_tokens": 16}
