"""Has vLLM run a base model that is an embedder as a language model, if its attention is causal."""

import re
from argparse import Namespace
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from vllm.config import ModelConfig
from vllm.engine.arg_utils import AsyncEngineArgs

from adapter_commons.errors import StartupError
from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.sources.sentence_folder import bidirectional_setting
from adapter_server.bridge.contract import frontend as patches
from adapter_server.bridge.frontend.startup.config_edits import overridden

_ENCODERS = re.compile(r"(?i).*(bidirectional.*|(bi|encoder|bert)model|bifor\w+|formaskedlm)")


def adapt_flags(args: Namespace) -> None:
    """vLLM would choose its pooling runner for any folder with a pooling config."""
    checkpoint = Checkpoint(args.model, args.revision, args.download_dir)
    if not (saved := checkpoint.saved_config):
        return
    is_embedder = checkpoint.sentence_folder is not None
    edits = checkpoint.as_causal | args.hf_overrides
    if sign := _bidirectional_sign(overridden(saved, edits), is_embedder=is_embedder):
        raise StartupError(
            f"{args.model!r} has bidirectional attention ({sign}), and this engine's is causal; "
            "serve it with plain `vllm serve`, or with sentence-transformers"
        )
    # Commands for stock vLLM name its pooling runner, whose job ours does for such a model.
    is_open = args.runner != "draft" and args.convert in ("auto", "none", "embed")
    if is_embedder and is_open and checkpoint.is_language_model:
        if args.pooler_config:
            raise StartupError(
                "--pooler-config is not supported: the server pools as the model's own files say; "
                "leave it out, and edit 1_Pooling/config.json if that is wrong"
            )
        args.runner, args.convert, args.hf_overrides = "generate", "auto", edits


def _bidirectional_sign(settings: dict[str, Any], *, is_embedder: bool) -> str | None:
    # Some models that generate read only their prompt in both directions. The proof judges those.
    for each in (settings, (is_embedder and settings.get("text_config")) or {}):
        if setting := bidirectional_setting(each):
            return setting
    is_masked = (kind := settings.get("model_type")) in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if is_masked and not (settings.get("is_decoder") or settings.get("is_encoder_decoder")):
        return f"{kind} is an encoder"
    names = filter(_ENCODERS.fullmatch, settings.get("architectures") or ())
    return next((f"{name} is an encoder" for name in names), None)


class WholeContextArgs(AsyncEngineArgs):
    def create_model_config(self) -> Any:
        if self.runner != "generate":
            return super().create_model_config()
        with patches.SENTENCE_SETTINGS.during(ModelConfig, lambda *_: None):
            return super().create_model_config()
