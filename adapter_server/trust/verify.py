"""`adapter-server verify`: has the server generate, and PEFT score the same tokens."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import quote

import torch
import transformers

from adapter_commons.errors import RefusalError
from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.identity.options import Options
from adapter_commons.templates.chat_template import choose, own_templates
from adapter_server.client.api import Connection, Json
from adapter_server.terminal import console
from adapter_server.trust.digests import digest_problems
from adapter_server.trust.reference import Reference, read_config

PROMPTS = (
    "The capital of France is",
    "Review: The soup was cold and the waiter was rude.\nSentiment:",
    "def fibonacci(n):\n",
    "Translate into German: The train leaves at seven in the morning.\n",
)
_CHAT = [{"role": "user", "content": "Name three primary colours."}]
_GREEDY = {"temperature": 0, "max_tokens": 16, "ignore_eos": True, "return_token_ids": True}
# The server's defaults may come from the model's generation_config.json.
_GREEDY |= {"repetition_penalty": 1}
# The largest logprob difference from PEFT in float32 that rounding explains.
TOLERANCES = {"float32": 1e-3, "float16": 0.1, "bfloat16": 0.6}
_QUANTISED_TOLERANCE = 1.5


@dataclass(frozen=True)
class Report:
    passed: bool
    dtype: str
    tokens: int
    # How many of the server's greedy tokens are PEFT's first choice too.
    agreeing_tokens: int
    largest_difference: float
    tolerance: float
    mean_difference: float
    # The same mean against the base model, which shows that the adapter was applied.
    mean_difference_to_base: float
    problems: list[str]


def run_verify(folders: Sequence[Path], options: Options, args: Namespace) -> None:
    transformers.logging.disable_progress_bar()
    server = Connection(args.url, args.api_key or args.admin_key, "--api-key or --admin-key")
    card = server.call("GET", "/v1/models")["data"][0]
    bodies = ({"model": args.name, "prompt": prompt} for prompt in args.prompt or PROMPTS)
    choices = [
        server.call("POST", "/v1/completions", json={**body, **_GREEDY, "logprobs": 0})["choices"][
            0
        ]
        for body in bodies
    ]
    base_source = args.model or read_config(folders[0]).base_model_name_or_path or card["id"]
    reference = Reference.load(base_source)
    base_rows = _rows(reference, choices)
    reference.adapt(folders, options)
    tolerance = _QUANTISED_TOLERANCE if card["quantization"] else TOLERANCES[card["dtype"]]
    served = server.call("GET", f"/v1/models/{quote(args.name)}").get("digests", [])
    report = _compare(
        choices,
        _rows(reference, choices),
        base_rows,
        card["dtype"],
        tolerance if args.tolerance is None else args.tolerance,
        _template_problems(server, args.name, folders, base_source)
        + digest_problems(served, folders, options, card, base_source),
    )
    if args.json:
        print(json.dumps(asdict(report), indent=2))
    else:
        _show(report)
    if not report.passed:
        sys.exit(1)


def _rows(reference: Reference, choices: Sequence[Json]) -> torch.Tensor:
    """`[generated tokens, vocabulary]`."""
    rows = []
    for choice in choices:
        tokens = choice["prompt_token_ids"] + choice["token_ids"]
        try:
            rows.append(reference.logprobs(tokens[:-1])[-len(choice["token_ids"]) :])
        except IndexError as error:
            raise RefusalError("the server runs another base model; give it as --model") from error
    return torch.cat(rows)


def _compare(
    choices: Sequence[Json],
    rows: torch.Tensor,
    base_rows: torch.Tensor,
    dtype: str,
    tolerance: float,
    other_problems: list[str],
) -> Report:
    problems = []
    tokens = torch.tensor([token for choice in choices for token in choice["token_ids"]])
    served = torch.tensor([x for choice in choices for x in choice["logprobs"]["token_logprobs"]])
    expected, of_base = (table[range(len(tokens)), tokens] for table in (rows, base_rows))
    difference, to_base = (served - expected).abs(), (served - of_base).abs()
    # Both sides of a near tie may be off, so a token may trail PEFT's best by twice the tolerance.
    if not max(difference.max(), (rows.amax(-1) - expected).max() / 2) <= tolerance:
        problems.append("the difference is more than rounding explains")
    if not difference.mean() < to_base.mean():
        problems.append(
            "the answers are as close to the base model's; if the adapter changes little on these "
            "texts, give others with --prompt"
        )
    problems += other_problems
    return Report(
        passed=not problems,
        dtype=dtype,
        tokens=len(tokens),
        agreeing_tokens=int((rows.argmax(-1) == tokens).sum()),
        largest_difference=float(difference.max()),
        tolerance=tolerance,
        mean_difference=float(difference.mean()),
        mean_difference_to_base=float(to_base.mean()),
        problems=problems,
    )


def _template_problems(
    server: Connection, name: str, folders: Sequence[Path], base_source: str
) -> list[str]:
    """Whether a chat becomes the tokens that the adapter's own template gives."""
    base = Checkpoint(base_source)
    for templates in filter(None, (own_templates(folder, base) for folder in folders)):
        expected = base.tokenizer.apply_chat_template(
            _CHAT,
            chat_template=choose(templates, has_tools=False),
            add_generation_prompt=True,
            return_dict=False,
        )
        counted = server.call("POST", "/tokenize", json={"model": name, "messages": _CHAT})
        if counted["tokens"] != expected:
            return ["the server does not use the source's chat template"]
    return []


def _show(report: Report) -> None:
    console.print(
        f"{report.agreeing_tokens} of {report.tokens} greedy tokens agree with PEFT.\n"
        f"Largest logprob difference: {report.largest_difference:.2g} (limit {report.tolerance:g} "
        f"in {report.dtype}).\nMean difference: {report.mean_difference:.2g} to PEFT, "
        f"{report.mean_difference_to_base:.2g} to the base model."
    )
    verdict = "Passed." if report.passed else f"Failed: {'; and '.join(report.problems)}."
    console.print(verdict, style="green" if report.passed else "red", soft_wrap=True)
