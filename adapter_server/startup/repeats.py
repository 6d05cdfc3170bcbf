"""Refuses a flag that is given twice, since argparse would silently keep its last value."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def adds_up(action: argparse.Action) -> bool:
    return isinstance(action, argparse._AppendAction)


@contextmanager
def refusing_repeats(parser: argparse.ArgumentParser) -> Iterator[dict[str, object]]:
    """For one parse. It fills the result with the single-valued flags that it meets, by `dest`."""
    given: dict[str, object] = {}

    class Once:
        def __call__(self: Any, parser: Any, namespace: argparse.Namespace, *rest: Any) -> None:
            classes[self].__call__(self, parser, namespace, *rest)
            value = getattr(namespace, self.dest, None)
            if given.setdefault(self.dest, value) != value:
                # The values may be keys, so the message leaves them out.
                remedy = "list all values behind one flag" if self.nargs == "+" else "give it once"
                raise argparse.ArgumentError(self, f"it is given twice; {remedy}")

    # vLLM adds its own flags, so their actions can be changed only after they were made.
    classes = {action: type(action) for action in _single_valued(parser)}
    checked = {each: type(each.__name__, (Once, each), {}) for each in set(classes.values())}
    try:
        for action, original in classes.items():
            action.__class__ = checked[original]
        yield given
    finally:
        for action, original in classes.items():
            action.__class__ = original


def _single_valued(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from _single_valued(command)
        elif action.option_strings and not adds_up(action):
            yield action
