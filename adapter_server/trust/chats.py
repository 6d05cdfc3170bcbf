"""Compares what a user sees with what the saved tokenizer and generation settings give.

It shares no code with the readers.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from adapter_commons.errors import RefusalError, quote
from adapter_server.client.api import Connection, Json

QUESTIONS = ("Name three primary colours.", "Is water wet? Answer in one word.")
_ADD_AGAIN = "add the adapter again, with all the files of its folder"


class Speech:
    """How the sources turn chats into tokens and tokens into text, and where they stop."""

    def __init__(self, folders: Sequence[Path], base_source: str, base_ends: Any) -> None:
        base = _tokenizer(base_source)
        own = [
            _tokenizer(f) for f in folders if any(f.glob("tokenizer.*")) or any(f.glob("vocab.*"))
        ]
        # In a pair, a copy of the base model's gives way.
        own.sort(key=lambda t: (t.eos_token, t.get_vocab()) == (base.eos_token, base.get_vocab()))
        self._tokenizer = next(iter(own), base)
        self._template = self._tokenizer.chat_template or base.chat_template
        for folder in folders:
            text = _template_in(folder)
            self._template = text if text and text != base.chat_template else self._template
            if (folder / "generation_config.json").is_file():
                ends = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
                base_ends = base_ends if ends is None else ends
        listed = base_ends if isinstance(base_ends, list) else [base_ends]
        self._ends = {self._tokenizer.eos_token_id, *listed} - {None}

    @property
    def can_chat(self) -> bool:
        return bool(self._template)

    def problems(self, server: Connection, name: str, texts: Json, chats: Json) -> list[str]:
        """`texts` and `chats` have the server's choice for each prompt and each question."""
        problems = []
        if any(c["prompt_token_ids"] != self._tokenizer.encode(text) for text, c in texts.items()):
            problems.append(f"the server tokenizes text otherwise than the source; {_ADD_AGAIN}")
        if any(c["prompt_token_ids"] != self._chat(question) for question, c in chats.items()):
            problems.append(
                f"the server does not use the source's chat template and tokenizer; {_ADD_AGAIN}"
            )
        # An answer may not reach an end token by itself, so each is forced once.
        stops = [*chats.values(), *(_forced(server, name, end) for end in sorted(self._ends))]
        if not all(map(self._stops_rightly, stops)):
            problems.append(f"the server does not stop at the source's end tokens; {_ADD_AGAIN}")
        if not all(map(self._reads_rightly, [*texts.values(), *chats.values()])):
            problems.append(f"the server decodes tokens otherwise than the source; {_ADD_AGAIN}")
        return problems

    def _chat(self, question: str) -> list[int]:
        ids: list[int] = self._tokenizer.apply_chat_template(
            as_chat(question),
            chat_template=self._template if isinstance(self._template, str) else None,
            add_generation_prompt=True,
            return_dict=False,
        )
        return ids

    def _stops_rightly(self, choice: Json | None) -> bool:
        if choice is None:
            return False
        *before, last = choice["token_ids"]
        has_stopped = choice["finish_reason"] != "length"
        return self._ends.isdisjoint(before) and has_stopped == (last in self._ends)

    def _reads_rightly(self, choice: Json) -> bool:
        """Parsers take their marks out of a message, and a broken character may be held back."""
        message, tokens = choice.get("message", {}), choice["token_ids"]
        if message.get("reasoning") or message.get("tool_calls"):
            return True
        text = choice.get("text") or message.get("content") or ""
        shown = tokens[:-1] if choice["finish_reason"] == "stop" else tokens
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return _plain(text) == _plain(self._tokenizer.decode(shown, **options))


def as_chat(question: str) -> list[Json]:
    return [{"role": "user", "content": question}]


def _forced(server: Connection, name: str, token: int) -> Json | None:
    """None if the server lacks the token."""
    body = {"model": name, "prompt": [token], "allowed_token_ids": [token], "max_tokens": 2}
    try:
        reply = server.call("POST", "/v1/completions", json={**body, "return_token_ids": True})
    except RefusalError:
        return None
    return dict(reply["choices"][0])


def _plain(text: str) -> str:
    return text.replace("\ufffd", "").strip()


def _template_in(folder: Path) -> Any:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8-sig")
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    template = get_tokenizer_config(folder).get("chat_template")
    return template if isinstance(template, str) else None


def _tokenizer(source: str | Path) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # Each tokenizer class fails in its own way.
        raise RefusalError(
            f"Transformers cannot load the tokenizer of {quote(Path(source).name)} "
            f"({quote(str(error))}); check --source and --model"
        ) from error
