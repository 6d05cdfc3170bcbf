"""A fingerprint of the base model's weights that is quick to take, even of a very large model.

It is made of the tensors' names, shapes and values, so files, shards and times play no part.
Catalogs record it, so it must stay the same in later releases.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from math import prod
from pathlib import Path

import torch

from adapter_commons.identity.adapter import UNKNOWN

# Each layout is an index of shards, or else one file. The second is Mistral's own.
LAYOUTS = ("model.safetensors", "consolidated.safetensors")
INDEX = ".index.json"
_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
# A tensor with more values than `_WHOLE` is sampled in windows, which are spread evenly over it.
_WHOLE, _WINDOW, _WINDOWS, _EXPERT_WINDOWS = 2**17, 2**11, 16, 2
# An edit may change one token's row alone, so the first values of every such row count.
_ROW_START, _CHUNK = 16, 2**20
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|embed_in|(word_|tok_)?embeddings?)\.weight$")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|^output)\.weight$")
# Releases of Transformers differ in whether they save these, and in how they nest the modules.
_BUFFER = re.compile(r"(inv_freq|position_ids|\.(attn|attention)\.(masked_)?bias)$")
_WRAPPERS = ("model", "language_model", "transformer")
_THREADS = 8

Stamps = Mapping[Path, tuple[int, int, int]]


@dataclass(frozen=True)
class Weights:
    fingerprint: str = UNKNOWN
    # Of the files that it was taken from.
    stamps: Stamps = field(default_factory=dict)
    is_quantised_on_load: bool = False

    @property
    def in_engine(self) -> str:
        """The fingerprint of the weights that the engine computes with."""
        if not self.is_quantised_on_load or self.fingerprint == UNKNOWN:
            return self.fingerprint
        return hashlib.sha256(f"{self.fingerprint} in nf4".encode()).hexdigest()[:32]


@dataclass(frozen=True)
class _Tensor:
    name: str
    file: Path
    dtype: str
    shape: list[int]
    start: int
    size_bytes: int


def measure_weights(folder: Path) -> Weights:
    """The fingerprint is `UNKNOWN` unless `folder` has all of a model's safetensors files."""
    stamps = stamp_weights(folder)
    try:
        tensors = [tensor for file in stamps for tensor in _tensors_in(file)]
        with ThreadPoolExecutor(_THREADS) as threads:
            marks = set(zip((t.name for t in tensors), threads.map(_mark, tensors), strict=True))
    except (OSError, ValueError, KeyError):
        return Weights()
    # A tied head may or may not have been saved.
    embeddings = {mark for name, mark in marks if _EMBEDDING.search(name)}
    own = [(n, mark) for n, mark in sorted(marks) if not (_HEAD.search(n) and mark in embeddings)]
    fingerprint = hashlib.sha256(json.dumps(own).encode()).hexdigest()[:32]
    return Weights(fingerprint, stamps) if own else Weights()


def stamp_weights(folder: Path) -> Stamps:
    """They change whenever the weights' files do. Empty if some of those are missing."""
    # Of a Hub model that has both layouts, vLLM downloads only Mistral's, and readers the other.
    for layout in reversed(LAYOUTS) if folder.parent.name == "snapshots" else LAYOUTS:
        with suppress(OSError, ValueError, KeyError):
            names, index = {layout}, folder / (layout + INDEX)
            if index.exists():
                names = set(json.loads(index.read_bytes())["weight_map"].values())
            stats = {folder / name: (folder / name).stat() for name in names}
            return {file: (s.st_ino, s.st_size, s.st_mtime_ns) for file, s in stats.items()}
    return {}


def _tensors_in(file: Path) -> Iterator[_Tensor]:
    with file.open("rb") as stream:
        length = min(int.from_bytes(stream.read(8), "little"), file.stat().st_size)
        header = json.loads(stream.read(length))
    for key, fields in header.items():
        if key != "__metadata__" and not _BUFFER.search(key):
            name = ".".join(part for part in key.split(".") if part not in _WRAPPERS)
            (start, end), facts = fields["data_offsets"], (fields["dtype"], fields["shape"])
            yield _Tensor(name, file, *facts, 8 + length + start, end - start)


def _mark(tensor: _Tensor) -> str:
    """Floats count as float32, so a copy in a wider type has the same mark."""
    dtype = _FLOATS.get(tensor.dtype, torch.uint8)
    kind = "float" if tensor.dtype in _FLOATS else tensor.dtype
    mark = hashlib.sha256(f"{kind} {tensor.shape}".encode())
    count = tensor.size_bytes // dtype.itemsize
    with tensor.file.open("rb", buffering=0) as stream:

        def read(first: int, values: int) -> torch.Tensor:
            content = bytearray(min(values, count - first) * dtype.itemsize)
            place = tensor.start + first * dtype.itemsize
            if os.preadv(stream.fileno(), [content], place) < len(content):
                raise ValueError(f"{tensor.file} is cut short")
            return torch.frombuffer(content, dtype=dtype)

        def add(values: torch.Tensor) -> None:
            mark.update(values.float().contiguous().numpy().tobytes())

        if count <= _WHOLE:
            if count:
                add(read(0, count))
            return mark.hexdigest()
        windows = _EXPERT_WINDOWS if re.search(r"experts\.\d", tensor.name) else _WINDOWS
        for number in range(windows):
            add(read((count - _WINDOW) * number // (windows - 1), _WINDOW))
        is_by_token = _EMBEDDING.search(tensor.name) or _HEAD.search(tensor.name)
        if is_by_token and count == prod(tensor.shape):
            width = tensor.shape[-1]
            step = max(_CHUNK // width, 1) * width
            for first in range(0, count, step):
                add(read(first, step).view(-1, width)[:, :_ROW_START])
    return mark.hexdigest()
