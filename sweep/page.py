"""Writes the sweep's part of `docs/models.md` from the table."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from adapter_server.proof.subjects import What
from adapter_server.proof.table import Case, Table
from adapter_server.proof.verdict import Outcome

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
_COLUMNS = {
    What.LORA: "LoRA",
    What.DORA: "DoRA",
    What.EXPERTS: "Experts",
    What.SOFT_PROMPT: "Soft prompt",
    What.PREFIX: "Prefix",
}
# Where the error that vLLM gives does not say what stands in the way.
_OBSTACLES = {
    "DeepseekV4ForCausalLM": "vLLM's class of config rejects the one that Transformers saves",
    "InklingForCausalLM": "vLLM runs it only on a GPU",
    "KimiLinearForCausalLM": "on a CPU, latent attention turns off the prefix cache that vLLM has "
    "set the linear attention up for",
    "LongcatFlashForCausalLM": "Transformers saves weights for the experts that compute nothing, "
    "and vLLM has no place for them",
    "MiMoV2FlashForCausalLM": "vLLM's layers need keys that Transformers' config lacks, and "
    "Transformers' layers fail the self-check",
    "OlmoHybridForCausalLM": "its linear attention needs Triton, and so a GPU",
}


def page_with(table: Table) -> str:
    text = "\n".join(["<!-- sweep -->", *_lines(table), "<!-- /sweep -->"])
    return re.sub(r"<!-- sweep -->.*<!-- /sweep -->", lambda _: text, PAGE.read_text(), flags=re.S)


def serving_a_lora(table: Table) -> dict[str, list[Case]]:
    return {
        name: cases
        for name, cases in sorted(table.cases.items())
        if any(What.LORA in case.verdict.compared for case in _plain_and_exact(cases))
    }


def _lines(table: Table) -> Iterator[str]:
    served, machine = serving_a_lora(table), table.machine
    cases = [case for each in table.cases.values() for case in each]
    counts = Counter(case.verdict.outcome for case in cases)
    yield (
        f"**{len(served)} of {len(table.cases)} architectures serve a LoRA exactly.** The sweep "
        f"ran on this device: {machine['device']}. It used vLLM {machine['vllm']}, Transformers "
        f"{machine['transformers']} and torch {machine['torch']}."
    )
    yield ""
    yield from _table(
        ["Cases", "Outcome"],
        [
            [counts[Outcome.EXACT], "are exact"],
            [sum(bool(case.verdict.remedy) for case in cases), "of those need a remedy"],
            [counts[Outcome.REFUSED], "are refused before they answer"],
            [counts[Outcome.WRONG], "are stopped by the proof, which names the layer"],
            [counts[Outcome.INCOMPARABLE], "are configs that Transformers itself cannot run"],
        ],
    )
    yield ""
    yield from _table(
        ["Architecture", *_COLUMNS.values(), "Exact switches", "Refused"],
        [_row(name, each) for name, each in served.items()],
    )
    yield ""
    yield from _table(
        ["Serves no LoRA here", "Obstacle"],
        [[_short(n), _obstacle(n, c)] for n, c in sorted(table.cases.items()) if n not in served],
    )


def _row(name: str, cases: list[Case]) -> list[object]:
    plain = _plain_and_exact(cases)
    verdict = plain[0].verdict
    marks = ["yes" if what in verdict.compared else "" for what in _COLUMNS]
    exact = {
        name for case in cases if case.verdict.outcome is Outcome.EXACT for name in case.turned
    }
    failed = [case for case in cases if case.verdict.outcome in (Outcome.REFUSED, Outcome.WRONG)]
    refused = dict.fromkeys(
        f"`{case.turned[0].split()[0]}`" if case.turned else case.dtype for case in failed
    )
    if verdict.bypassed:
        refused["a LoRA on " + ", ".join(f"`{layer}`" for layer in verdict.bypassed)] = None
    shown = _short(name) + ", on Transformers' layers" * verdict.remedy.uses_transformers
    return [shown, *marks, len(exact), "; ".join(refused)]


def _obstacle(name: str, cases: list[Case]) -> str:
    if plain := _plain_and_exact(cases):
        return f"The base model is exact, but {plain[0].verdict.refused[What.LORA]}"
    if name in _OBSTACLES:
        return _OBSTACLES[name]
    cause = [case for case in cases if not case.turned][-1].verdict.cause
    return re.sub(r" \(VLLM_LOGGING_LEVEL.*", "", cause)


def _plain_and_exact(cases: list[Case]) -> list[Case]:
    return [case for case in cases if not case.turned and case.verdict.outcome is Outcome.EXACT]


def _short(name: str) -> str:
    return name.removesuffix("ForCausalLM").removesuffix("LMHeadModel")


def _table(headings: list[str], rows: list[list[object]]) -> Iterator[str]:
    for row in (headings, ["---"] * len(headings), *rows):
        yield f"| {' | '.join(str(cell).replace('|', '/') for cell in row)} |"
