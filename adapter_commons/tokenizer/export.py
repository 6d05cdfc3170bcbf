"""Writes an adapter's tokenizer, chat templates and generation settings as Transformers does."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.sources.peft_layout import GENERATION_FILE, TEMPLATE_FILE, TOOL_TEMPLATE_FILE
from adapter_commons.templates.chat_template import choose
from adapter_commons.tokenizer.stored import StoredTokenizer


def export_speech(
    own: StoredTokenizer | None,
    templates: Mapping[str, str],
    base: Checkpoint,
    folder: Path,
    *,
    needs_tokenizer: bool = False,
) -> None:
    """A template alone comes with the base model's tokenizer, so that `AutoTokenizer` loads it."""
    usual = base.plain_tokenizer
    if own and own.content:
        own.build(chat_template=getattr(usual, "chat_template", None)).save_pretrained(folder)
    elif (templates or needs_tokenizer) and usual is not None:
        usual.save_pretrained(folder)
    if templates:
        shutil.rmtree((for_tools := folder / TOOL_TEMPLATE_FILE).parent, ignore_errors=True)
        (folder / TEMPLATE_FILE).write_text(choose(templates, has_tools=False), encoding="utf-8")
        if len(templates) > 1:
            for_tools.parent.mkdir()
            for_tools.write_text(choose(templates, has_tools=True), encoding="utf-8")
    if own and own.generation is not None:
        # With this key, even settings that only turn off the base model's make a file that counts.
        settings = {"_from_model_config": False, **own.generation}
        if settings.keys() & {"temperature", "top_k", "top_p", "min_p"}:
            settings["do_sample"] = settings.get("temperature") != 0
        if settings.get("temperature") == 0:
            del settings["temperature"]
        (folder / GENERATION_FILE).write_text(json.dumps(settings, indent=2))
