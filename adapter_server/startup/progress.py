"""What a person sees while the server starts."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.table import Table

from adapter_commons.adapter import Adapter

_ROWS_SHOWN = 30

# Names and model output are users' text, and never markup.
console = Console(markup=False, emoji=False, highlight=False)


@contextmanager
def step(doing: str) -> Iterator[None]:
    """A line before the step and one after, since other processes write to the terminal too."""
    started = time.monotonic()
    console.print(f"{doing} ...", soft_wrap=True)
    yield
    console.print(f"  done in {time.monotonic() - started:.1f} s", style="dim")


def show_ready(url: str, base_name: str, adapters: Mapping[str, Adapter]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("model", "kind", "size", "digest"):
        table.add_column(heading, overflow="fold")
    table.add_row(base_name, "base model")
    for name, adapter in list(adapters.items())[:_ROWS_SHOWN]:
        size = f"rank {adapter.rank}" if adapter.rank else f"{adapter.virtual_tokens} tokens"
        table.add_row(name, adapter.kind.label, size, adapter.digest[:12])
    if len(adapters) > _ROWS_SHOWN:
        table.add_row(f"and {len(adapters) - _ROWS_SHOWN} more")
    console.print(table)
    for name, adapter in adapters.items():
        for warning in adapter.warnings:
            console.print(f"Warning: {name!r}: {warning}", style="yellow", soft_wrap=True)
    console.print(f"Serving at {url}/v1", style="bold green", soft_wrap=True)
