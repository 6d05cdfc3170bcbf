"""Writes a stored version as a folder that PEFT loads."""

import asyncio
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
from safetensors.torch import save_file

from adapter_commons.catalog.records import Version
from adapter_commons.errors import RequestError, naming_adapter, quote, writing_to_disk
from adapter_commons.identity.adapter import Adapter, Kind, Selection
from adapter_commons.identity.callers import Caller
from adapter_commons.identity.peft_files import PeftFiles
from adapter_commons.sources.peft_folder import PeftFolder
from adapter_commons.sources.peft_layout import (
    CONFIG_FILE,
    FACTS_FILE,
    VALUE_HEAD_FILE,
    WEIGHTS_FILE,
)
from adapter_commons.sources.sentence_export import export_sentence_files
from adapter_commons.store.files import Store
from adapter_commons.templates.chat_template import CONFIG_KEY
from adapter_commons.tokenizer.export import export_speech
from adapter_commons.tokenizer.stored import StoredTokenizer
from adapter_server.catalog_copy.follower import Follower
from adapter_server.kinds import KINDS
from adapter_server.replies import Part
from adapter_server.serving.checker import Checker

# The release whose layout the files have.
_PEFT_VERSION = "0.22.0"


@dataclass(frozen=True)
class Exporter:
    follower: Follower
    store: Store
    checker: Checker

    async def export(self, model: str, folder: Path, part: Part | None, caller: Caller) -> Version:
        """`folder` must not exist. A bare name stands for its current version."""
        await self.follower.try_sync()
        version = self.follower.registry.weights(model, caller)
        chosen = _chosen(version, part)

        def write() -> None:
            with ExitStack() as stack:
                parts = version.adapter.stored
                paths = {p: stack.enter_context(self.store.reading(p.digest)) for p in parts}
                with writing_to_disk(), _raising_os_errors():
                    _write(version, chosen, paths, self.checker, caller, folder)

        with naming_adapter(str(version)), ExitStack() as holds:
            for each in version.adapter.stored:
                holds.enter_context(self.store.hold(each.digest))
            await asyncio.to_thread(write)
        return version


@contextmanager
def _raising_os_errors() -> Iterator[None]:
    """safetensors and tokenizers write from Rust, and give the system's error only as a text."""
    try:
        yield
    except Exception as error:
        if found := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
        raise


def _chosen(version: Version, part: Part | None) -> tuple[Adapter, ...]:
    selection = Selection.of([version.adapter])
    assert selection
    prompts = (selection.prompt,) if selection.prompt else ()
    if (version.adapter.kind is Kind.PAIR) != bool(part):
        remedy = "give no part" if part else "export the parts `weights` and `prompt` one by one"
        raise RequestError(f"{quote(str(version))} is {'no' if part else 'a'} pair; {remedy}")
    return {"weights": selection.weights, "prompt": prompts, None: selection.adapters}[part]


def _write(
    version: Version,
    chosen: tuple[Adapter, ...],
    paths: dict[Adapter, Path],
    checker: Checker,
    caller: Caller,
    folder: Path,
) -> None:
    files, templates, tokenizer = PeftFiles(), dict[str, str](), None
    base = checker.base
    for part in dict.fromkeys((*chosen, *paths)):
        path = paths[part]
        if part.kind is Kind.TOKENIZER:
            tokenizer = StoredTokenizer.open(path)
            continue
        config = json.loads((opened := PeftFolder.open(path, sys.maxsize)).config_text)
        templates |= config.pop(CONFIG_KEY, {})
        if part in chosen:
            has_tensors = not part.pooling or part.pooling.has_weights
            stored = PeftFiles(config, opened.tensors() if has_tensors else {}, part.peft_type)
            with checker.weights.reading() as weight_files:
                KINDS[part.kind].export(stored, files, base)
            # Otherwise the export is what it would be on the weights that it was made for.
            if weight_files:
                checker.weights.check(version.adapter)
    source = base.checkpoint.source
    # A tenant does not learn the server's paths.
    trained_on = base.served_names[0] if caller.key and Path(source).exists() else source
    config = {"task_type": "CAUSAL_LM", **files.config, "base_model_name_or_path": trained_on}
    config |= {"revision": base.checkpoint.revision, "peft_version": _PEFT_VERSION}
    facts: dict[str, object] = {"model": str(version), "digest": version.adapter.digest}
    facts["labels"] = version.labels
    if classes := version.adapter.classes:
        facts |= msgspec.to_builtins(classes)
    if any(part.is_text_only for part in chosen):
        facts["is_text_only"] = True
    folder.mkdir(parents=True)
    if files.value_head:
        facts["value_head"] = "reward"
        save_file(files.value_head, folder / VALUE_HEAD_FILE, metadata={"format": "pt"})
    (folder / CONFIG_FILE).write_text(json.dumps(config | {"inference_mode": True}, indent=2))
    (folder / FACTS_FILE).write_text(json.dumps(facts, indent=2))
    tensors = {key: tensor.contiguous() for key, tensor in files.tensors.items()}
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    framing = version.adapter.framing
    export_speech(tokenizer, templates, base.checkpoint, folder, needs_tokenizer=bool(framing))
    if framing:
        export_sentence_files(files, framing, folder)
