"""The flags of `check` and `verify`. Their work is imported only when they run."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from adapter_commons.errors import RefusalError, RequestError, reading_source
from adapter_commons.identity.options import Options
from adapter_commons.sources.companions import gathered
from adapter_commons.sources.source import parse_source
from adapter_server.bridge.importing import import_vllm
from adapter_server.client.commands import add_inference_key_flags, add_url_flag
from adapter_server.startup.flags import DEFAULT_ADAPTER_MIB, add_source_flags, source_options


def add_trust_commands(commands: Any) -> None:
    """`commands` is what `add_subparsers` returned. Each command sets `run`."""
    does = "say whether an adapter fits and which flags it needs, or whether a model is exact"
    check: ArgumentParser = commands.add_parser(
        "check",
        help=does,
        description=does,
        epilog="The flags of `serve`, such as --dtype, are taken too.",
        allow_abbrev=False,
    )
    check.add_argument(
        "source",
        metavar="SOURCE",
        nargs="?",
        help="a folder, a Hub id or an s3:// URL; without one, a miniature of the model is served "
        "and compared with PEFT",
    )
    check.add_argument("--model", required=True, help="the base model")
    check.set_defaults(run=_check)

    does = "compare a running server's answers with PEFT's"
    verify: ArgumentParser = commands.add_parser("verify", help=does, description=does)
    verify.add_argument("name", metavar="NAME", help="what to send as `model`")
    verify.add_argument(
        "--source",
        required=True,
        action="append",
        help="the source that NAME was added from; once for each part of a pair or a mix",
    )
    verify.add_argument("--model", help="the base model (the one that the adapter's config names)")
    verify.add_argument("--prompt", action="append", help="a text to try; may be repeated")
    verify.add_argument("--tolerance", type=float, help="the largest difference to pass")
    add_url_flag(verify)
    add_inference_key_flags(verify)
    verify.set_defaults(run=_verify)
    for parser in (check, verify):
        add_source_flags(parser)
        parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _check(args: Namespace) -> None:
    # This module needs Linux, and the other commands do not.
    from adapter_server.bridge.head_start import engine_head_start

    # Standard output is for the result.
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    # To this parser, the value of a flag of `serve` looks like a source.
    before = args.arguments[args.arguments.index(args.source) - 1] if args.source else None
    if args.source is None:
        _refuse_source_flags(args)
    if args.source is None or before in args.serve_flags:
        with engine_head_start():
            import_vllm()
            from adapter_server.bridge.frontend.startup.flags import split_source
            from adapter_server.trust.model_check import run_model_check

            if before:
                args.serve_flags.insert(args.serve_flags.index(before) + 1, args.source)
                args.source = split_source(args.serve_flags)
            if args.source is None:
                _refuse_source_flags(args)
                run_model_check([args.model, *args.serve_flags], as_json=args.json)
                return
    options = source_options(args)
    with _folders([args.source], args) as (folder,):
        import_vllm()
        from adapter_server.trust.check import run_check

        run_check(folder, options, [args.model, *args.serve_flags], as_json=args.json)


def _refuse_source_flags(args: Namespace) -> None:
    for name in ("subfolder", "revision", *Options.model_fields):
        if getattr(args, name) is not None:
            remedy = "give a SOURCE, or leave it out"
            if name == "revision":
                remedy += ". The model's revision goes into a --config file"
            raise RequestError(f"--{name.replace('_', '-')} describes an adapter; {remedy}")


def _verify(args: Namespace) -> None:
    options = source_options(args)
    if find_spec("peft") is None:
        raise RefusalError("verify needs PEFT; run: pip install peft")
    with _folders(args.source, args) as folders:
        from adapter_server.trust.verify import run_verify

        with TemporaryDirectory() as scratch:
            run_verify(folders, options, args, Path(scratch))


@contextmanager
def _folders(sources: list[str], args: Namespace) -> Iterator[list[Path]]:
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        folders = []
        for at, text in enumerate(sources):
            source = parse_source(text, args.subfolder, args.revision)
            if not isinstance(source, Path):
                from adapter_commons.sources.downloads import fetch

                source, _ = fetch(source, Path(scratch, str(at)), DEFAULT_ADAPTER_MIB * 2**20)
            with reading_source():
                folders.append(stack.enter_context(gathered(source)))
        yield folders
