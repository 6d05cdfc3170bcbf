"""The base model's files, read only as far as an adapter needs. No weights are loaded whole."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from adapter_commons.errors import AdapterError, quote
from adapter_commons.identity.weight_reads import note_read, watching_reads
from adapter_commons.sources.peft_layout import MODULES_FILE, SENTENCE_FILES, TOKENIZER_CONFIG_FILE

logger = logging.getLogger(__name__)
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PLAIN_DTYPES = ("F16", "BF16", "F32", "F64")
_REMEDY = "serve the base model from unquantised safetensors files"
_ROUTERS = ("gate", "router")


@dataclass(frozen=True)
class LinearShape:
    """An embedding counts as a linear map from one-hot tokens."""

    outputs: int
    inputs: int
    # How many such maps a layer of experts has. It is 0 for any other layer.
    experts: int = 0

    def __str__(self) -> str:
        return str([self.experts] * bool(self.experts) + [self.outputs, self.inputs])


@dataclass(frozen=True)
class Checkpoint:
    source: str
    revision: str | None = None
    cache_dir: str | None = None
    tokenizer_source: str | None = None
    tokenizer_revision: str | None = None
    # Whether the engine quantises the linear layers as it loads them, so that the files' values
    # for those are not the ones that it computes with.
    is_quantised_on_load: bool = False

    @cached_property
    def modules(self) -> dict[str, LinearShape]:
        """What a LoRA can target, named as in PEFT. Empty if Transformers lacks the model."""
        shapes = {}
        for name, module in self._skeleton.named_modules():
            if isinstance(module, torch.nn.Linear):
                shapes[name] = LinearShape(module.out_features, module.in_features)
            elif isinstance(module, torch.nn.Embedding):
                shapes[name] = LinearShape(module.embedding_dim, module.num_embeddings)
            elif _is_turned(module):
                shapes[name] = LinearShape(*reversed(self.parameters[f"{name}.weight"]))
            elif name.endswith(_ROUTERS) and len(self.parameters.get(f"{name}.weight", ())) == 2:
                shapes[name] = LinearShape(*self.parameters[f"{name}.weight"])
        return shapes

    @cached_property
    def experts(self) -> dict[str, LinearShape]:
        """The parameters that hold a matrix for each expert, in the order of their definition."""
        shapes = {}
        for name, shape in self.parameters.items():
            if (owner := name.rpartition(".")[0]).endswith(".experts") and len(shape) == 3:
                is_turned = getattr(self._skeleton.get_submodule(owner), "is_transposed", False)
                outputs, inputs = shape[:0:-1] if is_turned else shape[1:]
                shapes[name] = LinearShape(outputs, inputs, shape[0])
        return shapes

    def is_router(self, module: str) -> bool:
        """Whether PEFT can adapt only its weight, as one of `target_parameters`."""
        is_named = module in self.modules and module.endswith(_ROUTERS)
        return is_named and not isinstance(self._skeleton.get_submodule(module), torch.nn.Linear)

    def is_in_tower(self, name: str) -> bool:
        """Whether a module or tensor belongs to what turns images or sounds into embeddings."""
        return bare(name).partition(".")[0] in self._towers

    def has_place_for(self, key: str) -> bool:
        """Whether Transformers loads the tensor that the files hold under `key`."""
        return self._loaded_as(key)[0] in self._state

    def is_needed_for_text(self, key: str) -> bool:
        name = self._loaded_as(key)[0]
        is_copy = name in self._tied_by_config and name.removesuffix(".weight") in self.tied
        return name in self._state and not (is_copy or self.is_in_tower(name))

    def _loaded_as(self, key: str) -> tuple[str, str | None]:
        """Transformers' name for a stored tensor, and its rule if it also splits or joins it."""
        from transformers.core_model_loading import rename_source_key

        if key in self._state or not self._state:
            return key, None
        prefix = self._skeleton.base_model_prefix
        name, rule = rename_source_key(key, *self._conversions, prefix, self._state)
        return name, rule

    @cached_property
    def _conversions(self) -> tuple[list[Any], list[Any]]:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming

        found = get_model_conversion_mapping(self._skeleton)
        renamings = [each for each in found if isinstance(each, WeightRenaming)]
        return renamings, [each for each in found if each not in renamings]

    @cached_property
    def _state(self) -> dict[str, Any]:
        return self._skeleton.state_dict()

    @cached_property
    def _towers(self) -> set[str]:
        model: Any = self._skeleton
        if self.config is None or self.config.get_text_config() is self.config:
            return set()
        language = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
        tops = {bare(n).partition(".")[0]: p in language for n, p in model.named_parameters()}
        return {top for top, is_language in tops.items() if not is_language}

    @cached_property
    def parameters(self) -> dict[str, tuple[int, ...]]:
        """The shape of each weight and bias."""
        named = self._skeleton.named_parameters(remove_duplicate=False)
        return {name: tuple(parameter.shape) for name, parameter in named}

    @cached_property
    def tied(self) -> dict[str, str]:
        """The output head and the embedding whose weight it shares, if it does.

        Transformers and vLLM both overrule the config where the files hold two that differ.
        """
        return {
            head.removesuffix(".weight"): source.removesuffix(".weight")
            for head, source in self._tied_by_config.items()
            if not self._stored_apart(head, source)
        }

    @property
    def is_tied_by_config_only(self) -> bool:
        """As after merging an adapter with a trained head into a tied model."""
        return len(self.tied) < len(self._tied_by_config)

    @property
    def _tied_by_config(self) -> dict[str, str]:
        return getattr(self._skeleton, "all_tied_weights_keys", {})

    def _stored_apart(self, *names: str) -> bool:
        try:
            # This is a fact about the model, so it ties no adapter to these weights.
            with (
                watching_reads(),
                self._open_stored(names[0]) as one,
                self._open_stored(names[1]) as other,
            ):
                return not torch.equal(one[:], other[:])
        except AdapterError:
            return False

    @cached_property
    def tokenizer(self) -> Any:
        """None if Transformers has none for this model."""
        return self._tokenizer()

    @cached_property
    def plain_tokenizer(self) -> Any:
        """As trainers save it. For Mistral's models, the other one is Mistral's own library."""
        is_plain = hasattr(self.tokenizer, "backend_tokenizer")
        return self.tokenizer if is_plain else self._tokenizer(mistral_format=False)

    def _tokenizer(self, **options: Any) -> Any:
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(
                self.tokenizer_source or self.source,
                revision=self.tokenizer_revision or self.revision,
                cache_dir=self.cache_dir,
                trust_remote_code=False,
                **options,
            )
        except Exception:  # Each tokenizer class fails in its own way.
            logger.debug("Transformers has no tokenizer for %s", self.source, exc_info=True)
            return None

    @property
    def config(self) -> Any:
        """None if Transformers lacks the model."""
        return getattr(self._skeleton, "config", None)

    @cached_property
    def saved_config(self) -> dict[str, Any]:
        """Its `config.json`, if any, with `as_causal` and without Transformers' defaults."""
        return self._config_file | self.as_causal

    @cached_property
    def _config_file(self) -> dict[str, Any]:
        from transformers import PreTrainedConfig

        try:
            where = {"revision": self.revision, "cache_dir": self.cache_dir}
            found = PreTrainedConfig.get_config_dict(self.source, **where)[0]
        except (OSError, ValueError):
            return {}
        return {key: value for key, value in found.items() if key != "_commit_hash"}

    @cached_property
    def sentence_folder(self) -> Path | None:
        """The folder with the files of sentence-transformers, if that has saved the model."""
        try:
            folder = self._fetch(MODULES_FILE).parent
        except (OSError, ValueError):
            return None
        for name in (*SENTENCE_FILES, TOKENIZER_CONFIG_FILE):
            with suppress(OSError):
                self._fetch(name)
        return folder

    @cached_property
    def as_causal(self) -> dict[str, Any]:
        """The settings with which an embedder, saved without a head, loads as a language model."""
        edits: dict[str, Any] = {"tie_word_embeddings": True} if self.lacks_head else {}
        return edits | ({"architectures": [self._causal_class]} if self._causal_class else {})

    @cached_property
    def lacks_head(self) -> bool:
        """An embedder's files may have no output head. Its embedding then stands in for one."""
        from transformers import CONFIG_MAPPING

        saved, tie = self._config_file, "tie_word_embeddings"
        if saved.get("model_type") not in CONFIG_MAPPING or not self.sentence_folder:
            return False
        if saved.get(tie, getattr(CONFIG_MAPPING[saved["model_type"]], tie, False)):
            return False
        try:
            return "lm_head.weight" not in map(bare, self._files)
        except OSError:
            return bool(self._causal_class)

    @cached_property
    def _causal_class(self) -> str | None:
        """The language model's class, if an embedder was saved as the one without a head."""
        from transformers.models.auto import modeling_auto as names

        kind = self._config_file.get("model_type", "")
        is_bare = self._config_file.get("architectures") == [names.MODEL_MAPPING_NAMES.get(kind)]
        causal = names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
        return causal if is_bare and self.sentence_folder else None

    @property
    def is_language_model(self) -> bool:
        """Whether Transformers has it, as a class that generates."""
        return hasattr(self._skeleton, "generate")

    @property
    def has_bare_names(self) -> bool:
        """Whether it is an embedder whose tensors' names lack `bare_prefix`."""
        if not (self.sentence_folder and self.is_language_model):
            return False
        model: Any = self._skeleton
        names = {module: name for name, module in model.base_model.named_modules()}
        try:
            return f"{names.get(model.get_input_embeddings())}.weight" in self._files
        except OSError:
            return bool(self._causal_class)

    @property
    def bare_prefix(self) -> str:
        """The name under which the language model holds the model without a head."""
        return str(getattr(self._skeleton, "base_model_prefix", "model"))

    def settings(self, file: str) -> dict[str, Any]:
        """One of its JSON files. Empty if it has none of that name."""
        try:
            return dict(json.loads(self._fetch(file).read_bytes()))
        except (OSError, ValueError):
            return {}

    @property
    def bitsandbytes_layers(self) -> dict[str, bool]:
        """Each stored `weight`, and whether bitsandbytes' scales lie beside it.

        Empty if the model has no safetensors files.
        """
        try:
            keys = self._files
        except OSError:
            return {}
        return {
            key: f"{key}.absmax" in keys or f"{key.removesuffix('weight')}SCB" in keys
            for key in keys
            if key.endswith(".weight")
        }

    def weight(self, module: str, parameter: str = "weight") -> torch.Tensor:
        with self._open(module, parameter) as stored:
            tensor: torch.Tensor = stored[:].float()
        is_turned = module in self.modules and _is_turned(self._skeleton.get_submodule(module))
        return tensor.t() if is_turned else tensor

    def rows(self, module: str, indices: Sequence[int]) -> torch.Tensor:
        with self._open(module) as stored:
            return torch.cat([stored[index : index + 1] for index in indices]).float()

    @cached_property
    def _skeleton(self) -> torch.nn.Module:
        try:
            settings = deepcopy(self.saved_config)
            # `AutoConfig` would give vLLM's own class for some models.
            model_class = transformers_class(settings["architectures"][0])
            with torch.device("meta"):
                model: torch.nn.Module = model_class(model_class.config_class.from_dict(settings))
                return model
        except Exception:  # vLLM serves models that Transformers does not have.
            logger.debug("Transformers cannot build %s", self.source, exc_info=True)
            return torch.nn.Module()

    @cached_property
    def _files(self) -> dict[str, str]:
        """The file that holds each tensor."""
        try:
            files: dict[str, str] = json.loads(self._fetch(_INDEX).read_bytes())["weight_map"]
            return files
        except OSError:
            with safe_open(self._fetch(_WEIGHTS), "pt") as opened:
                return dict.fromkeys(opened.keys(), _WEIGHTS)

    @cached_property
    def _fetch(self) -> Callable[[str], Path]:
        """Each file once, since a Hub model's look-up is a request."""
        from transformers.utils.hub import cached_file

        where = {"revision": self.revision, "cache_dir": self.cache_dir}
        return cache(lambda name: Path(str(cached_file(self.source, name, **where))))

    def _open(self, module: str, parameter: str = "weight") -> AbstractContextManager[Any]:
        if self.is_quantised_on_load and parameter == "weight" and self._is_inner_layer(module):
            raise AdapterError(
                f"it needs the base model's {quote(f'{module}.weight')}, which is quantised as it "
                "loads; restart without --quantization"
            )
        owner = self.tied.get(module, module) if parameter == "weight" else module
        return self._open_stored(f"{owner}.{parameter}")

    def _is_inner_layer(self, module: str) -> bool:
        return module in self.modules and bare(module) not in ("embed_tokens", "lm_head")

    @contextmanager
    def _open_stored(self, name: str) -> Iterator[Any]:
        needs = f"it needs the base model's {quote(name)}"
        try:
            # A file's names may be nested differently from the modules'.
            keys = (
                [name] if name in self._files else [k for k in self._files if bare(k) == bare(name)]
            )
            keys = keys or [key for key in self._files if self._loaded_as(key) == (name, None)]
            if len(keys) != 1:
                raise AdapterError(f"{needs}, which its files do not have; {_REMEDY}")
            with safe_open(self._fetch(self._files[keys[0]]), "pt") as opened:
                stored = opened.get_slice(keys[0])
                if stored.get_dtype() not in _PLAIN_DTYPES:
                    raise AdapterError(f"{needs}, which is quantised; {_REMEDY}")
                note_read(self._fetch(self._files[keys[0]]))
                yield stored
        except OSError as error:
            raise AdapterError(f"{needs}, which cannot be read; {_REMEDY}") from error


