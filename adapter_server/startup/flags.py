"""The flags that this server adds to those of `vllm serve`."""

import argparse
import os
import re
from argparse import BooleanOptionalAction
from pathlib import Path

from pydantic import ValidationError

from adapter_commons.errors import AdapterError, RequestError, first_complaint, quote
from adapter_commons.identity.classes import ProblemType
from adapter_commons.identity.options import Options
from adapter_commons.sources.bucket import SCHEME
from adapter_commons.sources.source import BucketSource, parse_bucket_url
from adapter_server.startup.entries import named_source

DEFAULT_SLOTS = 16
DEFAULT_ADAPTER_MIB = 2048
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_TIME = re.compile(r"(\d+(?:\.\d+)?)(ms|[smhd])")
_LIMITS = (
    ("--max-cpu-prompt-adapters", 1024, "soft prompts in host memory"),
    ("--max-cpu-prefix-adapters", 16, "prefixes in host memory"),
    ("--max-cpu-tokenizers", 8, "adapters' own tokenizers in memory"),
    ("--max-waiting-requests", 1024, "requests that may wait for room for their adapter"),
    ("--max-pause-seconds", 300, "after which a paused engine resumes by itself"),
    ("--keep-versions", 5, "versions kept of each name"),
    ("--max-cache-mib", 10240, "local copies of the files of an s3:// store"),
    ("--max-adapter-mib", DEFAULT_ADAPTER_MIB, "the size of an adapter's weights file"),
    ("--max-request-mib", 32, "the size of a request body with prompts"),
    ("--max-reply-mib", 128, "memory for one tenant's replies, or for one reply with vectors"),
    ("--max-request-sequences", 16384, "prompts times `n` in one request"),
    ("--max-activation-tokens", 4096, "the prompt of a request for activations"),
    ("--max-activation-mib", 256, "the size of a reply with activations"),
)
# Each switch also has a form with `--no-`. These are None unless set, and the adapters then decide.
_IMPLIED = {
    "--enable-prefix-adapters": "take prefixes and cartridges; implied by one that is given or "
    "stored",
    "--enable-scaled-adapters": "take DoRA, IA3, saved biases and saved norms; on for a CPU, and "
    "implied by one that is given or stored",
    "--enable-expert-adapters": "take LoRAs on the experts of a mixture; implied by one that is "
    "given or stored. A CPU then keeps the experts' weights twice, and a GPU's slots hold factors "
    "for each expert",
}
_ON = {
    "--keep-packed-loras": "on a CPU, store a LoRA's packed form at its first use, so that it "
    "loads sooner later",
    "--hub-sources": "let admin requests name sources on the Hugging Face Hub (on)",
}
_OFF = {
    "--transient-loads": "vLLM's load and unload routes act on this replica's memory alone, and "
    "store nothing",
    "--allow-unproved-model": "serve a model that cannot be compared with Transformers, and say so "
    "in its card",
    "--require-key": "do not start without --admin-key or --api-key. Any key closes every route "
    "but the probes and the console's files, with or without this flag",
    "--public-metrics": "serve /metrics without a key even on a closed server; it shows every "
    "tenant's names",
}


