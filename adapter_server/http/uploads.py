"""Turns a multipart upload into an adapter folder."""

import asyncio
import shutil
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from pydantic import ValidationError
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request

from adapter_commons.errors import AdapterError, RequestError, first_complaint, quote
from adapter_commons.sources import peft_layout as layout
from adapter_commons.sources.companions import other_weights, read_among
from adapter_server.http.admin_bodies import UploadFields

MAX_PARTS = 32
_PICKLES = "Uploads take safetensors only, so save a .bin adapter again with PEFT"


async def receive_upload(
    request: Request, folder: Path, max_adapter_bytes: int
) -> tuple[UploadFields, list[str]]:
    """Returns the options, and the names of the fields that are none.

    Files are known by their name, whatever their field's. Of other weights only the name is kept.
    """
    try:
        async with request.form(max_files=MAX_PARTS, max_fields=MAX_PARTS) as form:
            parts = [part for _, part in form.multi_items() if isinstance(part, UploadFile)]
            await asyncio.to_thread(_save, parts, folder, max_adapter_bytes)
            fields: dict[str, object] = {name: value for name, value in form.items() if value}
            check_staging_is_clear(name for name in form if name != "activate" or not form[name])
            if len(labels := form.getlist("label_names")) > 1:
                fields["label_names"] = labels
            options = UploadFields.model_validate(fields)
            texts = {name for name, value in form.multi_items() if isinstance(value, str)}
            return options, sorted(texts - UploadFields.model_fields.keys())
    except HTTPException as error:
        raise RequestError(f"the upload is malformed ({error.detail}); send it again") from error
    except ValidationError as error:
        raise RequestError(
            f"a field is not valid ({first_complaint(error)}); correct it"
        ) from error


def check_staging_is_clear(unused: Iterable[str]) -> None:
    """Ignoring one of these would send a version live that was meant to be staged."""
    for name in unused:
        if name.lower() in ("activate", "stage", "staged"):
            raise RequestError(
                f"{quote(name)} has no effect like this; to stage, send activate=false in the body"
            )


def _save(parts: list[UploadFile], folder: Path, max_adapter_bytes: int) -> None:
    given: dict[str, list[UploadFile]] = {}
    for part in parts:
        # This path type splits at both kinds of slash.
        name = PureWindowsPath(part.filename or "").name
        is_for_tools = name == Path(layout.TOOL_TEMPLATE_FILE).name
        given.setdefault(layout.TOOL_TEMPLATE_FILE if is_for_tools else name, []).append(part)
    layout.check_not_mlx(given)
    if layout.CONFIG_FILE not in given:
        layout.check_not_whole_model(given)
    if layout.PICKLED_VALUE_HEAD_FILE in given and layout.VALUE_HEAD_FILE not in given:
        raise AdapterError(
            f"the upload has {layout.PICKLED_VALUE_HEAD_FILE}, but uploads take safetensors only; "
            f"convert it to {layout.VALUE_HEAD_FILE}"
        )
    read = read_among(given)
    weights = layout.shards_among(read) or [layout.WEIGHTS_FILE]
    names = [layout.CONFIG_FILE, *weights, *(n for n in layout.COMPANION_FILES if n in read)]
    for name in names:
        if (count := len(given.get(name, ()))) != 1:
            raise AdapterError(
                f"the upload has {count} files named {name}; send {layout.CONFIG_FILE} and "
                f"{layout.WEIGHTS_FILE} once each. {_PICKLES}"
            )
    layout.check_sizes({name: given[name][0].size or 0 for name in names}, max_adapter_bytes)
    for name in names:
        _copy(given[name][0], folder / name)
    for name in other_weights(given):
        (folder / name).touch()


def _copy(part: UploadFile, file: Path) -> None:
    file.parent.mkdir(exist_ok=True)
    with file.open("wb") as target:
        shutil.copyfileobj(part.file, target)
