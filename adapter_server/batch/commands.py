"""The flags of `run-batch`, and its steps."""

import asyncio
import secrets
import sqlite3
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any

import httpx

from adapter_commons.errors import RequestError, StorageError, UnavailableError, quote_some
from adapter_server.batch.backlog import Backlog
from adapter_server.batch.lines import Row, result_line
from adapter_server.batch.results import Results, open_results
from adapter_server.client.api import Connection, UnreachableError
from adapter_server.client.commands import add_inference_key_flags, add_url_flag
from adapter_server.client.sending import Sender, concurrency
from adapter_server.terminal import error_console, progress_bar

# Imports vLLM, for a batch that starts its own server.
Loading = Callable[[], AbstractContextManager[None]]


def add_batch_command(commands: Any, loading_vllm: Loading) -> None:
    """`commands` is what `add_subparsers` returned."""
    does = "answer a file of OpenAI batch lines; a second run goes on where the first has stopped"
    parser: ArgumentParser = commands.add_parser(
        "run-batch",
        help=does,
        description=does,
        epilog="With --model, the flags of `serve`, such as --store, are taken too.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-i", "--input-file", type=Path, required=True, metavar="FILE", help="the requests")
    add("-o", "--output-file", type=Path, required=True, metavar="FILE", help="the results")
    where = parser.add_mutually_exclusive_group()
    add_url_flag(where)
    where.add_argument("--model", help="instead, start an engine of this base model for the batch")
    add("--concurrency", type=concurrency, default=64, metavar="N", help="requests at a time (64)")
    add("--retry-failed", action="store_true", help="send again the rows whose result is an error")
    add_inference_key_flags(parser)
    parser.set_defaults(run=lambda args: _run(args, loading_vllm))


def _run(args: Namespace, loading_vllm: Loading) -> None:
    if args.serve_flags and not args.model:
        raise RequestError(f"{quote_some(args.serve_flags)} are for a batch with --model")
    source, target = args.input_file.expanduser(), args.output_file.expanduser()
    try:
        with closing(Backlog()) as backlog:
            backlog.read(source)
            with open_results(target, backlog) as results:
                results.take_stock(retries_failed=args.retry_failed)
                rows, earlier, _ = backlog.counts()

                def send(url: str, key: str | None) -> None:
                    with Sender(Connection(url, key, "--key"), args.concurrency) as sender:
                        _send_all(sender, backlog, results)

                if args.model and earlier < rows:
                    _with_own_server(send, args, loading_vllm)
                else:
                    send(args.url, args.key)
                results.put_in_order()
            errors = backlog.counts()[2]
    except sqlite3.OperationalError as error:
        raise StorageError(f"a temporary file failed ({error}); make room in TMPDIR") from error
    summary = f"{target} has the results of {rows} rows"
    summary += f", {earlier} of them from an earlier run" * bool(earlier)
    summary += f". {errors} of them have an `error`" * bool(errors)
    error_console.print(f"{summary}.", soft_wrap=True)


def _send_all(sender: Sender, backlog: Backlog, results: Results) -> None:
    def send(row: Row) -> httpx.Response | None:
        return None if row.fault else sender.post(row.url, row.body)

    rows, earlier, _ = backlog.counts()
    with progress_bar() as bar:
        task = bar.add_task("Requests", total=rows, completed=earlier)
        for row, reply in sender.each(send, backlog.unanswered()):
            results.add(row.line, result_line(row, reply), reply is None or not reply.is_success)
            bar.advance(task)


def _with_own_server(
    send: Callable[[str, str], None], args: Namespace, loading_vllm: Loading
) -> None:
    """It listens on a free port of this machine, and only this process has its key."""
    key = f"batch-{secrets.token_hex(32)}"

    async def run(url: str) -> bool:
        try:
            await asyncio.to_thread(send, url, key)
        except UnreachableError as error:
            raise UnavailableError(
                "the batch's engine has stopped; run this again to go on"
            ) from error
        return False

    with loading_vllm():
        from adapter_server.bridge.frontend.http.launch import serve

        own = ["--host=127.0.0.1", "--port=0", f"--admin-key={key}", "--disable-uvicorn-access-log"]
        serve([args.model, *own, *args.serve_flags], run)
