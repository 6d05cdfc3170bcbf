"""The vectors and scores that sentence-transformers gives for a source, or PEFT for a bare one."""

import json
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from adapter_commons.errors import RefusalError, quote
from adapter_commons.identity.encoding import PoolingMode
from adapter_commons.identity.options import Options
from adapter_commons.sources import peft_layout as layout
from adapter_commons.sources.peft_folder import PeftFolder
from adapter_server.proof.miniature import plain_kernels
from adapter_server.trust.chats import Speech
from adapter_server.trust.reference import Reference

# A text, or a query and a document.
Input = str | tuple[str, str]
# With a config.json, Transformers would look for the base model in the adapter's folder.
_SHOWN_FILES = (
    *(layout.WEIGHTS_FILE, layout.PICKLED_WEIGHTS_FILE),
    *(*layout.TEMPLATE_FILES, *layout.TOKENIZER_FILES, *layout.SENTENCE_FILES),
)


class BareEncoder:
    """Pools PEFT's last hidden states as `options` say."""

    name = "PEFT"
    prompt_names: Sequence[str] = ()

    def __init__(self, folder: Path, base_source: str, options: Options) -> None:
        self._reference, self._options = _adapted(folder, base_source, options), options
        self._speech = Speech([folder], base_source, None)
        self.drop_adapter = self._reference.drop_adapter

    def length(self, given: Input) -> int:
        return len(self._speech.encode(str(given)))

    def answers(self, inputs: Sequence[Input], prompt_name: str | None = None) -> torch.Tensor:
        states = (self._reference.hidden_states(self._speech.encode(str(x))) for x in inputs)
        is_mean = self._options.pooling is PoolingMode.MEAN
        pooled = torch.stack([rows.mean(0) if is_mean else rows[-1] for rows in states])
        return pooled if self._options.normalize is False else pooled / pooled.norm(dim=1)[:, None]


class SavedEncoder:
    """A `SentenceTransformer` or a `CrossEncoder`."""

    name = "sentence-transformers"

    def __init__(self, model: Any) -> None:
        self._model = model
        # There is no way back, since `enable_adapters` leaves a module that was saved whole off.
        self.drop_adapter = model.disable_adapters
        self.prompt_names: Sequence[str] = sorted(filter(model.prompts.get, model.prompts))

    def length(self, given: Input) -> int:
        return len(self._model.preprocess([given])["input_ids"][0])

    def answers(self, inputs: Sequence[Input], prompt_name: str | None = None) -> torch.Tensor:
        """`[inputs, width]`: vectors, or a reranker's logits."""
        if isinstance(inputs[0], str):
            return self._run("encode", inputs, prompt_name=prompt_name)
        plain = torch.nn.Identity()
        return self._run("predict", inputs, prompt_name=prompt_name, activation_fn=plain)

    def scores(self, pairs: Sequence[Input]) -> torch.Tensor:
        return self._run("predict", pairs)

    def _run(self, method: str, inputs: Sequence[Input], **options: Any) -> torch.Tensor:
        options |= {"batch_size": 1, "convert_to_tensor": True, "show_progress_bar": False}
        rows: torch.Tensor = getattr(self._model, method)(list(inputs), **options)
        return rows.reshape(len(inputs), -1)


class InheritingEncoder(SavedEncoder):
    """The base model is an embedder, and PEFT's hidden states take the place of its own."""

    def __init__(self, folder: Path, base_source: str, options: Options) -> None:
        model = _load("SentenceTransformer", base_source, base_source)
        from sentence_transformers.sentence_transformer.modules import Normalize, Pooling

        reference = _adapted(folder, base_source, options)

        def forward(features: dict[str, Any], **_: Any) -> dict[str, Any]:
            states = reference.hidden_states(features["input_ids"][0].tolist())
            return {**features, "token_embeddings": states[None]}

        model[0].forward = forward
        if options.pooling:
            width = model[0].get_embedding_dimension()
            model[1] = Pooling(width, options.pooling.value, model[1].include_prompt)
        if options.normalize and not isinstance(model[-1], Normalize):
            model.append(Normalize())
        if options.normalize is False and isinstance(model[-1], Normalize):
            del model[-1]
        super().__init__(model)
        self.drop_adapter = reference.drop_adapter


def saved_encoder(folder: Path, base_source: str, labels: int) -> SavedEncoder:
    """With `labels`, it is a reranker. Its copy has only known files, and names `base_source`."""
    with TemporaryDirectory() as scratch:
        for name in (name for name in _SHOWN_FILES if (folder / name).is_file()):
            Path(scratch, name).parent.mkdir(exist_ok=True)
            Path(scratch, name).symlink_to((folder / name).absolute())
        config = json.loads((folder / layout.CONFIG_FILE).read_bytes())
        config |= {"base_model_name_or_path": base_source, "revision": None}
        Path(scratch, layout.CONFIG_FILE).write_text(json.dumps(config))
        if labels:
            model = _load("CrossEncoder", scratch, base_source, num_labels=labels)
        else:
            model = _load("SentenceTransformer", scratch, base_source)
    if config.get("use_dora"):
        _restore_magnitudes(model[0].model, folder)
    return SavedEncoder(model)


def _restore_magnitudes(model: Any, folder: Path) -> None:
    """Transformers drops a DoRA's when it loads one. PEFT keeps them, and so does the server."""
    for key, tensor in PeftFolder.open(folder, sys.maxsize).tensors().items():
        module, is_magnitude, _ = key.partition(".lora_magnitude_vector")
        if is_magnitude:
            layer = model.get_submodule(module.removeprefix("base_model.model."))
            layer.lora_magnitude_vector["default"].weight.data.copy_(tensor)


def _load(kind: str, source: str, base_source: str, **options: Any) -> Any:
    if find_spec("sentence_transformers") is None:
        raise RefusalError(
            "verify needs sentence-transformers for this source; run: pip install "
            "sentence-transformers"
        )
    import sentence_transformers

    try:
        exact = plain_kernels(transformers.AutoConfig.from_pretrained(base_source))
        options["model_kwargs"] = {"dtype": torch.float32, **exact}
        return getattr(sentence_transformers, kind)(
            source, device="cpu", trust_remote_code=False, **options
        )
    except (OSError, ValueError, RuntimeError, KeyError, TypeError) as error:
        raise RefusalError(
            f"sentence-transformers cannot load the source on this base model "
            f"({quote(str(error))}); check --source and --model"
        ) from error


def _adapted(folder: Path, base_source: str, options: Options) -> Reference:
    reference = Reference(base_source, [folder], 0, pools=True)
    reference.adapt([folder], options)
    return reference
