"""The `adapter-server` command. It imports torch and vLLM only when a subcommand needs them."""

import argparse
import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version

from adapter_commons.errors import RefusalError
from adapter_server.batch.commands import add_batch_command
from adapter_server.bench.commands import add_bench_command
from adapter_server.bridge.importing import import_vllm, uncollected
from adapter_server.client.api import UnreachableError
from adapter_server.client.apply_command import add_apply_command
from adapter_server.client.commands import add_client_commands
from adapter_server.client.key_commands import add_key_commands
from adapter_server.client.purge_command import add_purge_command
from adapter_server.client.report_commands import add_report_commands
from adapter_server.client.upkeep_commands import add_upkeep_commands
from adapter_server.compare.commands import add_compare_command
from adapter_server.compare.rollout import add_rollout_command
from adapter_server.startup.flags import add_adapter_flags
from adapter_server.startup.progress import step
from adapter_server.startup.repeats import refusing_repeats
from adapter_server.trust.commands import add_trust_commands

_UNREACHABLE_EXIT = 3
# What a shell reports for a program that SIGPIPE has ended.
_BROKEN_PIPE_EXIT = 141
_ENGINE_FLAGS = (
    "The flags of `vllm serve` are taken too. `adapter-server serve --help=all` lists them, and "
    "`--help=WORD` searches them."
)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    # Tables show models' answers, which a terminal's encoding may lack.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            _run(arguments)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader has left, as `head` does. Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_BROKEN_PIPE_EXIT)
    except RefusalError as error:
        sys.exit(f"adapter-server: {error}")
    except UnreachableError as error:
        print(f"adapter-server: {error}", file=sys.stderr)
        sys.exit(_UNREACHABLE_EXIT)
    except KeyboardInterrupt:
        sys.exit(130)


def _run(arguments: list[str]) -> None:
    command, flags = arguments[:1], arguments[1:]
    if command == ["serve"] and flags and not {"-h", "--help"} & set(flags):
        with _vllm_loaded():
            with uncollected():
                from adapter_server.bridge.frontend.http.launch import serve

            serve(flags)
        return
    parser = _parser()
    with refusing_repeats(parser):
        if command in (["demo"], ["check"], ["run-batch"]):
            args, flags = parser.parse_known_args(arguments)
        else:
            args = parser.parse_args(arguments)
    if command == ["demo"]:
        with _vllm_loaded():
            from adapter_server.demo.show import run_demo

            run_demo(flags, once=args.once)
        return
    if command in (["check"], ["run-batch"]):
        args.serve_flags, args.arguments = flags, arguments
    args.run(args)


@contextmanager
def _vllm_loaded() -> Iterator[None]:
    # This module needs Linux, and the commands for a running server do not.
    from adapter_server.bridge.head_start import engine_head_start

    with engine_head_start():
        with step("Loading vLLM"):
            import_vllm()
        yield


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="adapter-server",
        description="Many PEFT adapters on one vLLM base model, behind one OpenAI endpoint.",
    )
    parser.add_argument("--version", action="version", version=version("adapter-server"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    # For --help only: the parser that `serve` runs on needs vLLM, which takes seconds to import.
    serve = commands.add_parser("serve", help="serve a model and adapters", epilog=_ENGINE_FLAGS)
    serve.add_argument("model", metavar="MODEL", help="a Hugging Face Hub id or a folder")
    serve.add_argument("--config", metavar="FILE.yaml", help="read flags from a YAML file")
    add_adapter_flags(serve)

    demo = commands.add_parser(
        "demo",
        help="serve a small model with two trained adapters",
        epilog="The flags of `serve`, such as --port, are taken too.",
        allow_abbrev=False,
    )
    demo.add_argument("--once", action="store_true", help="exit after showing the answers")
    add_client_commands(commands)
    add_apply_command(commands)
    add_compare_command(commands)
    add_rollout_command(commands)
    add_batch_command(commands, _vllm_loaded)
    add_key_commands(commands)
    add_report_commands(commands)
    add_upkeep_commands(commands)
    add_purge_command(commands)
    add_trust_commands(commands)
    add_bench_command(commands)
    return parser
