"""PEFT's answers: float32, a batch of one, no padding. It shares no code with the readers."""

import json
import re
from collections.abc import Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from peft.tuners.lora.variants import calculate_alora_offsets
from safetensors.torch import load_file, save_file

from adapter_commons.errors import RefusalError, quote
from adapter_commons.identity.options import Options
from adapter_server.proof.miniature import plain_kernels


class Reference:
    def __init__(
        self, source: str, folders: Sequence[Path], labels: int, *, pools: bool = False
    ) -> None:
        """In the class that `folders` were trained on. With `labels`, that is a classifier."""
        # It has the files that were saved beside a classifier.
        self._folder = folders[0]
        self._value_head = _value_head(self._folder) if labels else {}
        labels = 0 if self._value_head else labels
        options = {"num_labels": labels} if labels else {}
        try:
            config = transformers.AutoConfig.from_pretrained(source)
            is_bare = pools and _is_headless(config, self._folder)
            auto = transformers.AutoModel if is_bare else _auto_class(config, folders, labels)
            self._model: Any = auto.from_pretrained(
                source, dtype=torch.float32, **plain_kernels(config), **options
            )
        except (OSError, ValueError) as error:
            raise unknown_base(source, error) from error
        self._arguments: dict[str, Any] = {}
        self._base_pad = getattr(self._model.config.get_text_config(), "pad_token_id", None)

    def adapt(
        self, folders: Sequence[Path], options: Options, weights: Sequence[float] = ()
    ) -> None:
        """For a pair the LoRA is merged first: nested, PEFT would drop the prompt adapter.

        The `weights` of a mix are in the order of its LoRAs' folders.
        """
        try:
            configs = {folder: read_config(folder) for folder in folders}
            usual = len(self._model.get_input_embeddings().weight)
            sizes = {_vocabulary(folder, configs[folder], usual) for folder in folders}
            for size in sizes - {usual}:
                self._model.resize_token_embeddings(size, mean_resizing=False)
            ordered = sorted(folders, key=lambda folder: configs[folder].is_prompt_learning)
            for folder, weight in zip(ordered, chain(weights, repeat(1)), strict=False):
                if isinstance(self._model, peft.PeftModel):
                    self._model = _merged(self._model)
                self._model = peft.PeftModel.from_pretrained(
                    self._model, folder, config=configs[folder], torch_device="cpu"
                )
                if weight != 1:
                    _weigh(self._model, weight)
        except (OSError, ValueError, RuntimeError, KeyError) as error:
            raise RefusalError(
                f"PEFT cannot load the source on this base model ({quote(str(error))}); check "
                "--source and --model"
            ) from error
        self._model.float().eval()
        config = self._model.active_peft_config
        if config.peft_type == "MULTITASK_PROMPT_TUNING":
            task = 0 if options.task is None and config.num_tasks == 1 else options.task
            if task not in range(config.num_tasks):
                raise RefusalError(f"the source holds {config.num_tasks} tasks; give one as --task")
            self._arguments["task_ids"] = torch.tensor([task])
        if options.scale and config.is_prompt_learning:
            self._model.prompt_encoder["default"].embedding.weight.data.mul_(options.scale)

    @property
    def end_tokens(self) -> Any:
        """As the base model's generation settings give them."""
        return self._model.generation_config.eos_token_id

    @torch.no_grad()
    def logprobs(self, tokens: Sequence[int], generated: int = 0, **image: Any) -> torch.Tensor:
        """`[len(tokens), vocabulary]`: row i is the distribution of the token after the i-th."""
        ids, arguments = torch.tensor([tokens]), self._arguments | image
        # As in `generate`, only the prompt can invoke an activated LoRA.
        configs = getattr(self._model, "peft_config", {})
        if generated and getattr(configs.get("default"), "alora_invocation_tokens", None):
            (offset,) = calculate_alora_offsets(configs, "default", ids[:, :-generated])
            arguments["alora_offsets"] = [offset and offset + generated]
        output = self._model(input_ids=ids, labels=None, **arguments)
        rows: torch.Tensor = output.logits[0, -len(tokens) :].log_softmax(-1)
        return rows

    @torch.no_grad()
    def hidden_states(self, tokens: Sequence[int]) -> torch.Tensor:
        """`[len(tokens), width]`, after the last norm."""
        ids = torch.tensor([tokens])
        output = self._model(input_ids=ids, output_hidden_states=True, **self._arguments)
        rows: torch.Tensor = output.hidden_states[-1][0, -len(tokens) :]
        return rows

    def drop_adapter(self) -> None:
        if not self._model.active_peft_config.is_prompt_learning:
            self._model.base_model.disable_adapter_layers()
        self._model, self._arguments = self._model.get_base_model(), {}

    @torch.no_grad()
    def class_logits(self, tokens: Sequence[int], pad: int | None) -> torch.Tensor:
        """`pad` is the padding token of the saved tokenizer, which training gives to the model."""
        if head := self._value_head:
            output = self._model(input_ids=torch.tensor([tokens]), output_hidden_states=True)
            weight, bias = head["v_head.summary.weight"], head.get("v_head.summary.bias")
            return torch.nn.functional.linear(output.hidden_states[-1][0, -1], weight, bias)
        config = self._model.config.get_text_config()
        config.pad_token_id = _pad_token(self._folder, pad, self._base_pad)
        logits: torch.Tensor = self._model(
            input_ids=torch.tensor([tokens]), **self._arguments
        ).logits
        return logits[0]


