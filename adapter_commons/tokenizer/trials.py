"""The jobs that load and try an adapter's tokenizer. Only a sandbox process imports this module.

Each returns a `fault` if it has found one, which continues the sentence "its tokenizer ...".
"""

import hashlib
import os
import pickle
import sys
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from adapter_commons.errors import is_panic, quote
from adapter_commons.tokenizer.costs import Profile, costly_parts
from adapter_commons.tokenizer.description import Description

# Transformers would import torch, which takes seconds and 250 MiB. No tokenizer needs it.
sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
os.environ.update(TOKENIZERS_PARALLELISM="false", TRANSFORMERS_VERBOSITY="error")

from transformers import AutoTokenizer  # noqa: E402

_SAMPLE = " Zoë's 12,345 naïve cafés\tin 東京 🙂  def f(x):\n    return x\r\n"
_SAVE_AGAIN = "save it again with save_pretrained, or remove its files to use the base model's"
_SERVE_ALONE = "serve it alone, with --tokenizer"


def load(folder: Path, pickled_options: bytes, base: Profile, base_hash: str) -> dict[str, Any]:
    """The fields of `Loaded`. The tokenizer's JSON goes into the file that `backend` names.

    The options come pickled, since their config would otherwise import Transformers with torch.
    """
    options = pickle.loads(pickled_options)
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True, **options
        )
    except BaseException as error:
        cause = quote(_message(error).replace(str(folder), "its folder"))
        return {"fault": f"cannot be loaded ({cause}); {_SAVE_AGAIN}"}
    found = {"class_name": type(tokenizer).__name__, "vocabulary": tokenizer.get_vocab()}
    for name in ("eos_token", "eos_token_id", "pad_token", "pad_token_id"):
        found[name] = getattr(tokenizer, name)
    if not hasattr(tokenizer, "backend_tokenizer"):
        return found
    own = Description.of(tokenizer)
    is_copy = hashlib.sha256(own.backend).hexdigest() == base_hash
    fault = _cost(tokenizer.backend_tokenizer, own, base)
    if fault := fault or (None if is_copy else _failure(own, tokenizer)):
        return {"fault": fault}
    (file := folder / "backend").write_bytes(own.backend)
    return found | {"backend": file.name, "settings": own.settings}


def judge(own: Description, base: Profile) -> dict[str, Any]:
    try:
        return {"fault": _cost(Tokenizer.from_buffer(own.backend), own, base)}
    except BaseException as error:
        return {"fault": f"cannot be loaded ({quote(_message(error))}); {_SAVE_AGAIN}"}


def _cost(backend: Any, own: Description, base: Profile) -> str | None:
    profile = Profile.of(backend, own.settings.get("response_template"))
    if part := next(costly_parts(profile, base), None):
        return (
            f"{part}, which could hold up other requests; keep to what the base model's tokenizer "
            f"has there, or {_SERVE_ALONE}"
        )
    return None


def _failure(own: Description, original: Any) -> str | None:
    text = _SAMPLE.join(["", *list(original.get_added_vocab())[-256:], ""])
    try:
        built = own.build()
        is_alike = built.encode(text) == original.encode(text) and len(built) == len(original)
        built.backend_tokenizer.decode_batch(
            [[], *([at] for at in built.get_vocab().values())], False
        )
    except BaseException as error:
        return f"fails ({quote(_message(error))}); {_SAVE_AGAIN}"
    if not is_alike:
        name = type(original).__name__
        return f"has the class {name}, which does more than its tokenizer.json says; {_SERVE_ALONE}"
    return None


def _message(error: BaseException) -> str:
    """Raises what is the sandbox's to report."""
    is_failure = isinstance(error, Exception) or is_panic(error)
    if not is_failure or isinstance(error, MemoryError):
        raise error
    return str(error)
