"""Writes the files with which sentence-transformers loads an exported embedder or reranker."""

import json
from pathlib import Path

from safetensors.torch import save_file

from adapter_commons.identity.encoding import Framing
from adapter_commons.identity.peft_files import PeftFiles
from adapter_commons.sources import peft_layout as layout
from adapter_commons.sources.sentence_folder import OUTPUTS

# By PEFT's task: the model's type, and the task and output of its first module.
_TASKS = {
    "FEATURE_EXTRACTION": ("SentenceTransformer", "feature-extraction", "token_embeddings"),
    "SEQ_CLS": ("CrossEncoder", "sequence-classification", "scores"),
    "CAUSAL_LM": ("CrossEncoder", "text-generation", "causal_logits"),
}
_PACKAGES = {
    "Pooling": "sentence_transformer.modules.pooling",
    "LogitScore": "cross_encoder.modules.logit_score",
}


def export_sentence_files(files: PeftFiles, framing: Framing, folder: Path) -> None:
    """The tokenizer must be in `folder` by now."""

    def write(name: str, content: object) -> None:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2))

    model_type, task, output = _TASKS[files.config.get("task_type", "CAUSAL_LM")]
    listed = [_listing(0, "Transformer", "")]
    for at, module in enumerate(files.modules, 1):
        listed.append(_listing(at, module.type, subfolder := f"{at}_{module.type}"))
        write(f"{subfolder}/config.json", module.config)
        if module.tensors:
            save_file(module.tensors, folder / subfolder / "model.safetensors")
    write(layout.MODULES_FILE, listed)
    first = {"transformer_task": task, "module_output_name": output}
    write(layout.FIRST_MODULE_FILE, first | _inputs(framing, OUTPUTS[task]))
    prompts = {"prompts": dict(framing.prompts), "default_prompt_name": framing.default_prompt_name}
    write(
        layout.SENTENCE_SETTINGS_FILE,
        {"model_type": model_type, **prompts, **files.sentence_settings},
    )
    if (saved := folder / layout.TOKENIZER_CONFIG_FILE).is_file():
        side = {"truncation_side": framing.truncation_side}
        write(saved.name, json.loads(saved.read_bytes()) | side)


def _listing(at: int, kind: str, subfolder: str) -> dict[str, object]:
    package = _PACKAGES.get(kind, f"base.modules.{kind.lower()}")
    path = f"sentence_transformers.{package}.{kind}"
    return {"idx": at, "name": str(at), "path": subfolder, "type": path}


def _inputs(framing: Framing, output: str) -> dict[str, object]:
    text = {"method": "forward", "method_output_name": output}
    modalities = {"text": text}
    cutting = {"max_length": framing.max_tokens} if framing.max_tokens else {"truncation": False}
    processing = {"text": cutting}
    if framing.messages:
        modalities["message"] = text | {"format": framing.messages}
        ending = {"restore_suffix": framing.keeps_ending}
        processing["chat_template"] = json.loads(framing.variables) | ending
    return {"modality_config": modalities, "processing_kwargs": processing}
