"""What a person sees while the server starts."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console

from adapter_commons.catalog.records import Entry
from adapter_commons.identity.adapter import describe_size
from adapter_server.terminal import console, new_table, say, show_notes

_ROWS_SHOWN = 30


@contextmanager
def step(doing: str, console: Console = console) -> Iterator[None]:
    """A line before the step and one after, since other processes write to the terminal too."""
    started = time.monotonic()
    console.print(f"{doing} ...", soft_wrap=True)
    yield
    console.print(f"  done in {time.monotonic() - started:.1f} s", style="dim")


def show_ready(
    url: str, base_name: str, entries: Mapping[str, Entry], problems: Mapping[str, str]
) -> None:
    table = new_table("model", "kind", "size", "version", "digest")
    table.add_row(base_name, "base model")
    shown = [entries[name].shown for name in sorted(entries)[:_ROWS_SHOWN]]
    for version in shown:
        adapter = version.adapter
        size = describe_size(adapter.rank, adapter.virtual_tokens)
        number = f"{version.number} (staged)" if version.is_staged else str(version.number)
        table.add_row(version.name, adapter.kind.label, size, number, adapter.digest[:8])
    if len(entries) > _ROWS_SHOWN:
        table.add_row(f"and {len(entries) - _ROWS_SHOWN} more")
    console.print(table)
    for version in shown:
        show_notes(version.name, version.adapter.warnings, None)
    for name, problem in sorted(problems.items())[:_ROWS_SHOWN]:
        show_notes(name, (), problem)
    say(f"The console is at {url}/ui")
    say(f"Serving at {url}/v1", "bold green")
