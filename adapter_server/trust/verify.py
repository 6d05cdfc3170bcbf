"""`adapter-server verify`: has the server generate, and PEFT score the same tokens."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from urllib.parse import quote

import torch
import transformers

from adapter_commons.errors import RefusalError
from adapter_commons.identity.mixes import is_mix, terms_in
from adapter_commons.identity.options import Options
from adapter_commons.sources.mlx_folder import has_mlx_weights
from adapter_server.client.api import Connection, Json
from adapter_server.terminal import console, say
from adapter_server.trust import vectors
from adapter_server.trust.chats import QUESTIONS, Speech, as_chat
from adapter_server.trust.classifiers import ClassifierReport, class_logits, compare_logits
from adapter_server.trust.digests import digest_problems, served_base
from adapter_server.trust.images import chat_about_image
from adapter_server.trust.mlx import as_peft
from adapter_server.trust.reference import Reference, read_config, without_shards

PROMPTS = (
    "The capital of France is",
    "Review: The soup was cold and the waiter was rude.\nSentiment:",
    "def fibonacci(n):\n",
    "Translate into German: The train leaves at seven in the morning.\n",
)
_GREEDY = {"temperature": 0, "max_tokens": 16, "return_token_ids": True}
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

    def __str__(self) -> str:
        return (
            f"{self.agreeing_tokens} of {self.tokens} greedy tokens agree with PEFT.\n"
            f"Largest logprob difference: {self.largest_difference:.2g} (limit {self.tolerance:g} "
            f"in {self.dtype}).\nMean difference: {self.mean_difference:.2g} to PEFT, "
            f"{self.mean_difference_to_base:.2g} to the base model."
        )


def run_verify(sources: Sequence[Path], options: Options, args: Namespace, scratch: Path) -> None:
    transformers.logging.disable_progress_bar()
    server = Connection(args.url, args.key, "--key")
    card = server.call("GET", "/v1/models")["data"][0]
    # MLX-LM's config mostly names a converted copy, which Transformers cannot load.
    named = (read_config(f).base_model_name_or_path for f in sources if not has_mlx_weights(f))
    base_source = args.model or next(named, None) or card["id"]
    folders = [
        as_peft(folder, served_base(card, base_source), scratch / str(at))
        if has_mlx_weights(folder)
        else without_shards(folder, scratch / str(at))
        for at, folder in enumerate(sources)
    ]
    own = server.call("GET", f"/v1/models/{quote(args.name)}")
    # All requests go to one version, even during a split or a change.
    subject = vectors.Subject(server, own.get("versions") or args.name, own, card)
    limit = _tolerance(subject) if args.tolerance is None else args.tolerance
    with_peft = partial(_verify_with_peft, sources=sources)
    verify = vectors.verify_encoder if vectors.is_encoder(folders, own) else with_peft
    report = verify(subject, folders, options, base_source, args.prompt or PROMPTS, limit)
    if args.json:
        print(json.dumps(asdict(report), indent=2))
    else:
        _show(report)
    if not report.passed:
        sys.exit(1)


def _tolerance(subject: vectors.Subject) -> float:
    usual, quantised = TOLERANCES, _QUANTISED_TOLERANCE
    if subject.card.get("pooling"):
        usual, quantised = vectors.TOLERANCES, vectors.QUANTISED_TOLERANCE
    return quantised if subject.base["quantization"] else usual[subject.base["dtype"]]


def _verify_with_peft(
    subject: vectors.Subject,
    folders: Sequence[Path],
    options: Options,
    base_source: str,
    prompts: Sequence[str],
    tolerance: float,
    sources: Sequence[Path],
) -> Report | ClassifierReport:
    server, model, classes = subject.server, subject.model, subject.card.get("classes") or {}
    # The labels' names are no part of the source, so the server's stand unless others are given.
    options = Options.model_validate(classes | options.model_dump(exclude_none=True))
    if any(folders[0].glob("value_head.*")) and not options.value_head:
        options = options.model_copy(update={"value_head": "reward" if classes else "ignore"})
    reference = Reference(base_source, folders, len(subject.label_names))
    speech = Speech(folders, base_source, None if classes else reference.end_tokens)
    limit, served = (subject.base["dtype"], tolerance), subject.card.get("digests", [])
    digests = partial(digest_problems, served, folders, options, subject.base, base_source, sources)
    if classes:
        reference.adapt(folders, options)
        logits = class_logits(server, model, reference, speech, prompts)
        return compare_logits(*logits, *limit, digests())
    texts = {text: _complete(server, model, text) for text in prompts}
    chats = {text: _chat(server, model, as_chat(text)) for text in QUESTIONS if speech.can_chat}
    choices = [*texts.values(), *chats.values()]
    if invocation := getattr(read_config(folders[0]), "alora_invocation_tokens", None):
        invoking = [choice["prompt_token_ids"] + invocation for choice in choices]
        choices += [_complete(server, model, tokens) for tokens in invoking]
    if subject.card.get("encodes_images"):
        choices.append(chat_about_image(partial(_chat, server, model), base_source))
    base_scores = _base_scores(reference, choices)
    terms = terms_in(model) if is_mix(model) else []
    reference.adapt(folders, options, [weight for _, weight in terms if weight is not None])
    rows = _without_banned(_rows(reference, choices), choices, folders, sorted(speech.ends))
    problems = speech.problems(server, model, texts, chats) + digests()
    return _compare(choices, rows, base_scores, *limit, problems)


def _complete(server: Connection, name: str, prompt: str | list[int]) -> Json:
    body = {"model": name, "prompt": prompt, **_GREEDY, "ignore_eos": True, "logprobs": 0}
    choice = server.call("POST", "/v1/completions", json=body)["choices"][0]
    return {**choice, "scores": choice["logprobs"]["token_logprobs"]}


def _chat(server: Connection, name: str, messages: list[Json]) -> Json:
    body = {"model": name, "messages": messages, **_GREEDY, "logprobs": True}
    reply = server.call("POST", "/v1/chat/completions", json=body)
    choice = reply["choices"][0]
    scores = [token["logprob"] for token in choice["logprobs"]["content"]]
    return {**choice, "prompt_token_ids": reply["prompt_token_ids"], "scores": scores}


def _base_scores(base: Reference, choices: Sequence[Json]) -> torch.Tensor:
    """For each generated token. The base model reads an added token as its last one."""
    last = base.logprobs([0]).shape[1] - 1
    fields = ("prompt_token_ids", "token_ids")
    known = [c | {key: [min(at, last) for at in c[key]] for key in fields} for c in choices]
    tokens = [token for choice in known for token in choice["token_ids"]]
    return _rows(base, known)[range(len(tokens)), tokens]


def _rows(reference: Reference, choices: Sequence[Json]) -> torch.Tensor:
    """`[generated tokens, vocabulary]`."""
    rows = []
    for choice in choices:
        tokens, new = choice["prompt_token_ids"] + choice["token_ids"], len(choice["token_ids"])
        try:
            rows.append(reference.logprobs(tokens, new, **choice.get("image", {}))[-new - 1 : -1])
        except IndexError as error:
            raise RefusalError(
                "the server has tokens that the source lacks; check --source and --model"
            ) from error
    return torch.cat(rows)


def _without_banned(
    rows: torch.Tensor, choices: Sequence[Json], folders: Sequence[Path], ends: list[int]
) -> torch.Tensor:
    """Minus infinity for each token that the source's generation settings rule out."""
    for folder in (folder for folder in folders if (folder / "generation_config.json").is_file()):
        saved = transformers.GenerationConfig.from_pretrained(folder)
        rules = transformers.LogitsProcessorList()
        if saved.bad_words_ids:
            rules.append(transformers.NoBadWordsLogitsProcessor(saved.bad_words_ids, ends or None))
        if saved.suppress_tokens:
            rules.append(transformers.SuppressTokensLogitsProcessor(saved.suppress_tokens))
        if saved.min_new_tokens and ends:
            rules.append(transformers.MinLengthLogitsProcessor(saved.min_new_tokens, ends))
        answers = (choice["token_ids"] for choice in choices)
        pasts = [torch.tensor([ids[:at]]).long() for ids in answers for at in range(len(ids))]
        rows = torch.cat([rules(past, row[None]) for past, row in zip(pasts, rows, strict=True)])
    return rows


def _compare(
    choices: Sequence[Json],
    rows: torch.Tensor,
    of_base: torch.Tensor,
    dtype: str,
    tolerance: float,
    other_problems: list[str],
) -> Report:
    problems = []
    tokens = torch.tensor([token for choice in choices for token in choice["token_ids"]])
    served = torch.tensor([x for choice in choices for x in choice["scores"]])
    expected = rows[range(len(tokens)), tokens]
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


def _show(report: Report | ClassifierReport | vectors.VectorReport) -> None:
    console.print(str(report))
    verdict = "Passed." if report.passed else f"Failed: {'; and '.join(report.problems)}."
    say(verdict, "green" if report.passed else "red")
