"""Decides which files belong to an adapter. Every kind of source follows these rules.

PEFT saves an adapter that is not named "default" into a subfolder. It puts its model card into the
folder above, and a trainer puts its tokenizer, its template and its arguments there too.
"""

import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from adapter_commons.errors import AdapterError, quote
from adapter_commons.sources import peft_layout as layout

CARD_FILE, ARGUMENTS_FILE = "README.md", "training_args.bin"
# One of these lies at the top of each save.
SAVE_MARKS = (CARD_FILE, ARGUMENTS_FILE)
SHARED_FILES = (*layout.TEMPLATE_FILES, *layout.TOKENIZER_FILES, *layout.NOTE_FILES)
# Weights that some trainers save beside an adapter, for a source that cannot be listed.
USUAL_OTHER_WEIGHTS = (
    *("non_lora_trainables.bin", "mm_projector.bin", "trainable_params.bin"),
    *("pytorch_model.bin", "model.safetensors", "vit.safetensors"),
)
# A tokenizer's files come from one folder, since two tokenizers must never be mixed.
_TOKENIZER = (layout.TOKENIZER_CONFIG_FILE, *layout.VOCABULARY_FILES, *layout.ADDED_TOKEN_FILES)
_TEMPLATES = (layout.TEMPLATE_FILE, layout.TOOL_TEMPLATE_FILE)
_WEIGHTS = re.compile(r"\w[\w.-]{0,99}\.(safetensors|bin|pt|pth|ckpt)", re.ASCII)
_TRAINING_STATE = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state|random_st|_fsdp")
# MLX-LM keeps the weights of earlier steps beside the newest.
_MLX_CHECKPOINT = re.compile(r"\d+_adapters\.safetensors")
_MAX_OTHER_WEIGHTS = 8
_CARD_BYTES = 2**12


def read_among(names: Collection[str]) -> list[str]:
    """Those files of the adapter's own folder whose content is read."""
    unread = set() if layout.is_mlx(names) else {layout.MLX_WEIGHTS_FILE}
    if layout.WEIGHTS_FILE in names:
        unread.add(layout.PICKLED_WEIGHTS_FILE)
    if not any(name in names for name in layout.VALUE_HEAD_FILES):
        unread.add(layout.TRAINER_STATE_FILE)
    known = [name for name in layout.ADAPTER_FILES if name in names and name not in unread]
    return known + ([] if layout.WEIGHTS_FILE in names else layout.shards_among(names))


def other_weights(names: Collection[str]) -> list[str]:
    """Files of weights that are not applied. Only their names travel, so that they can be named."""
    found = [
        name
        for name in names
        if _WEIGHTS.fullmatch(name) and not _TRAINING_STATE.search(name)
        if name not in layout.ADAPTER_FILES and not layout.shards_among([name])
        if not _MLX_CHECKPOINT.fullmatch(name)
    ]
    if layout.MLX_WEIGHTS_FILE in names and not layout.is_mlx(names):
        found.append(layout.MLX_WEIGHTS_FILE)
    return sorted(found)[:_MAX_OTHER_WEIGHTS]


def wanted_from_above(own: Collection[str]) -> list[str]:
    """What a folder with the files `own` takes from the save that it is a part of."""
    if layout.CONFIG_FILE not in own or any(name in own for name in SAVE_MARKS):
        return []
    covered = set(own)
    if covered.intersection(_TOKENIZER):
        covered.update(_TOKENIZER, _TEMPLATES)
    if covered.intersection(_TEMPLATES):
        covered.update(_TEMPLATES)
    return [name for name in (*SHARED_FILES, layout.MODULES_FILE) if name not in covered]


def check_above(found: Collection[str], subfolder: str) -> None:
    """`found` are those of `wanted_from_above` that are there."""
    if layout.MODULES_FILE in found:
        raise AdapterError(
            f"sentence-transformers saved it, but its adapter lies in {quote(subfolder)}; move "
            f"that subfolder's files up, beside {layout.MODULES_FILE}"
        )


def is_peft_card(file: Path) -> bool:
    if not os.path.isfile(file):  # noqa: PTH113 (never raises)
        return False
    with file.open("rb") as stream:
        return bool(re.search(rb"(?m)^library_name: *peft\b", stream.read(_CARD_BYTES)))


def adapter_files(source: Path) -> dict[str, Path]:
    """Each file of the adapter in `source`, by the name that it would have in a single folder.

    The folder above the adapter's counts if it is `source`, or if PEFT or a trainer saved into it.
    """
    folder = layout.locate(source)
    listed = {file.name for file in folder.glob("*")} | {*layout.NESTED_FILES}
    candidates = listed.intersection((*layout.ADAPTER_FILES, *SAVE_MARKS))
    candidates.update(layout.shards_among(listed), other_weights(listed))
    own = {name for name in candidates if (folder / name).is_file()}
    files = {name: folder / name for name in (*read_among(own), *other_weights(own))}
    # A link to the adapter's folder may lie anywhere.
    above = source if folder != source else Path(os.path.realpath(folder)).parent
    wanted = wanted_from_above(own)
    if wanted and (folder != source or is_top_of_a_save(above)):
        check_above(found := [name for name in wanted if (above / name).is_file()], folder.name)
        files |= {name: above / name for name in found}
    return files


def template_settings(file: Path) -> bytes:
    """What is read of a trainer's arguments. The others may hold its token for the Hub."""
    try:
        given = json.loads(file.read_bytes())
        return json.dumps({key: given[key] for key in layout.SWIFT_KEYS if key in given}).encode()
    except (ValueError, TypeError, RecursionError):
        return b""


def is_top_of_a_save(folder: Path) -> bool:
    has_arguments = os.path.isfile(folder / ARGUMENTS_FILE)  # noqa: PTH113 (never raises)
    return has_arguments or is_peft_card(folder / CARD_FILE)


@contextmanager
def gathered(source: Path) -> Iterator[Path]:
    """One folder with all files of the adapter: its own, or a temporary one of links."""
    folder, files = layout.locate(source), adapter_files(source)
    if all(file == folder / name for name, file in files.items()):
        yield folder
        return
    with TemporaryDirectory() as scratch:
        links = Path(scratch, folder.resolve().name)
        for name, file in files.items():
            (links / name).parent.mkdir(parents=True, exist_ok=True)
            (links / name).symlink_to(file.absolute())
        yield links