def unknown_base(source: str, error: Exception) -> RefusalError:
    return RefusalError(
        f"Transformers cannot load the base model {quote(source)} ({type(error).__name__}); "
        "give --model"
    )


def without_shards(folder: Path, scratch: Path) -> Path:
    """PEFT reads only one file of weights, so shards are joined in the new folder `scratch`."""
    shards = sorted(folder.glob("adapter_model-*-of-*.safetensors"))
    if not shards or (folder / "adapter_model.safetensors").is_file():
        return folder
    scratch.mkdir()
    for file in set(folder.iterdir()).difference(shards):
        (scratch / file.name).symlink_to(file.absolute())
    tensors = {key: tensor for shard in shards for key, tensor in load_file(shard).items()}
    save_file(tensors, scratch / "adapter_model.safetensors")
    return scratch


def _value_head(folder: Path) -> dict[str, torch.Tensor]:
    """Empty unless a causal adapter has one beside it."""
    saved: dict[str, torch.Tensor] = {}
    if (file := folder / "value_head.safetensors").is_file():
        saved = load_file(file)
    elif (file := folder / "value_head.bin").is_file():
        saved = torch.load(file, map_location="cpu", weights_only=True)
    is_causal = read_config(folder).task_type != "SEQ_CLS"
    return {key: tensor.float() for key, tensor in saved.items() if is_causal}


def _pad_token(folder: Path, of_tokenizer: int | None, of_base: int | None) -> int | None:
    def saved(name: str) -> dict[str, Any]:
        return dict(json.loads((folder / name).read_bytes())) if (folder / name).is_file() else {}

    config = saved("config.json")
    changed = (config.get("text_config") or config).get("pad_token_id")
    choices = (None if changed == of_base else changed, of_tokenizer, of_base)
    trained = next((token for token in choices if token is not None), None)
    token: int | None = saved("adapter_server.json").get("pad_token_id", trained)
    return token


def _is_headless(config: Any, folder: Path) -> bool:
    """Whether an embedder was trained on the model without its head, whose names are shorter."""
    start = f"base_model.model.{transformers.MODEL_MAPPING[type(config)].base_model_prefix}."
    keys = peft.load_peft_weights(str(folder), device="cpu")
    is_causal = read_config(folder).task_type == "CAUSAL_LM"
    return not is_causal and not any(key.startswith(start) for key in keys)


def _auto_class(config: Any, folders: Sequence[Path], labels: int) -> Any:
    """Some models that take images, such as Qwen3.5, also have a class for text alone."""
    if labels:
        return transformers.AutoModelForSequenceClassification
    if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForCausalLM
    keys = (key for folder in folders for key in peft.load_peft_weights(str(folder), device="cpu"))
    is_wrapped = any(".language_model." in key for key in keys)
    if is_wrapped or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def read_config(folder: Path) -> Any:
    try:
        config: Any = peft.PeftConfig.from_pretrained(str(folder))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RefusalError(
            f"PEFT cannot read the config in {quote(folder.name)} ({quote(str(error))}); give a "
            "folder that it saved"
        ) from error
    if config.peft_type == "MULTITASK_PROMPT_TUNING":
        # With the saved setting, PEFT would open the file that training started from.
        config.prompt_tuning_init = "RANDOM"
    config.inference_mode = True
    return config


def _vocabulary(folder: Path, config: Any, usual: int) -> int:
    """PEFT wants a model that was resized as in training. Only the saved rows tell that size."""
    tensors = peft.load_peft_weights(str(folder), device="cpu")
    whole = re.compile(
        r".*\.(embed_tokens|wte|word_embeddings|lm_head)\.(token_adapter\.)?(base_layer\.)?weight"
    )
    if sizes := [len(tensor) for key, tensor in tensors.items() if whole.fullmatch(key)]:
        return sizes[0]
    ids = getattr(config, "trainable_token_indices", None) or getattr(config, "token_indices", [])
    lists = ids.values() if isinstance(ids, dict) else [ids]
    return max([usual, *(int(at) + 1 for each in lists for at in each)])


def _weigh(model: Any, weight: float) -> None:
    config = model.active_peft_config
    if config.peft_type != "LORA" or str(config.init_lora_weights).lower() in ("pissa", "olora"):
        raise RefusalError(
            "PEFT can weigh only a LoRA that was saved as one; verify each part alone"
        )
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.set_scale("default", weight)


def _merged(model: Any) -> Any:
    """A change to the embedding must not reach a tied head by the way."""
    for name in ("get_input_embeddings", "get_output_embeddings"):
        for module in getattr(model, name)().modules():
            if "weight" in module._parameters:
                module.weight = torch.nn.Parameter(module.weight.detach().clone())
    return model.merge_and_unload()
