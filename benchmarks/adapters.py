"""The benchmark's adapters, with random weights: PEFT folders, and stores that hold many."""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import peft
import torch
import transformers
from safetensors.torch import load_file

from adapter_commons.catalog.records import Origin
from adapter_commons.identity.base_model import BaseModel, CacheShape
from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.store.folder import open_store
from adapter_server.kinds import read_adapter
from tests.support.activated import INVOCATION
from tests.support.models import SMOLLM
from tests.support.server import ROOT
from tests.support.zoo import Zoo

WORK = ROOT / ".bench"
PREFIX_TOKENS = 2048
# How many of each family the servers hold, unless a case says otherwise.
FEW = 8
_LORAS = {"lora": {}, "dora": {"use_dora": True}, "headed": {"modules_to_save": ["lm_head"]}}
_LORAS["rank64"] = {"r": 64}
# PEFT's defaults.
_LORAS["qv"] = {"r": 8, "target_modules": ["q_proj", "v_proj"]}
# No prompt of a `Workload` has these tokens.
_LORAS["activated"] = {"alora_invocation_tokens": INVOCATION}


def names(family: str, count: int = FEW) -> list[str]:
    return [f"{family}-{number}" for number in range(count)]


def home(model: str) -> Path:
    return WORK if model == SMOLLM else WORK / f"for-{Path(model).name}"


def folder(name: str, model: str = SMOLLM) -> Path:
    """Such as `lora-3` or `soft100-3`, saved by PEFT on first use."""
    zoo, family = Zoo(model, home(model) / "adapters"), name.partition("-")[0]
    if not (zoo.folder / name / "adapter_config.json").exists():
        if family in _LORAS:
            config = peft.LoraConfig(**{"r": 16, "target_modules": "all-linear"} | _LORAS[family])
            zoo.add(name, config, noise=0.01)
        elif family == "prefix":
            zoo.add_prefix(name, PREFIX_TOKENS)
        else:
            zoo.save_prompt(name, int(family.removeprefix("soft")))
    return zoo.folder / name


def soft_rows(name: str) -> torch.Tensor:
    return load_file(folder(name) / "adapter_model.safetensors")["prompt_embeddings"]


def store(prefix: str = "", model: str = SMOLLM, /, **counts: int) -> Path:
    """A store with that many adapters of each family, built on first use."""
    path = home(model) / prefix / "-".join(f"{count}x{family}" for family, count in counts.items())
    if not (path / ".complete").exists():
        shutil.rmtree(path, ignore_errors=True)
        with open_store(path, model, 1) as opened:
            for family, count in counts.items():
                first = read_adapter(folder(f"{family}-0", model), base_model(model))
                for number, name in enumerate(names(family, count)):
                    # Another digest, and so another adapter for every cache.
                    tensors = {key: t * (1 + number / 2**15) for key, t in first.tensors.items()}
                    with opened.store.put(replace(first, tensors=tensors)) as stored:
                        opened.catalog.add(prefix + name, stored, Origin.API)
        (path / ".complete").touch()
    # Or a server would preload what an earlier run has used.
    with (
        closing(sqlite3.connect(path / "catalog.sqlite")) as db,
        suppress(sqlite3.OperationalError),
    ):
        db.executescript("DELETE FROM usage")
    return path


def remove_packed_copies(path: Path) -> None:
    for file in path.glob("adapters/*/packed-*"):
        file.unlink()


@contextmanager
def scratch_copy(path: Path) -> Iterator[Path]:
    """Of a store, for a run that changes its catalog. The adapters' files are linked."""
    with TemporaryDirectory(dir=WORK) as scratch:
        copy = shutil.copytree(path, Path(scratch, "store"), ignore=lambda *_: ["adapters"])
        shutil.copytree(path / "adapters", copy / "adapters", copy_function=os.link)
        yield copy


def base_model(model: str = SMOLLM) -> BaseModel:
    config = transformers.AutoConfig.from_pretrained(model)
    cache = CacheShape(config.num_hidden_layers, config.num_key_value_heads, config.head_dim)
    width, context = config.hidden_size, config.max_position_embeddings
    facts = (width, torch.bfloat16, context, cache, config.vocab_size)
    return BaseModel(Checkpoint(model), (), "llama", *facts)
