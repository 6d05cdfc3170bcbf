"""Draws whole requests for every route that runs the model."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.crowd.schema import Drawer, Hint, Schema
from tests.support.activated import INVOCATION
from tests.support.hostile import RARE_TOKEN
from tests.support.models import WIDTH
from tests.support.server import as_prompt_embeds
from tests.support.vision import as_url, picture

COMPLETIONS, CHAT, GENERATE = "/v1/completions", "/v1/chat/completions", "/inference/v1/generate"
BATCH, RESPONSES, MESSAGES = f"{CHAT}/batch", "/v1/responses", "/v1/messages"
SCORING, ACTIVATIONS, DECISIONS = "/generative_scoring", "/v1/activations", "/v1/systemone"
EMBED, RERANK, CLASSIFY = READING = "/v1/embeddings", "/rerank", "/classify"
# This one has no schema of its own, and takes the bodies of the first two.
INVOCATIONS = "/invocations"
_SHARES = {COMPLETIONS: 12, CHAT: 6, GENERATE: 3, RESPONSES: 2, MESSAGES: 2, BATCH: 1, SCORING: 1}
_SHARES |= {ACTIVATIONS: 0.5, DECISIONS: 0.5, EMBED: 3, RERANK: 1.5, CLASSIFY: 1}
# A request without them runs to the end of the context, which takes long.
_LENGTHS = ("max_tokens", "max_output_tokens", "sampling_params")
_GRAMMARS = (
    {"choice": ["yes", "no"]},
    {"regex": "[a-f]{2,5}"},
    {"json_object": True},
    {"json": {"type": "array", "items": {"type": "boolean"}}},
    {"json": {"type": "integer", "multipleOf": 7}},
    {"json": {"$ref": "#"}},
    {"json": {"const": 10**30}},
    {"grammar": 'root ::= "a" root | "b"'},
    {"grammar": "root ::= root"},
)


@dataclass(frozen=True)
class Request:
    route: str
    body: dict[str, Any]
    # Its caller's prefix. The operator has none.
    tenant: str = ""

    @property
    def is_repeatable(self) -> bool:
        """Whether it must give the same answer every time."""
        sampling = self.body.get("sampling_params") if self.route == GENERATE else self.body
        if self.route in (SCORING, ACTIVATIONS, *READING) or not isinstance(sampling, dict):
            return True
        is_seeded = sampling.get("seed") not in (None, -1) and self.route != MESSAGES
        return is_seeded or sampling.get("temperature") == 0


def _tokens(rng: random.Random) -> list[int]:
    """Many start alike, so that they share blocks, and some repeat, so that drafts are right."""
    start = random.Random(rng.randrange(4)).choices(range(3, 259), k=rng.choice((0, 31, 33, 70)))
    own = rng.choices(range(3, 259), k=rng.choice((1, 1, 2, 5, 20))) * rng.choice((1, 1, 3))
    for _ in range(rng.choice((0, 1, 1, 2))):
        at = rng.randint(0, len(own))
        own[at:at] = INVOCATION
    return start + own + rng.choices(([], [0], [RARE_TOKEN, 9]), (8, 1, 1))[0]


def _text(rng: random.Random) -> str:
    return "".join(chr(97 + token % 26) for token in _tokens(rng)[:60])


def _chat(rng: random.Random) -> list[dict[str, str]]:
    return [{"role": "user", "content": _text(rng)}]


def _with_image(rng: random.Random) -> list[dict[str, Any]]:
    """There are few images, so that several adapters get the same one."""
    image = {"type": "image_url", "image_url": {"url": as_url(picture(rng.randrange(3)))}}
    parts = [{"type": "text", "text": _text(rng)}, image]
    return [{"role": "user", "content": rng.sample(parts, 2)}]


def _rows(rng: random.Random) -> torch.Tensor:
    seeded = torch.Generator().manual_seed(rng.randrange(20))
    scale = rng.choices((0.08, 0, 1e25), (8, 1, 1))[0]
    return torch.randn(rng.choice((1, 3, 35)), WIDTH, generator=seeded) * scale


def _one_of(*values: Any) -> Hint:
    return lambda rng: rng.choice(values)


def _ids(rng: random.Random) -> list[int]:
    return rng.sample(range(320), rng.choice((1, 2, 5)))


_HINTS: dict[str, Hint] = {
    **dict.fromkeys(("allowed_token_ids", "logprob_token_ids", "stop_token_ids"), _ids),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), _one_of(-1, 0.5, 2)),
    **dict.fromkeys(("top_logprobs", "prompt_logprobs"), _one_of(0, 1, 3)),
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), _one_of(1, 3, 6)),
    **dict.fromkeys(("stop", "stop_sequences", "bad_words"), _one_of(["a"], ["e", "xy"])),
    **dict.fromkeys(("query", "input", "instructions", "state"), _text),
    "label_token_ids": _ids,
    "token_ids": _tokens,
    "items": lambda rng: [_text(rng) for _ in range(rng.randint(1, 3))],
    "layers": _one_of([0], [1], [0, 1]),
    "documents": lambda rng: [_text(rng) for _ in range(rng.randint(1, 3))],
    "dimensions": _one_of(1, 16),
    "prompt_name": _one_of("query", "document"),
    "format": _one_of("json"),
    "n": lambda rng: rng.choices((1, 2, 3, 18), (4, 8, 4, 1))[0],
    "min_tokens": _one_of(0, 1),
    "priority": _one_of(0),
    "top_k": _one_of(1, 5, 50),
    "top_p": _one_of(0.3, 0.9),
    "min_p": _one_of(0.05, 0.5),
    "repetition_penalty": _one_of(0.8, 1.3),
    "truncate_prompt_tokens": _one_of(1, 10, 40),
    "logit_bias": lambda rng: {str(token): rng.choice((-100, 3)) for token in _ids(rng)},
    "structured_outputs": _one_of(*_GRAMMARS),
    "prompt_embeds": lambda rng: as_prompt_embeds(_rows(rng)),
    "questions": _one_of({"q": {"type": "noul", "instructions": "Is it so?"}}),
    "score_from": _one_of(1, 20, 33, 34, 65, 71),
    "cache_salt": _one_of("one", "two"),
}


class Requests:
    def __init__(
        self, openapi: Schema, models: Sequence[str], readers: Sequence[str], seed: int
    ) -> None:
        """`readers` are the embedders, rerankers and classifiers."""
        self._rng, self._models, self._readers = random.Random(seed), models, readers
        self.sends_images = False
        self._drawer = Drawer(openapi["components"]["schemas"], _HINTS, self._rng)
        self._schemas = {
            route: openapi["paths"][route]["post"]["requestBody"]["content"]["application/json"][
                "schema"
            ]
            for route in _SHARES
            if route in openapi["paths"]
        }

    def leave_out(self, route: str) -> None:
        self._schemas.pop(route, None)

    def draw(self) -> Request:
        rng, routes = self._rng, list(self._schemas)
        (route,) = rng.choices(routes, [_SHARES[route] for route in routes])
        body = self._drawer.draw(self._schemas[route])
        for name, value in self._essentials(route).items():
            if name not in body or rng.random() < (0.98 if name in _LENGTHS else 0.85):
                body[name] = value
        # Their bytes cannot be compared within a tolerance.
        body.pop("format", None)
        body.pop("encoding_format", None)
        if rng.random() < 0.04:
            body["soft_prompt"] = _rows(rng).tolist()
        is_invoked = route in (COMPLETIONS, CHAT) and rng.random() < 0.05
        return Request(INVOCATIONS if is_invoked else route, body)

    def _essentials(self, route: str) -> dict[str, Any]:
        """What makes most requests valid, short and repeatable."""
        rng, length = self._rng, self._rng.choice((1, 2, 2, 3, 4, 8))
        seeded = {"temperature": rng.choice((0.7, 1.5)), "seed": rng.randrange(1000)}
        (mode,) = rng.choices(({"temperature": 0}, seeded, {}), (4, 4, 1))
        sampling = {**mode, "max_tokens": length}
        streams = {"stream": True} if rng.random() < 0.15 else {}
        scored = rng.random() < 0.5
        ends = {"echo": True, "score_from": _HINTS["score_from"](rng)}
        prompt = rng.choice((_tokens(rng), _tokens(rng), _text(rng), [_tokens(rng), _tokens(rng)]))
        by_route: dict[str, dict[str, Any]] = {
            COMPLETIONS: {
                "prompt": prompt,
                **sampling,
                **streams,
                **({"logprobs": 2} if scored else {}),
                **(ends if scored and rng.random() < 0.4 else {}),
            },
            CHAT: {"messages": _chat(rng), "logprobs": scored, **sampling, **streams},
            BATCH: {"messages": [_chat(rng), _chat(rng)], **sampling},
            RESPONSES: {"max_output_tokens": length, **mode, **streams},
            MESSAGES: {"messages": _chat(rng), "max_tokens": length, "temperature": 0, **streams},
            GENERATE: {"sampling_params": self._engine_params() | sampling, **streams},
            ACTIVATIONS: {"prompt": _tokens(rng)[-8:]},
            **{each: {"input": prompt} for each in (EMBED, CLASSIFY)},
        }
        if self.sends_images and route == CHAT:
            by_route[CHAT]["messages"] = _with_image(rng)
        models = self._readers if route in READING else self._models
        return {"model": rng.choice(models), **by_route.get(route, {})}

    def _engine_params(self) -> dict[str, Any]:
        """The schema leaves these open. Most have the names of a completion's fields."""
        from vllm.sampling_params import SamplingParams

        known = self._drawer.resolved(self._schemas[COMPLETIONS])["properties"]
        names = (name for name in SamplingParams.__struct_fields__ if name[0] != "_")
        fields = {name: known.get(name, {}) for name in names}
        drawn: dict[str, Any] = self._drawer.draw({"type": "object", "properties": fields})
        return dict(list(drawn.items())[:3])
