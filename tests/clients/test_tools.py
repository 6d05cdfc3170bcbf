"""lm-eval, guidellm and schemathesis, as commands against a real server."""

import json
import os
import random
import re
import subprocess
import sys

import pytest
import yaml
from transformers import AutoTokenizer

from tests.clients.conftest import ADMIN_KEY, API_KEY
from tests.support.parity import TOLERANCES, concurrently
from tests.support.services import RIGS

pytestmark = pytest.mark.slow
WORDS = ["red", "green", "blue", "one", "three", "seven", "cat", "horse", "tree", "river"]
OUR_ROUTES = (
    r"^/v1/(adapters|slots|activations|models|(un)?load_lora_adapter"
    r"|exports|events|usage|keys|caller|apply|drafts|marks|quotas|purge|store-check)"
)


def run(module, *arguments, cwd):
    env = {"PYTHONPATH": str(RIGS / "clients"), "HF_HOME": str(cwd), "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        [sys.executable, "-m", module, *map(str, arguments)],
        env={**os.environ, **env, "OPENAI_API_KEY": API_KEY},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout


def test_lm_eval_scores_as_peft_does(server, llama_zoo, tmp_path_factory):
    """Each run spends most of its time on imports, so they run side by side."""
    cases = []
    for model in ("long", "wide"):
        folder = tmp_path_factory.mktemp(model)
        cases.append((server, llama_zoo, model, write_task(llama_zoo, model, folder), folder))
    concurrently(assert_lm_eval, cases)


def write_task(llama_zoo, model, folder):
    tokenizer, chance = AutoTokenizer.from_pretrained(llama_zoo.model), random.Random(0)

    def score(model, question, choice):
        start, tokens = len(tokenizer.encode(question)), tokenizer.encode(f"{question} {choice}")
        rows = llama_zoo.logprobs(model, tokens[:-1])[start - 1 :]
        return float(rows[range(len(rows)), tokens[start:]].sum())

    # The right answer is the one that PEFT prefers with this adapter.
    documents = []
    for _ in range(16):
        question = " ".join(chance.choices(WORDS, k=chance.randint(2, 12)))
        choices = chance.sample([word for word in WORDS if len(word) == 5], 4)
        scores = [score(model, question, choice) for choice in choices]
        documents.append({"question": question, "choices": choices, "scores": scores})
        documents[-1]["on_base"] = score("base", question, choices[0])
        documents[-1]["answer"] = scores.index(max(scores))
    (folder / "test.jsonl").write_text("\n".join(map(json.dumps, documents)))
    task = {"task": "words", "dataset_path": "json", "test_split": "test"}
    task |= {"dataset_kwargs": {"data_files": {"test": "test.jsonl"}}}
    task |= {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "answer"}
    (folder / "words.yaml").write_text(yaml.safe_dump(task))
    return documents


def assert_lm_eval(server, llama_zoo, model, documents, folder):
    client = f"model={model},base_url={server.url}/v1/completions,tokenizer={llama_zoo.model}"
    flags = ["--model", "local-completions", "--model_args", client, "--batch_size", 16]
    flags += ["--tasks", "words.yaml", "--log_samples", "--output_path", "out"]
    run("lm_eval", *flags, cwd=folder)

    (results,), (samples,) = (folder.glob(f"out/*/{kind}_*") for kind in ("results", "samples"))
    assert json.loads(results.read_text())["results"]["words"]["acc,none"] == 1
    samples = list(map(json.loads, samples.read_text().splitlines()))
    assert len(samples) == len(documents)
    for sample in samples:
        served, document = [float(reply[0]) for reply in sample["filtered_resps"]], sample["doc"]
        assert served == pytest.approx(document["scores"], abs=TOLERANCES["float32"])
        assert abs(served[0] - document["on_base"]) > 2e-3


def test_guidellm(server, llama_zoo, tmp_path):
    before = server.show("qv")["use"]["requests"]
    backend = f"kind=openai_http,target={server.url},model=qv+short,api_key={API_KEY}"
    flags = ["--backend", backend, "--tokenizer", f"kind=hf_auto,model={llama_zoo.model}"]
    flags += [
        "--profile",
        "kind=concurrent,streams=4",
        "--constraint",
        "kind=max_requests,count=16",
    ]
    flags += ["--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=8"]
    run("guidellm", "run", *flags, "--output", "kind=json,path=report.json", cwd=tmp_path)
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    totals = benchmark["metrics"]["request_totals"]
    assert (totals["successful"], totals["errored"], totals["incomplete"]) == (16, 0, 0)
    assert benchmark["metrics"]["output_token_count"]["successful"]["mean"] == 8
    assert server.show("qv")["use"]["requests"] == before + 16


def test_schemathesis_finds_no_server_error_on_our_routes(server, tmp_path):
    """It comes last, since it removes adapters that it finds listed."""
    flags = ["--include-path-regex", OUR_ROUTES, "--header", f"Authorization: Bearer {ADMIN_KEY}"]
    flags += ["--checks", "not_a_server_error,response_schema_conformance", "--seed", 0]
    flags += ["--max-examples", 40, "--phases", "coverage,fuzzing", "--generation-database", "none"]
    report = run("schemathesis.cli", "run", f"{server.url}/openapi.json", *flags, cwd=tmp_path)
    assert re.search(r"Tested: 30\b", report), report
    assert server.complete("base", [5, 6])["usage"]["completion_tokens"] == 6
