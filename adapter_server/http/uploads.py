"""Turns a multipart upload into an adapter folder."""

import asyncio
import shutil
from pathlib import Path, PureWindowsPath

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request

from adapter_commons.errors import AdapterError, RequestError
from adapter_commons.peft_layout import CONFIG_FILE, WEIGHTS_FILE, check_size

MAX_PARTS = 32
_FILES = (CONFIG_FILE, WEIGHTS_FILE)


async def receive_upload(request: Request, folder: Path, max_adapter_bytes: int) -> None:
    """Parts are known by their file name, whatever their field's. Other files are ignored."""
    try:
        async with request.form(max_files=MAX_PARTS, max_fields=MAX_PARTS) as form:
            parts = [part for _, part in form.multi_items() if isinstance(part, UploadFile)]
            for name in _FILES:
                # This path type splits at both kinds of slash.
                given = [
                    part for part in parts if PureWindowsPath(part.filename or "").name == name
                ]
                if len(given) != 1:
                    raise AdapterError(
                        f"the upload has {len(given)} files named {name}; send {CONFIG_FILE} and "
                        f"{WEIGHTS_FILE} once each. Uploads take safetensors only, so save a .bin "
                        "adapter again with PEFT"
                    )
                check_size(name, given[0].size or 0, max_adapter_bytes)
                await asyncio.to_thread(_copy, given[0], folder / name)
    except HTTPException as error:
        raise RequestError(f"the upload is malformed ({error.detail}); send it again") from error


def _copy(part: UploadFile, file: Path) -> None:
    with file.open("wb") as target:
        shutil.copyfileobj(part.file, target)