def add_adapter_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Adapters")
    for flag, what in (
        ("--prompt-adapters", "soft prompts and prefixes"),
        ("--lora-modules", "LoRAs"),
    ):
        group.add_argument(
            flag,
            nargs="+",
            action="extend",
            type=named_source,
            default=[],
            metavar="NAME=SOURCE",
            help=f"{what} to serve; SOURCE is a folder that PEFT saved, a Hub id or an s3:// URL",
        )
    group.add_argument(
        "--max-prompt-adapters",
        type=positive,
        default=DEFAULT_SLOTS,
        metavar="N",
        help=f"device slots for soft prompts; any number of them can be served ({DEFAULT_SLOTS})",
    )
    group.add_argument(
        "--max-prompt-adapter-tokens",
        "--max-prompt-adapter-token",
        type=positive,
        metavar="N",
        help="virtual tokens per slot (256, or the longest at start-up)",
    )
    group.add_argument(
        "--enable-prompt-adapter",
        action="store_true",
        default=True,
        help="accepted; soft prompts are always on",
    )
    group.add_argument(
        "--max-embedding-adapters",
        type=count,
        metavar="N",
        help="slots for adapters with a whole embedding table or output head (4 on a CPU; on a "
        "GPU 1 if one is given or stored, else 0)",
    )
    group.add_argument(
        "--max-extra-tokens",
        type=count,
        metavar="N",
        help="vocabulary rows for adapters that add tokens (enough for those given or stored)",
    )
    group.add_argument(
        "--cpu-kernels",
        choices=("all", "lora", "off"),
        default="all",
        help="which of this server's kernels a CPU runs: all that fit the model, only the one for "
        "LoRAs, or none, so that plain torch applies LoRAs (all)",
    )
    group.add_argument(
        "--request-log",
        action=BooleanOptionalAction,
        help="log each request's adapter, tenant and times, without its text (on, unless "
        "--disable-uvicorn-access-log is given)",
    )
    for switches, is_on in ((_IMPLIED, None), (_ON, True), (_OFF, False)):
        for flag, text in switches.items():
            group.add_argument(flag, action=BooleanOptionalAction, default=is_on, help=text)
    for flag, default, meaning in _LIMITS:
        group.add_argument(
            flag, type=positive, default=default, metavar="N", help=f"{meaning} ({default})"
        )
    group.add_argument(
        "--store",
        type=store_place,
        metavar="DIR|URL",
        help="where adapters are kept: a folder (one per base model in your data folder), or "
        "s3://BUCKET/PREFIX with --catalog",
    )
    add_catalog_flag(group)
    group.add_argument(
        "--cache-dir",
        type=_path,
        metavar="DIR",
        help="for local copies of the files of an s3:// store (in your cache folder)",
    )
    group.add_argument(
        "--watch",
        type=_folder,
        metavar="DIR",
        help="serve each subfolder, such as acme/support, and follow changes",
    )
    group.add_argument(
        "--adapter-roots",
        nargs="+",
        action="extend",
        type=lambda text: bucket_url(text) if "://" in text else _folder(text),
        default=[],
        metavar="DIR|URL",
        help="folders and s3:// URLs that admin requests may name as sources (none)",
    )
    group.add_argument(
        "--admin-key",
        type=key_text,
        default=os.environ.get("ADAPTER_SERVER_ADMIN_KEY"),
        metavar="KEY",
        help="the key that opens every route. A server that has it answers only probes and the "
        "console's files without a key (ADAPTER_SERVER_ADMIN_KEY)",
    )


def add_catalog_flag(parser: argparse._ActionsContainer, *, required: bool = False) -> None:
    parser.add_argument(
        "--catalog",
        type=_database_url,
        required=required,
        metavar="URL",
        help="postgresql://USER@HOST/DATABASE, the catalog of an s3:// store",
    )


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    """What `add`, `check` and `verify` take beside a source."""
    parser.add_argument("--subfolder", help="where the adapter is within the source")
    parser.add_argument("--revision", help="the adapter's branch, tag or commit on the Hub")
    parser.add_argument("--task", type=int, metavar="N", help="the task of a multitask prompt")
    parser.add_argument("--scale", type=float, metavar="X", help="multiplies a soft prompt's rows")
    parser.add_argument("--label-names", metavar="A,B", help="a classifier's labels, in order")
    parser.add_argument(
        "--problem-type",
        choices=list(map(str, ProblemType)),
        help="how a classifier's logits become probabilities",
    )
    parser.add_argument(
        "--value-head",
        choices=("reward", "ignore"),
        help="serve a saved value head as a reward model, or leave it out and generate",
    )
    parser.add_argument(
        "--pooling", metavar="{lasttoken,mean}", help="make an embedder of a bare PEFT folder"
    )
    parser.add_argument(
        "--normalize",
        action=argparse.BooleanOptionalAction,
        help="whether that embedder's vectors have length 1, as they do by default",
    )


def source_options(args: argparse.Namespace) -> Options:
    try:
        return Options.model_validate(vars(args))
    except ValidationError as error:
        raise RequestError(f"{first_complaint(error)}; correct that flag") from error


def bucket_url(text: str) -> BucketSource:
    if not text.startswith(SCHEME):
        raise argparse.ArgumentTypeError(f"the URL does not start with {SCHEME}")
    try:
        return parse_bucket_url(text)
    except AdapterError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def store_place(text: str) -> str | Path:
    return bucket_url(text).url if "://" in text else _path(text)


def duration(text: str) -> float:
    """In seconds."""
    if text != "0" and (not text or _TIME.sub("", text)):
        raise argparse.ArgumentTypeError(
            f"{quote(text)} is not a time with its unit, such as 90s or 1h30m"
        )
    return sum(float(number) * _UNITS[unit] for number, unit in _TIME.findall(text))


def _database_url(text: str) -> str:
    # The URL may hold a password, so the message does not repeat it.
    if not text.startswith(("postgresql://", "postgres://", "postgresql+psycopg://")):
        raise argparse.ArgumentTypeError("the URL does not start with postgresql://")
    return text


def key_text(text: str) -> str:
    # An unset shell variable must not leave the server open.
    if not text.strip():
        raise argparse.ArgumentTypeError("the key is empty")
    return text.strip()


def _folder(text: str) -> Path:
    path = Path(text).expanduser()
    if not text or not path.is_dir():
        raise argparse.ArgumentTypeError(f"{quote(text)} is not a folder")
    return path.absolute()


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


def count(text: str) -> int:
    return 0 if text == "0" else positive(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{quote(text)} is not a whole number above 0")
    return int(text)
