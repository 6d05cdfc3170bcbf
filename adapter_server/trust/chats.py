"""Compares what a user sees with what the saved tokenizer and generation settings give.

It shares no code with the readers.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import transformers
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from adapter_commons.errors import RefusalError, quote
from adapter_server.client.api import Connection, Json

QUESTIONS = ("Name three primary colours.", "Is water wet? Answer in one word.")
_ADD_AGAIN = "add the adapter again, with all the files of its folder"


class Speech:
    """How the sources turn chats into tokens and tokens into text, and where they stop."""

    def __init__(self, folders: Sequence[Path], base_source: str, base_ends: Any) -> None:
        base = _tokenizer(base_source)
        saved = (_saved_tokenizer(folder, base_source) for folder in folders)
        self._saved = [tokenizer for tokenizer in saved if tokenizer is not None]
        own = [tokenizer for tokenizer in self._saved if _traits(tokenizer) != _traits(base)]
        self._tokenizer, self._is_own = next(iter(own), base), bool(own)
        self._template, self._has_template = base.chat_template, False
        self._front: list[Json] = []
        self._stop_strings: list[str] = []
        for folder in folders:
            text = _template_in(folder)
            if text and text != base.chat_template:
                self._template, self._has_template = text, True
            if (folder / "generation_config.json").is_file():
                settings = transformers.GenerationConfig.from_pretrained(folder)
                ends, stops = settings.eos_token_id, settings.stop_strings or []
                self._stop_strings = [stops] if isinstance(stops, str) else list(stops)
                base_ends = base_ends if ends is None else ends
        listed = base_ends if isinstance(base_ends, list) else [base_ends]
        self.ends = {self._tokenizer.eos_token_id, *listed} - {None}
        for system in filter(None, map(_swift_system_prompt, folders)):
            self._take_system_prompt(system)

    def _take_system_prompt(self, system: str) -> None:
        """Unless the template refuses or drops a system message."""
        plain = self.chat(QUESTIONS[0], prompts=True) if self.can_chat else None
        self._front = [{"role": "system", "content": system}]
        with suppress(jinja2.TemplateError):
            if plain and self.chat(QUESTIONS[0], prompts=True) != plain:
                self._has_template = True
                return
        self._front = []

    @property
    def saved_pad_token(self) -> int | None:
        return self._saved[0].pad_token_id if self._saved else None

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text))

    @property
    def can_chat(self) -> bool:
        return bool(self._template)

    def problems(self, server: Connection, name: str, texts: Json, chats: Json) -> list[str]:
        """`texts` and `chats` have the server's choice for each prompt and each question."""

        def of_base(**body: Any) -> list[int]:
            """What an adapter leaves to the base model, the server's flags may have changed."""
            return list(server.call("POST", "/tokenize", json=body)["tokens"])

        problems, own = [], self._tokenizer
        ids = [own.encode(text) if self._is_own else of_base(prompt=text) for text in texts]
        if ids != [choice["prompt_token_ids"] for choice in texts.values()]:
            problems.append(f"the server tokenizes text otherwise than the source; {_ADD_AGAIN}")
        if (self._is_own or self._has_template) and any(
            choice["prompt_token_ids"] != self.chat(question, prompts=True)
            for question, choice in chats.items()
        ):
            problems.append(
                f"the server does not use the source's chat template and tokenizer; {_ADD_AGAIN}"
            )
        # An answer may not reach an end token by itself, so each is forced once.
        stops = [*chats.values(), *(_forced(server, name, end) for end in sorted(self.ends))]
        if not all(map(self._stops_rightly, stops)):
            problems.append(f"the server does not stop at the source's end tokens; {_ADD_AGAIN}")
        if self._is_own and not all(map(self._reads_rightly, [*texts.values(), *chats.values()])):
            problems.append(f"the server decodes tokens otherwise than the source; {_ADD_AGAIN}")
        return problems

    def chat(self, question: str, *, prompts: bool) -> list[int]:
        ids: list[int] = self._tokenizer.apply_chat_template(
            self._front + as_chat(question),
            chat_template=self._template if isinstance(self._template, str) else None,
            add_generation_prompt=prompts,
            return_dict=False,
        )
        return ids

    def _stops_rightly(self, choice: Json | None) -> bool:
        if choice is None:
            return False
        *before, last = choice["token_ids"]
        if choice["finish_reason"] == "stop" and self._is_at_stop_string(choice):
            return self.ends.isdisjoint(before)
        has_stopped = choice["finish_reason"] != "length"
        return self.ends.isdisjoint(before) and has_stopped == (last in self.ends)

    def _is_at_stop_string(self, choice: Json) -> bool:
        text = self._tokenizer.decode(choice["token_ids"])
        return any(stop in text for stop in self._stop_strings)

    def _reads_rightly(self, choice: Json) -> bool:
        """Parsers take their marks out of a message, and a broken character may be held back."""
        message, tokens = choice.get("message", {}), choice["token_ids"]
        if message.get("reasoning") or message.get("tool_calls"):
            return True
        if choice["finish_reason"] == "stop" and self._is_at_stop_string(choice):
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


def _swift_system_prompt(folder: Path) -> str | None:
    for file in (folder / "args.json", folder / "sft_args.json"):
        with suppress(OSError, ValueError, AttributeError):
            saved = json.loads(file.read_bytes())
            is_swifts = saved.keys() & {"template", "template_type"}
            if is_swifts and saved.get("use_chat_template") is not False:
                return str(saved.get("system") or "")
    return None


def _template_in(folder: Path) -> Any:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8-sig")
    template = get_tokenizer_config(folder).get("chat_template")
    return template if isinstance(template, str) else None


def _traits(tokenizer: Any) -> tuple[Any, ...]:
    return tokenizer.eos_token, tokenizer.encode(QUESTIONS[1]), tokenizer.get_vocab()


def _saved_tokenizer(folder: Path, base_source: str) -> Any:
    """None if the folder has none that Transformers loads without its code."""
    config = get_tokenizer_config(folder)
    name, usual = (
        str(each.get("tokenizer_class") or "").removesuffix("Fast")
        for each in (config, get_tokenizer_config(base_source))
    )
    if "auto_map" in config and name not in dir(transformers):
        return None
    if any(folder.glob("tokenizer.*")) or any(folder.glob("vocab.json")):
        # As in training, the model's type may overrule the class that its files name.
        model = transformers.AutoConfig.from_pretrained(base_source)
        return _tokenizer(folder, **{"config": model} if name in ("", usual) else {})
    end = config.get("eos_token")
    return _tokenizer(base_source, eos_token=end) if isinstance(end, str) else None


def _tokenizer(source: str | Path, **options: Any) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(
            source, trust_remote_code=False, **options
        )
    except Exception as error:  # Each tokenizer class fails in its own way.
        raise RefusalError(
            f"Transformers cannot load the tokenizer of {quote(Path(source).name)} "
            f"({quote(str(error))}); check --source and --model"
        ) from error
