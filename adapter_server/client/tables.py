"""Shows the admin routes' replies to a person."""

from collections.abc import Sequence
from datetime import datetime

from rich.filesize import decimal

from adapter_commons.errors import quote
from adapter_commons.identity.adapter import Kind, describe_size
from adapter_server.client.api import Json
from adapter_server.terminal import console, new_table, show_notes


def show_list(adapters: Sequence[Json]) -> None:
    if not adapters:
        console.print("No adapters. Add one with: adapter-server add NAME SOURCE")
        return
    table = new_table("name", "version", "kind", "size", "residency", "requests")
    for adapter in adapters:
        if adapter["version"] is None:
            table.add_row(repr(adapter["name"])[1:-1], "", "refused")
            continue
        table.add_row(
            adapter["name"],
            str(adapter["version"]),
            _kind(adapter),
            decimal(adapter["size_bytes"]),
            adapter["residency"],
            str(adapter["use"]["requests"]),
        )
    console.print(table)
    for adapter in adapters:
        _show_notes(adapter)


def show_adapter(adapter: Json) -> None:
    if adapter["version"] is not None:
        use = adapter["use"]
        console.print(
            f"{_summary(adapter)}\nresidency: {adapter['residency']}; requests: "
            f"{use['requests']}, {use['active']} active"
        )
        table = new_table("version", "kind", "size", "digest", "origin", "added")
        for version in adapter["versions"]:
            current = " (current)" if version["version"] == adapter["version"] else ""
            table.add_row(
                f"{version['version']}{current}",
                Kind(version["kind"]).label,
                decimal(version["size_bytes"]),
                version["digest"][:8],
                version["origin"],
                f"{datetime.fromtimestamp(version['created_at']):%Y-%m-%d %H:%M}",
            )
        console.print(table)
    _show_notes(adapter)


def show_current(adapter: Json) -> None:
    console.print(f"Serving {_summary(adapter)}", soft_wrap=True)
    _show_notes(adapter)


def show_removal(removal: Json) -> None:
    console.print(f"Removed {removal['name']}", soft_wrap=True)


def _summary(adapter: Json) -> str:
    made_from = f", made from {adapter['made_from']}" if adapter["made_from"] else ""
    template = ", with its own chat template" if adapter["has_chat_template"] else ""
    template += ", with its own tokenizer" if adapter.get("has_tokenizer") else ""
    return f"{adapter['name']}@{adapter['version']}: {_kind(adapter)}{made_from}{template}"


def _kind(adapter: Json) -> str:
    size = describe_size(adapter["rank"], adapter["virtual_tokens"])
    labels = f", labels {quote(adapter['label_names'])}" if adapter.get("label_names") else ""
    return f"{Kind(adapter['kind']).label}, {size}{labels}"


def _show_notes(adapter: Json) -> None:
    show_notes(adapter["name"], adapter["warnings"], adapter["error"])
