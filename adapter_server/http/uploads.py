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
from adapter_commons.sources.peft_layout import (
    COMPANION_FILES,
    CONFIG_FILE,
    WEIGHTS_FILE,
    check_not_mlx,
    check_size,
)
from adapter_server.http.admin_bodies import UploadFields

MAX_PARTS = 32
_NEEDED = (CONFIG_FILE, WEIGHTS_FILE)


async def receive_upload(
    request: Request, folder: Path, max_adapter_bytes: int
) -> tuple[UploadFields, list[str]]:
    """Returns the options, and the names of the fields that are none.

    Files are known by their name, whatever their field's. Other files are ignored.
    """
    try:
        async with request.form(max_files=MAX_PARTS, max_fields=MAX_PARTS) as form:
            parts = [part for _, part in form.multi_items() if isinstance(part, UploadFile)]
            check_not_mlx([PureWindowsPath(part.filename or "").name for part in parts])
            for name in (*_NEEDED, *COMPANION_FILES):
                if part := _named(parts, name):
                    check_size(name, part.size or 0, max_adapter_bytes)
                    await asyncio.to_thread(_copy, part, folder / name)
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


def _named(parts: list[UploadFile], name: str) -> UploadFile | None:
    # This path type splits at both kinds of slash.
    given = [part for part in parts if PureWindowsPath(part.filename or "").name == Path(name).name]
    if len(given) > 1 or (name in _NEEDED and not given):
        raise AdapterError(
            f"the upload has {len(given)} files named {name}; send {CONFIG_FILE} and "
            f"{WEIGHTS_FILE} once each. Uploads take safetensors only, so save a .bin adapter "
            "again with PEFT"
        )
    return given[0] if given else None


def _copy(part: UploadFile, file: Path) -> None:
    file.parent.mkdir(exist_ok=True)
    with file.open("wb") as target:
        shutil.copyfileobj(part.file, target)
