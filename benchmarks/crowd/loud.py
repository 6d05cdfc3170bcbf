"""What a loud tenant sends: large, odd and slow inputs and uploads, near each limit."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

import httpx

from adapter_server.http.body_shape import MAX_SETTINGS

# The defaults of --max-request-mib and --max-request-sequences, and the limit on values.
_BODY, _SEQUENCES, _VALUES = 32 * 2**20 - 4096, 16384, 2**21 - 64
_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_REPEAT = "{{ 'a' * %s }}"
_LOOP = "{%% for a in range(%s) %%}{%% for b in range(9999) %%}{%% endfor %%}{%% endfor %%}"


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    body: bytes = field(default=b"", repr=False)
    content_type: str = "application/json"
    trickles: bool = False
    is_chunked: bool = False
    reads: bool = True


@dataclass
class Loud:
    """Each kind gives the calls that one client makes, one after another."""

    prefix: str
    context: int
    # The folders of a plain LoRA, which the tenant has as `lora`, and of the base tokenizer.
    lora: Path
    tokenizer: Path
    rng: Random

    def polite(self) -> list[Call]:
        """What the other kinds are compared with."""
        return [self._completion(prompt=self._ids(32), max_tokens=32)]

    def sequences(self) -> list[Call]:
        prompts = self.rng.choice((1, 48, 1024, _SEQUENCES))
        n = self.rng.choice((min(256, _SEQUENCES // prompts), _SEQUENCES // prompts))
        body = {"prompt": [self._ids(2)] * prompts, "n": n}
        return [self._completion(**body, max_tokens=self.context - 2, stream=self._maybe())]

    def prompts(self) -> list[Call]:
        prompts = [self._ids(self.context - 2) for _ in range(self.rng.choice((1, 8)))]
        return [self._completion(prompt=prompts, max_tokens=1)]

    def logprobs(self) -> list[Call]:
        length = min(self.context // 2, 1024)
        body = {"prompt": self._ids(length), "max_tokens": length - 1, "logprobs": 20}
        n = self.rng.choice((1, 4, 128))
        return [self._completion(**body, n=n, echo=self._maybe(), stream=self._maybe())]

    def slots(self) -> list[Call]:
        name, merge = self._name(), {f"{self.prefix}lora": self.rng.uniform(0.5, 1)}
        asking = self._completion(model=name, prompt=self._ids(4), max_tokens=self.context - 4)
        return [_json("PUT", f"/v1/adapters/{name}", merge=merge), asking]

    def weights(self) -> list[Call]:
        mixes = (f"{self.rng.uniform(-2, 2)}*{self.prefix}lora" for _ in range(16))
        return [self._completion(model=mix, prompt=self._ids(4), max_tokens=2) for mix in mixes]

    def texts(self) -> list[Call]:
        piece = self.rng.choice(("a", "ab ", " ", "\n", "7", "é"))
        text = piece * (self._up_to(_BODY) // len(json.dumps(piece)))
        chat = [{"role": "user", "content": text}]
        path, body = self.rng.choice(
            (
                ("/tokenize", {"prompt": text}),
                ("/v1/messages/count_tokens", {"messages": chat}),
                (_COMPLETIONS, {"prompt": text, "truncate_prompt_tokens": 8, "max_tokens": 1}),
                (_CHAT, {"messages": chat, "max_tokens": 1}),
                ("/generative_scoring", {"query": text, "items": ["a"], "label_token_ids": [5]}),
            )
        )
        return [_json("POST", path, self._maybe(), model="base", **body)]

    def values(self) -> list[Call]:
        count = self._up_to(_VALUES)
        path, name, value = self.rng.choice(
            (
                ("/detokenize", "tokens", "5"),
                (_COMPLETIONS, "prompt", "5"),
                (_COMPLETIONS, "stop_token_ids", "5"),
                (_COMPLETIONS, "allowed_token_ids", "5"),
                (_COMPLETIONS, "stop", '"xyzzy"'),
                (_COMPLETIONS, "bad_words", '"xyzzy"'),
            )
        )
        start = json.dumps({"model": "base"} | ({} if name == "prompt" else {"prompt": "a"}))
        body = f'{start[:-1]}, "{name}": [{f"{value}," * (count - 1)}{value}]}}'
        return [Call("POST", path, body.encode())]

    def grammars(self) -> list[Call]:
        count = self._up_to(10**8)
        some = min(count, 20_000)
        grammar = self.rng.choice(
            (
                {"json": {"type": "array", "minItems": count}},
                {"json": {"type": "string", "maxLength": count}},
                {"json": {"properties": {f"k{at}": {} for at in range(some)}, "type": "object"}},
                {"regex": f"((a|b){{{some}}}){{{some}}}"},
                {"regex": f"[ab]*a[ab]{{{some}}}"},
                {"choice": [f"{count}-{at}" for at in range(some)]},
                {"grammar": f'root ::= root root | "a" | "{count}"'},
            )
        )
        return [self._completion(prompt="a", max_tokens=64, structured_outputs=grammar)]

    def templates(self) -> list[Call]:
        """It is quick on the chat that an add tries."""
        slow = self.rng.choice((_LOOP % self._up_to(99999), _REPEAT % self._up_to(10**9)))
        template = f"{{% if messages[1:] %}}{slow}{{% endif %}}a"
        chat = [{"role": "user", "content": "a"}] * 2
        adding = self._upload(name := self._name(), {"chat_template.jinja": template})
        return [adding, *[_json("POST", _CHAT, model=name, messages=chat, max_tokens=1)] * 2]

    def tokenizers(self) -> list[Call]:
        def replace(kind: str, pattern: str, content: str) -> dict[str, Any]:
            return {"type": "Replace", "pattern": {kind: pattern}, "content": content}

        steps = [replace("String", "a", "a" * self._up_to(10))] * self._up_to(8)
        backtracking = replace("Regex", self.rng.choice(("(a+)+$x", r"(\w*\s?)*!", "a*a*a*b")), "")
        change = self.rng.choice(
            (
                {"normalizer": {"type": "Sequence", "normalizers": steps}},
                {"decoder": {"type": "Sequence", "decoders": steps}},
                {"normalizer": backtracking},
                {"decoder": {"type": "Sequence", "decoders": [{"type": "Fuse"}, backtracking]}},
            )
        )
        saved = json.loads((self.tokenizer / "tokenizer.json").read_bytes()) | change
        config = {"tokenizer_class": "PreTrainedTokenizerFast"}
        files = {"tokenizer.json": json.dumps(saved), "tokenizer_config.json": json.dumps(config)}
        body = {"model": (name := self._name()), "prompt": "a" * self._up_to(self.context * 4)}
        return [self._upload(name, files), self._completion(**body, echo=True, max_tokens=8)]

    def settings(self) -> list[Call]:
        aliases = {f"!{at}": 0 for at in range(self._up_to(MAX_SETTINGS - 1))}
        path, labels = f"/v1/adapters/{self.prefix}lora", {"a": str(self.rng.random()) * 12}
        changes = [_json("PATCH", path, aliases=aliases), _json("PATCH", path, labels=labels)]
        return [*changes, Call("GET", "/v1/usage"), Call("GET", "/v1/events?limit=1000")]

    def slow_clients(self) -> list[Call]:
        stream = self._completion(prompt="a", n=64, max_tokens=self.context - 2, stream=True)
        large = _json("POST", _COMPLETIONS, prompt="a" * self._up_to(_BODY)).body
        upload = self._upload(self._name(), {})
        calls = (
            Call("POST", _COMPLETIONS, stream.body, reads=False),
            Call("GET", f"/v1/exports/{self.prefix}lora", reads=False),
            Call("POST", _COMPLETIONS, large, trickles=True, is_chunked=self._maybe()),
            Call("PUT", upload.path, upload.body, upload.content_type, trickles=True),
        )
        return [self.rng.choice(calls)]

    def _completion(self, **fields: Any) -> Call:
        return _json("POST", _COMPLETIONS, **{"model": "base", "ignore_eos": True, **fields})

    def _upload(self, name: str, extra: dict[str, str]) -> Call:
        files = {file.name: file.read_bytes() for file in self.lora.glob("adapter_*")}
        files |= {name: text.encode() for name, text in extra.items()}
        form = httpx.Request("PUT", "/", files=[("files", each) for each in files.items()])
        return Call("PUT", f"/v1/adapters/{name}", form.read(), form.headers["Content-Type"])

    def _name(self) -> str:
        return f"{self.prefix}own-{self.rng.randrange(32)}"

    def _ids(self, count: int) -> list[int]:
        return self.rng.choices(range(3, 259), k=count)

    def _maybe(self) -> bool:
        return self.rng.random() < 0.5

    def _up_to(self, limit: int) -> int:
        """The limit itself, or any order of magnitude below it, where a lower limit may lie."""
        return limit if self.rng.random() < 0.25 else round(limit ** self.rng.uniform(0.3, 1))


KINDS = [name for name in vars(Loud) if name[0] != "_" and name != "polite"]


def _json(method: str, path: str, is_chunked: bool = False, /, **body: Any) -> Call:
    return Call(method, path, json.dumps(body).encode(), is_chunked=is_chunked)
