"""Turns our refusals into the exceptions that vLLM's routes answer with a 4xx."""

from collections.abc import Iterator
from contextlib import contextmanager

from vllm.exceptions import VLLMNotFoundError, VLLMValidationError

from adapter_commons.errors import NotFoundError, RefusalError


@contextmanager
def as_vllm_errors() -> Iterator[None]:
    try:
        yield
    except NotFoundError as error:
        raise VLLMNotFoundError(str(error)) from error
    except RefusalError as error:
        raise VLLMValidationError(str(error)) from error
