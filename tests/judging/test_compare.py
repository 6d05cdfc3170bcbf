"""`compare` on a live server, against PEFT, sentence-transformers and TRL."""

import json
import os
import subprocess
import sys
from statistics import fmean

import pytest
import torch

from adapter_server import Client
from tests.judging.conftest import API_KEY, LESSONS
from tests.support.classifiers import Classifiers
from tests.support.embedders import PROMPTS, Embedders
from tests.support.models import byte_tokenizer
from tests.support.releases import RIGS
from tests.support.saved import lora
from tests.support.server import ROOT

TOKENIZER = byte_tokenizer()


def verdicts(model):
    return {each["measure"]: each["verdict"] for each in model["comparison"]["differences"]}


def test_a_version_that_answers_rubbish_is_worse_and_keeps_that(
    cli, client, versions, data, good, llama_zoo
):
    name, file = versions(good, llama_zoo.loras["qv"]), data(LESSONS)
    etag = client.get_adapter(name).etag
    ran = cli("compare", name, f"{name}@2", "base", "--data", file, "--json")
    old, new, base = ran.json["models"]
    assert (ran.code, ran.json["verdict"], old["versions"]) == (1, "worse", f"{name}@1")
    rates = ("exact_match", "valid_json", "did_not_stop")
    assert [old[each] for each in (*rates, "length")] == [1, 1, 0, 11]
    assert [verdicts(new)[each] for each in ("loss", *rates)] == ["worse"] * 4
    assert (base["model"], verdicts(base)["agreement"]) == ("base", None)

    kept = client.get_adapter(name)
    assert kept.versions[1].comparison.model_dump(mode="json") == new["comparison"]
    assert (kept.etag, kept.versions[0].comparison) == (etag, None)
    assert "n=" not in kept.model_dump_json()
    assert f"{name}@2 is worse than {name}@1." in cli("show", name).out

    ran = cli("compare", f"{name}@2", f"{name}@1", "--data", file)
    assert (ran.code, f"{name}@1 is better than {name}@2." in ran.out) == (0, True)
    assert cli("compare", name, f"{name}@2", "--data", file, "--max-loss-increase", 99).code == 0
    ran = cli("compare", name, name, "--data", file, "--json", key=API_KEY)
    assert (ran.code, ran.json["verdict"]) == (0, "tie")
    assert "is not kept" in ran.json["notes"][0]


@pytest.mark.parametrize("kind", ["qv", "short", "ends"])
def test_the_loss_is_pefts_on_the_completions(cli, versions, data, llama_zoo, kind):
    rows = [{"prompt": "Q" * (3 + 19 * n), "completion": " é" * (n + 1)} for n in range(9)]
    name, losses = versions((llama_zoo.loras | llama_zoo.prompts)[kind]), {}
    ran = cli("compare", "base", name, "--data", data(rows), "--json", "--max-new-tokens", 0)
    for model, found in zip(("base", kind), ran.json["models"], strict=True):
        losses[model] = []
        for row in rows:
            ids = TOKENIZER.encode(f"{row['prompt']}{row['completion']}</s>")
            scores = llama_zoo.logprobs(model, ids)
            losses[model].append(
                [-scores[at - 1, ids[at]] for at in range(len(row["prompt"]), len(ids))]
            )
        assert found["loss"] == pytest.approx(
            fmean(x for own in losses[model] for x in own), abs=1e-4
        )
    rises = {
        at: fmean(new) - fmean(old)
        for at, (old, new) in enumerate(zip(*losses.values(), strict=True), 1)
    }
    worst = [line for line in sorted(rises, key=rises.get, reverse=True) if rises[line] > 0]
    assert [row["line"] for row in found["comparison"]["worst_rows"]] == worst


def test_few_rows_decide_nothing_and_bad_ones_are_named(cli, versions, data, good, llama_zoo):
    name = versions(good, llama_zoo.loras["qv"])
    models, long = (name, f"{name}@2"), {"prompt": "a" * 600, "completion": "b"}
    ran = cli("compare", *models, "--data", data(LESSONS[:3]))
    assert (ran.code, "too few rows to decide" in ran.out) == (0, True)
    file = data([*LESSONS, {"prompt": "a", "completion": 5}, long])
    ran = cli("compare", *models, "--data", file)
    assert (ran.code, "line 13: `completion` is not a text" in ran.err) == (2, True)
    ran = cli("compare", *models, "--data", file, "--skip-bad-rows", "--json")
    assert (ran.code, [each["line"] for each in ran.json["skipped"]]) == (1, [13, 14])
    ran = cli("compare", *models, "--data", data([{"text": "a", "label": 1}]))
    assert (ran.code, "is for a classifier" in ran.err) == (2, True)


@pytest.mark.parametrize(
    "odd",
    [
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {"prompt": "a", "completion": "zq" * 250},
        {"prompt": "a", "completion": "b" * 2**21},
    ],
    ids=["a preference", "a long row", "a row over the limit"],
)
def test_one_odd_row_does_not_hide_a_worse_loss(cli, versions, data, good, llama_zoo, odd):
    name = versions(good, llama_zoo.loras["qv"])
    flags = ("--data", data([*LESSONS, odd]), "--max-new-tokens", 0)
    assert cli("compare", name, f"{name}@2", *flags).code == 1