def transformers_class(architecture: str) -> Any:
    """None if Transformers lacks it. Some configs spell the name with other capitals."""
    import transformers

    names = (name for name in dir(transformers) if name.lower() == architecture.lower())
    return getattr(transformers, architecture, None) or getattr(transformers, next(names, ""), None)


def _is_turned(module: torch.nn.Module) -> bool:
    """GPT-2's linear layers keep their weight as `[inputs, outputs]`."""
    return type(module).__name__ == "Conv1D"


# Other names of the input embedding and of the output head. The last is Tinker's.
USUAL_NAMES = {
    "wte": "embed_tokens",
    "word_embeddings": "embed_tokens",
    "embeddings": "embed_tokens",
    "embed_in": "embed_tokens",
    "embed_out": "lm_head",
    "unembed_tokens": "lm_head",
}
# What PEFT, torch.compile, DDP, FSDP and multimodal classes put around a language model.
_WRAPPERS = {
    "base_model",
    "model",
    "language_model",
    "transformer",
    "backbone",
    "decoder",
    "gpt_neox",
    "module",
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
}


def bare(name: str) -> str:
    """A module's or tensor's usual name, without the parts that only wrap."""
    parts = (part for part in name.split(".") if part not in _WRAPPERS)
    return ".".join(USUAL_NAMES.get(part, part) for part in parts)
