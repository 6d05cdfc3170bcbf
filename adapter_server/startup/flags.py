"""The flags that this server adds to those of `vllm serve`."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

from adapter_commons.errors import quote

DEFAULT_SLOTS = 16
DEFAULT_SLOT_TOKENS = 256


@dataclass(frozen=True)
class NamedSource:
    name: str
    source: Path


def add_adapter_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Adapters")
    for flag, what in (("--prompt-adapters", "soft prompts"), ("--lora-modules", "LoRAs")):
        group.add_argument(
            flag,
            nargs="+",
            action="extend",
            type=_named_source,
            default=[],
            metavar="NAME=SOURCE",
            help=f"{what} to serve; SOURCE is a folder that PEFT saved",
        )
    group.add_argument(
        "--max-prompt-adapters",
        type=_positive,
        default=DEFAULT_SLOTS,
        metavar="N",
        help=f"device slots for soft prompts; any number of them can be served ({DEFAULT_SLOTS})",
    )
    group.add_argument(
        "--max-prompt-adapter-tokens",
        "--max-prompt-adapter-token",
        type=_positive,
        metavar="N",
        help=f"virtual tokens per slot ({DEFAULT_SLOT_TOKENS}, or the longest at start-up)",
    )
    group.add_argument(
        "--enable-prompt-adapter", action="store_true", help="accepted; soft prompts are always on"
    )


def _named_source(text: str) -> NamedSource:
    """`NAME=SOURCE`, or the JSON form of vLLM's --lora-modules."""
    try:
        if text.startswith("{"):
            fields = json.loads(text)
            name, source = str(fields["name"]), str(fields["path"])
        else:
            name, source = text.split("=", 1)
    except (ValueError, KeyError):
        name = source = ""
    if not name.strip() or not source.strip():
        raise argparse.ArgumentTypeError(f"{quote(text)} is not of the form NAME=SOURCE")
    return NamedSource(name.strip(), Path(source.strip()).expanduser())


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{quote(text)} is not a whole number above 0")
    return int(text)
