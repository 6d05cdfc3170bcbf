"""The embedders, the texts and the engines that `embed.py` compares."""

import base64
import json
import random
import re
import shutil
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer

from benchmarks.adapters import WORK
from benchmarks.servers import Ours, Stock
from tests.support.embedders import sentence_model
from tests.support.models import SMOLLM

# Each has an embedder's name and its texts.
Batches = Sequence[tuple[str, list[str]]]
Side = Callable[[Batches], torch.Tensor]
_WEIGHTS = "adapter_model.safetensors"
_STOCK_MODES = {"lasttoken": "LAST", "mean": "MEAN"}


def new_texts(count: int, tokens: int) -> list[str]:
    return [" ".join(random.choices(_words(), k=tokens)) for _ in range(count)]


@cache
def _words() -> list[str]:
    """Those that are one token behind a space."""
    vocabulary = transformers.AutoTokenizer.from_pretrained(SMOLLM).get_vocab()
    return [token[1:] for token in vocabulary if re.fullmatch("Ġ[a-z]{3,}", token)]


def folder(name: str) -> Path:
    """Such as `mean-3`, saved on first use. It has no template, which stock would not apply."""
    if not ((path := WORK / "adapters" / name) / "modules.json").exists():
        torch.manual_seed(zlib.crc32(name.encode()))
        model = sentence_model(SMOLLM, name.partition("-")[0], chat=False)
        shape = {"r": 16, "lora_alpha": 16, "target_modules": "all-linear"}
        model.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", **shape))
        for key, weight in model.named_parameters():
            if "lora_B" in key:
                torch.nn.init.normal_(weight, std=0.1)
        model.save_pretrained(str(path), create_model_card=False)
    return path


def ours(names: Sequence[str], dtype: str, *others: str) -> Ours:
    return Ours("--dtype", dtype, "--lora-modules", *_given(names), *others)


def stock_loras(names: Sequence[str], dtype: str) -> Stock:
    given = [f"{name}={_with_causal_names(name)}" for name in names]
    loras = ("--enable-lora", "--max-loras", len(names), "--lora-modules", *given)
    return _stock(SMOLLM, names[0], dtype, *loras)


def _with_causal_names(name: str) -> Path:
    """With the tensors named as they were saved, stock vLLM starts and gives wrong vectors."""
    (copy := WORK / "adapters" / f"{name}-renamed").mkdir(exist_ok=True)
    shutil.copy(folder(name) / "adapter_config.json", copy)
    saved = load_file(folder(name) / _WEIGHTS)
    save_file(
        {k.replace(".layers.", ".model.layers."): t for k, t in saved.items()}, copy / _WEIGHTS
    )
    return copy


def stock_merged(name: str, dtype: str) -> Stock:
    """The folder is always the same, so that vLLM finds what it has compiled before."""
    bare = transformers.AutoModel.from_pretrained(SMOLLM, dtype=torch.float32)
    merged = peft.PeftModel.from_pretrained(bare, folder(name)).merge_and_unload()
    merged.to(getattr(torch, dtype)).save_pretrained(path := WORK / "merged")
    transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(path)
    return _stock(str(path), name, dtype, "--served-model-name", name)


def _stock(model: str, name: str, dtype: str, *flags: object) -> Stock:
    """It is spared the prefix cache, which cannot help. Long spins suit its prefills best."""
    pooler = json.dumps({"pooling_type": _STOCK_MODES[name.partition("-")[0]]})
    pooling = ("--runner", "pooling", "--convert", "embed", "--pooler-config", pooler)
    quick = ("--dtype", dtype, "--no-enable-prefix-caching", "--disable-uvicorn-access-log")
    return Stock(*pooling, *quick, *flags, env={"GOMP_SPINCOUNT": "300000"}, model=model)


def _given(names: Sequence[str]) -> list[str]:
    return [f"{name}={folder(name)}" for name in names]


def vectors(server: Ours, name: str, texts: list[str]) -> torch.Tensor:
    """In base64, as OpenAI's client asks for them."""
    reply = server.post("/v1/embeddings", model=name, input=texts, encoding_format="base64")
    rows = b"".join(base64.b64decode(each["embedding"]) for each in reply["data"])
    return torch.frombuffer(bytearray(rows), dtype=torch.float32).view(len(texts), -1)


def over_http(server: Ours, batches: Batches) -> torch.Tensor:
    with server.thawed(), ThreadPoolExecutor(len(batches)) as pool:
        return torch.cat(list(pool.map(lambda batch: vectors(server, *batch), batches)))


def in_process(names: Sequence[str], dtype: str) -> Side:
    """One model of sentence-transformers holds all the adapters, and takes them in turn."""
    options = {"device": "cuda" if torch.cuda.is_available() else "cpu"}
    model = SentenceTransformer(str(folder(names[0])), model_kwargs={"dtype": dtype}, **options)
    model.delete_adapter("default")
    for name in names:
        model.load_adapter(str(folder(name)), adapter_name=name)
    model.to(getattr(torch, dtype))

    def encode(name: str, texts: list[str]) -> torch.Tensor:
        model.set_adapter(name)
        return model.encode(texts, convert_to_tensor=True).float().cpu()

    return lambda batches: torch.cat([encode(*batch) for batch in batches])
