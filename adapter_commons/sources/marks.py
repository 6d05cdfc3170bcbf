"""A source's mark is a hash that changes whenever adding it might give another adapter.

A version records the mark of its source, so `apply` can tell without an upload or a download that
the server has that source already. A folder has the same mark on the client and on the server.
"""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from adapter_commons.errors import reading_source
from adapter_commons.identity.options import Options
from adapter_commons.sources import peft_layout as layout
from adapter_commons.sources.companions import adapter_files, other_weights, template_settings

# An upload leaves these out.
_UNSENT = (layout.PICKLED_VALUE_HEAD_FILE, layout.CAIKIT_PROMPT_FILE, *layout.CAIKIT_EXTRAS)


def hash_file(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def mark_of(contents: object, options: Options) -> str:
    """`contents` is JSON that stands for the source's files."""
    both = [contents, options.model_dump(mode="json", exclude_none=True)]
    return hashlib.sha256(json.dumps(both, sort_keys=True).encode()).hexdigest()


def folder_mark(source: Path, options: Options, hashed: Callable[[Path], str] = hash_file) -> str:
    """It covers just what an upload of the folder would bring."""
    with reading_source():
        files = adapter_files(source)
        contents = dict.fromkeys(other_weights(files), "")
        for name in files.keys() - contents.keys() - set(_UNSENT if can_upload(files) else ()):
            is_reduced = name in layout.SWIFT_FILES
            file = files[name]
            contents[name] = template_settings(file).decode() if is_reduced else hashed(file)
    return mark_of(contents, options)


def can_upload(files: dict[str, Path]) -> bool:
    """An upload takes no pickles."""
    is_pickled = layout.PICKLED_VALUE_HEAD_FILE in files and layout.VALUE_HEAD_FILE not in files
    return bool(layout.safe_weights(files)) and not is_pickled
