"""Output for people. Names and model output are users' text, and never markup."""

from collections.abc import Callable, Iterable, Iterator

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from rich.table import Column, Table


class _Output(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit with the code of a refusal."""
        self.quiet = True
        raise BrokenPipeError


console = _Output(markup=False, emoji=False, highlight=False)
error_console = Console(markup=False, emoji=False, highlight=False, stderr=True)


def say(text: str, style: str | None = None) -> None:
    """The terminal wraps it, so that a name or a path can be copied whole."""
    console.print(text, style=style, soft_wrap=True)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def new_table(*headings: str) -> Table:
    return Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD)


def progress_bar() -> Progress:
    """It shows only on a terminal, and goes when it ends."""
    _, *others = Progress.get_default_columns()
    columns = (TextColumn("{task.description}", markup=False), *others, MofNCompleteColumn())
    is_off = not error_console.is_terminal
    return Progress(*columns, console=error_console, disable=is_off, transient=True)


def tracking(description: str) -> Callable[[list[str]], Iterator[str]]:
    def track(items: list[str]) -> Iterator[str]:
        with progress_bar() as bar:
            yield from bar.track(items, description=description)

    return track


def show_notes(name: str, warnings: Iterable[str], error: str | None) -> None:
    for warning in warnings:
        say(f"Warning: {name!r}: {warning}", "yellow")
    if error:
        say(f"Error: {name!r}: {error}", "red")
