"""Turns a multipart upload into an adapter folder."""

import asyncio
import re
import shutil
from pathlib import Path, PureWindowsPath

from pydantic import ValidationError
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request

from adapter_commons.errors import AdapterError, FieldError, RequestError, first_complaint, quote
from adapter_commons.sources import peft_layout as layout
from adapter_commons.sources.companions import other_weights, read_among
from adapter_server.http.admin_bodies import UploadFields
from adapter_server.http.body_limit import MAX_SETTINGS_BYTES
from adapter_server.http.body_shape import check_settings_shape

MAX_PARTS = 32
# As sentence-transformers names them.
_MODULE_FOLDER = re.compile(r"\d_[A-Z][A-Za-z]+")
_PICKLES = "Uploads take safetensors only, so save a .bin adapter again with PEFT"


async def receive_upload(request: Request, folder: Path, max_adapter_bytes: int) -> UploadFields:
    """Files are known by their name, whatever their field's. Of other weights only that is kept."""
    bounds = {"max_files": MAX_PARTS, "max_fields": MAX_PARTS, "max_part_size": MAX_SETTINGS_BYTES}
    try:
        async with request.form(**bounds) as form:
            fields = UploadFields.model_validate(_options_in(form))
            _check_file_names(form)
            parts = [part for _, part in form.multi_items() if isinstance(part, UploadFile)]
            await asyncio.to_thread(_save, parts, folder, max_adapter_bytes)
            return fields
    except HTTPException as error:
        raise RequestError(f"the upload is malformed ({error.detail}); send it again") from error
    except ValidationError as error:
        raise FieldError(
            f"a field is not valid ({first_complaint(error)}); correct it", error
        ) from error


def _options_in(form: FormData) -> dict[str, object]:
    """An empty field is an option that is not set, as a browser's form sends it."""
    options: dict[str, object] = {}
    known = UploadFields.model_fields
    for name in form:
        texts = [value for value in form.getlist(name) if isinstance(value, str)]
        if texts and name not in known:
            raise RequestError(
                f"an upload has no form field {quote(name)}; send files, and any of "
                f"{', '.join(known)}. To stage it, send activate=false"
            )
        if name in known and len(texts) < len(form.getlist(name)):
            raise RequestError(f"the form field {name} is a file; send its value as text")
        if texts[1:] and name != "label_names":
            raise RequestError(f"the form field {name} is given twice; give it once")
        if name == "activate" and texts == [""]:
            raise RequestError("activate is empty; to stage, send activate=false")
        for text in texts:
            check_settings_shape(text.encode(errors="surrogatepass"))
        if any(texts):
            options[name] = texts if texts[1:] else texts[0]
    return options


def _check_file_names(form: FormData) -> None:
    """A field that is named after one of an adapter's files must not bring one that goes unread."""
    known = (name for name in layout.ADAPTER_FILES if not _MODULE_FOLDER.match(name))
    read = [Path(name).name for name in known]
    for field, part in form.multi_items():
        meant = [each for each in read if field in (each, Path(each).stem)]
        if not (meant and isinstance(part, UploadFile)):
            continue
        if (name := _file_name(part)) not in (*read, *layout.ADAPTER_FILES):
            raise RequestError(
                f"files are known by their name, and {quote(name)} is none of an adapter's; send "
                f"it with filename={' or '.join(meant)}"
            )


def _file_name(part: UploadFile) -> str:
    """With its subfolder, if it belongs into one."""
    # This path type splits at both kinds of slash.
    path = PureWindowsPath(part.filename or "")
    if path.name == Path(layout.TOOL_TEMPLATE_FILE).name:
        return layout.TOOL_TEMPLATE_FILE
    is_of_a_module = _MODULE_FOLDER.fullmatch(path.parent.name)
    return (
        f"{path.parent.name}/{path.name}"
        if is_of_a_module and path.stem in ("config", "model")
        else path.name
    )


def _save(parts: list[UploadFile], folder: Path, max_adapter_bytes: int) -> None:
    given: dict[str, list[UploadFile]] = {}
    for part in parts:
        given.setdefault(_file_name(part), []).append(part)
    if layout.CONFIG_FILE not in given:
        layout.check_not_whole_model(given)
    if layout.PICKLED_VALUE_HEAD_FILE in given and layout.VALUE_HEAD_FILE not in given:
        raise AdapterError(
            f"the upload has {layout.PICKLED_VALUE_HEAD_FILE}, but uploads take safetensors only; "
            f"convert it to {layout.VALUE_HEAD_FILE}"
        )
    read = read_among(given)
    weights = layout.safe_weights(read) or [layout.WEIGHTS_FILE]
    names = [layout.CONFIG_FILE, *weights, *(n for n in layout.COMPANION_FILES if n in read)]
    for name in names:
        if (count := len(given.get(name, ()))) != 1:
            raise AdapterError(
                f"the upload has {count} files named {name}; send {layout.CONFIG_FILE} and "
                f"{layout.WEIGHTS_FILE}, or MLX-LM's {layout.MLX_WEIGHTS_FILE}, once each. "
                f"{_PICKLES}"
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
