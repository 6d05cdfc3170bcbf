"""`python -m sweep [FAMILY ...]`. Each family's results are saved as soon as it is done."""

import argparse
import gc
import os
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import msgspec

from adapter_server.bridge.head_start import engine_head_start
from adapter_server.bridge.importing import import_vllm, uncollected
from adapter_server.proof import table
from adapter_server.proof.table import Case, Table
from adapter_server.startup.spawning import main_module_hidden


def main() -> None:
    parser = argparse.ArgumentParser(prog="make sweep", description=__doc__)
    parser.add_argument(
        "families", nargs="*", help="such as llama or LlamaForCausalLM (all that are left)"
    )
    parser.add_argument("--again", action="store_true", help="forget the table, and start anew")
    parser.add_argument("--plain", action="store_true", help="turn no switches, and save nothing")
    parser.add_argument("--table", type=Path, default=table.FILE, help="the results' file")
    args = parser.parse_args()
    # The worker then runs in the engine's process, as on a GPU, which saves a start.
    openmp = Path(find_spec("torch").origin).parent.glob("lib/libgomp*.so*")
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", LD_PRELOAD=":".join(map(str, openmp)))
    # Matrices this small gain nothing from threads, which wait for each other on a busy machine.
    os.environ["OMP_NUM_THREADS"] = "1"
    with engine_head_start(["sweep.imports"]), main_module_hidden():
        with uncollected():
            import_vllm()
            from sweep import running  # noqa: F401
        gc.freeze()
        import_module("transformers").logging.set_verbosity_error()
        import_module("transformers").logging.disable_progress_bar()
        _sweep(parser, args)


def _sweep(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    from adapter_server.bridge.frontend.proving.setting import machine
    from sweep import page
    from sweep.architectures import architectures
    from sweep.running import Family

    known = architectures()
    args.families = [next((k for k in known if known[k] == name), name) for name in args.families]
    if unknown := set(args.families) - known.keys():
        parser.error(f"{', '.join(unknown)} is none of these: {', '.join(known)}")
    results = Table(machine(), {})
    if args.table.exists() and not args.again:
        earlier = msgspec.json.decode(args.table.read_bytes(), type=Table)
        if earlier.cases and earlier.machine != results.machine and not args.plain:
            parser.error(f"the table was made on {earlier.machine}; give --again or --table")
        results.cases = earlier.cases
    left = args.families or [key for key in known if args.plain or known[key] not in results.cases]
    for number, name in enumerate(left, 1):
        print(f"{name} ({number} of {len(left)})", flush=True)
        family = Family(known[name], _Reporter())
        family.sweep(only_plain=args.plain)
        if not args.plain:
            results.cases[known[name]] = family.cases
            _save(results, args.table)
    if args.table == table.FILE and not args.plain:
        page.PAGE.write_text(page.page_with(results))
    print(f"{len(page.serving_a_lora(results))} of {len(results.cases)} in the table serve a LoRA.")


class _Reporter:
    def __init__(self) -> None:
        self._last = time.monotonic()

    def __call__(self, case: Case) -> None:
        verdict, seconds = case.verdict, time.monotonic() - self._last
        self._last += seconds
        words = [
            f"{seconds:4.1f} s",
            case.dtype,
            verdict.outcome,
            ", ".join(case.turned) or "plain",
        ]
        words += [f"gap {max(verdict.compared.values())}"] if verdict.compared else []
        words += [f"vLLM {verdict.remedy}"] if verdict.remedy else []
        print("  " + " | ".join(filter(None, [*words, verdict.cause])), flush=True)
        if not case.turned and case.dtype == "float32":
            for what, reason in verdict.refused.items():
                print(f"         refuses {what}: {reason}")
            for what, failure in verdict.without_peft.items():
                print(f"         PEFT fails on {what}: {failure}")
            if verdict.bypassed:
                print(f"         refuses a LoRA on {', '.join(verdict.bypassed)}")


def _save(results: Table, file: Path) -> None:
    """One line for each case, so that a new sweep shows as a readable difference."""
    blocks = [
        b'"%s": [\n%s]' % (name.encode(), b",\n".join(map(msgspec.json.encode, cases)))
        for name, cases in sorted(results.cases.items())
    ]
    machine = msgspec.json.encode(results.machine)
    file.write_bytes(b'{"machine": %s, "cases": {\n%s}}\n' % (machine, b",\n".join(blocks)))


if __name__ == "__main__":
    main()
