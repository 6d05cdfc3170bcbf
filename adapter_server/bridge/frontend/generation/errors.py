"""Turns our refusals into the exceptions that vLLM's routes answer with their status."""

from collections.abc import Iterator
from contextlib import contextmanager

from vllm.exceptions import GracefulHTTPError, VLLMNotFoundError, VLLMValidationError

from adapter_commons.errors import NotFoundError, RefusalError


@contextmanager
def as_vllm_errors() -> Iterator[None]:
    try:
        yield
    except NotFoundError as error:
        raise VLLMNotFoundError(str(error)) from error
    except RefusalError as error:
        if error.status != RefusalError.status:
            raise GracefulHTTPError(str(error), error.status) from error
        raise VLLMValidationError(str(error)) from error
