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

    def call_once(action: argparse.Action, parser: Any, namespace: Any, *rest: Any) -> None:
        classes[action].__call__(action, parser, namespace, *rest)
        value = getattr(namespace, action.dest, None)
        if given.setdefault(action.dest, value) != value:
            # The values may be keys, so the message leaves them out.
            remedy = "list all values behind one flag" if action.nargs == "+" else "give it once"
            raise argparse.ArgumentError(action, f"it is given twice; {remedy}")

    # vLLM adds its own flags, so their actions can be changed only after they were made.
    classes = {action: type(action) for action in _single_valued(parser)}
    checked = {
        each: type(each.__name__, (each,), {"__call__": call_once})
        for each in set(classes.values())
    }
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
