"""For an engine that starts inside a program that is not ours."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


@contextmanager
def main_module_hidden() -> Iterator[None]:
    """A process that is spawned meanwhile does not run the user's script again.

    vLLM 0.9 forked its workers, so scripts written for it have no `__main__` guard.
    """
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