def test_a_tenant_sees_no_comparison_with_a_stranger(server, cli, client, versions, data, good):
    own, other = (versions(good, name=name) for name in ("mine/bot", "theirs/bot"))
    tenant = Client(server.url, client.create_key("mine", "mine/").key)
    for incumbent, is_shown in (("base", True), (other, False)):
        cli("compare", incumbent, own, "--data", data(LESSONS), "--max-new-tokens", 0)
        assert bool(tenant.get_adapter(own).versions[0].comparison) == is_shown


def test_a_version_that_overflows_is_worse(cli, versions, data, good, hostile):
    name = versions(good, hostile["diverged"])
    flags = ("--data", data(LESSONS), "--json", "--max-loss-increase", 99)
    ran = cli("compare", name, f"{name}@2", *flags)
    new = ran.json["models"][1]
    assert (ran.code, verdicts(new), len(new["refused"])) == (1, {"failed": "worse"}, 12)


def test_preferences_are_judged_by_accuracy(cli, versions, data, good, llama_zoo):
    rows = [{"prompt": r["prompt"], "chosen": r["completion"], "rejected": "no"} for r in LESSONS]
    name = versions(good, llama_zoo.loras["qv"])
    ran = cli("compare", name, f"{name}@2", "--data", data(rows), "--json")
    old, new = ran.json["models"]
    assert (old["preference_accuracy"], new["preference_accuracy"], ran.code) == (1, 0, 1)
    assert (verdicts(new)["preference_accuracy"], verdicts(new)["loss"]) == ("worse", None)


def test_classifiers_from_a_spreadsheet(cli, client, versions, tiny_llama, tmp_path):
    heads, names = Classifiers(tiny_llama, tmp_path), ["a", "b", "c"]
    name = versions(heads.add("first", lora()))
    client.add_adapter(name, heads.folders["first"], label_names=names)
    client.add_adapter(name, heads.add("second", lora()), label_names=names, activate=False)
    texts = [f"{'é; ' * n}{chr(65 + n)}" for n in range(24)]
    logits = [
        torch.stack([heads.logits(each, TOKENIZER.encode(t)) for t in texts])
        for each in heads.folders
    ]
    labels = logits[0].argmax(1)
    lines = [
        f'"{text}";{names[at] if at % 2 else int(at)}\r\n'
        for text, at in zip(texts, labels, strict=True)
    ]
    (file := tmp_path / "rows.csv").write_text("Text;Label\r\n" + "".join(lines), "utf-8-sig")
    ran = cli("compare", name, f"{name}@3", "--data", file, "--json")
    for found, own in zip(ran.json["models"], logits, strict=True):
        assert found["accuracy"] == pytest.approx((own.argmax(1) == labels).float().mean().item())
        assert found["loss"] == pytest.approx(
            torch.nn.functional.cross_entropy(own, labels).item(), abs=1e-4
        )
    assert (ran.code, verdicts(found)["accuracy"]) == (1, "worse")


def test_an_embedder_and_a_reranker_rank_as_sentence_transformers(
    cli, versions, data, tiny_llama, tmp_path
):
    saved = Embedders(tiny_llama, tmp_path)
    names = [
        versions(saved.add("e", "mean", chat=False, prompts=PROMPTS)),
        versions(saved.add_reranker("r")),
    ]
    queries, texts = (
        [f"{start} {chr(97 + n) * 9}" for n in range(9)] for start in ("Is it", "It is")
    )
    rows = [{"anchor": query, "positive": text} for query, text in zip(queries, texts, strict=True)]
    asked, given = (
        saved.vectors("e", queries, prompt_name="query"),
        saved.vectors("e", texts, prompt_name="document"),
    )
    pairs = saved.scores("r", [(query, text) for query in queries for text in texts]).view(9, 9)
    ran = cli("compare", *names, "--data", data(rows), "--json")
    for found, scores in zip(ran.json["models"], (asked @ given.T, pairs), strict=True):
        ranks = (scores >= scores.diag()[:, None]).sum(1)
        assert found["mrr"] == pytest.approx((1 / ranks).mean().item())
        assert found["ndcg_at_10"] == pytest.approx((1 / torch.log2(ranks + 1)).mean().item())


@pytest.mark.slow
def test_the_figures_are_those_of_trls_evaluate(cli, versions, tiny_llama, tmp_path):
    env = os.environ | {"PYTHONPATH": str(RIGS / "trl/site-packages"), "HF_HUB_OFFLINE": "1"}
    script = ROOT / "tests/support/trl_evaluating.py"
    subprocess.run([sys.executable, "-P", script, tiny_llama, tmp_path], env=env, check=True)
    ours, theirs = {}, {}
    for adapter, file, flags, expected in json.loads((tmp_path / "expected.json").read_text()):
        name = versions(tmp_path / adapter)
        ran = cli("compare", name, name, "--data", tmp_path / f"{file}.jsonl", "--json", *flags)
        assert ran.code == 0, (file, ran.err)
        for measure, value in expected.items():
            case = f"{measure} of {adapter} on {file} {flags}"
            ours[case], theirs[case] = ran.json["models"][0][measure], value
    assert ours == pytest.approx(theirs, abs=1e-4)
