"""Reads a soft prompt that caikit-nlp exported: one tensor, and perhaps a `config.yml`."""

from pathlib import Path

import pydantic
import yaml

from adapter_commons.errors import AdapterError, quote
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.options import Options
from adapter_commons.sources.peft_folder import read_tensors, read_text
from adapter_commons.sources.peft_layout import (
    CAIKIT_CONFIG_FILE,
    CAIKIT_ENCODER_FILE,
    CAIKIT_PROMPT_FILE,
)
from prompt_adapter.rows import ROWS_KEY, PromptConfig
from prompt_adapter.soft.reader import soft_prompt


class _Export(pydantic.BaseModel):
    base_model_name: str | None = None
    task_type: str = "CAUSAL_LM"
    # The template that caikit put each input into.
    verbalizer: str = "{{input}}"


def read_caikit(
    folder: Path, base: BaseModel, options: Options, max_bytes: int
) -> CanonicalAdapter:
    export = _read_export(folder / CAIKIT_CONFIG_FILE)
    if (folder / CAIKIT_ENCODER_FILE).exists() or not export.task_type.endswith("CAUSAL_LM"):
        raise AdapterError("it was not tuned for a causal language model; tune it on one")
    rows = read_tensors(folder / CAIKIT_PROMPT_FILE, max_bytes).get(CAIKIT_PROMPT_FILE)
    if rows is None or rows.ndim != 2 or not len(rows):
        raise AdapterError(
            f"{CAIKIT_PROMPT_FILE} is not one tensor of [virtual tokens, width]; export it again"
        )
    config = PromptConfig(
        peft_type="PROMPT_TUNING",
        base_model_name_or_path=export.base_model_name,
        num_virtual_tokens=len(rows),
    )
    prompt = soft_prompt({ROWS_KEY: rows}, config, base, options)
    if export.verbalizer.replace(" ", "") == "{{input}}":
        return prompt
    warning = f"caikit put each input into {quote(export.verbalizer)}; send prompts in that form"
    return prompt.with_warnings(warning)


def _read_export(file: Path) -> _Export:
    if not file.is_file():
        return _Export()
    try:
        # Strings only: caikit also dumps the base model's config there, with Python's tags.
        return _Export.model_validate(yaml.load(read_text(file), yaml.BaseLoader) or {})
    except (yaml.YAMLError, pydantic.ValidationError, RecursionError) as error:
        raise AdapterError(f"{file.name} is not valid; export the prompt again") from error
