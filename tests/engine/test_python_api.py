"""`adapter_server.LLM`, and models without a tokenizer."""

import asyncio
import shutil
import subprocess
import sys

import numpy as np
import peft
import psutil
import pytest
import torch

from adapter_commons.catalog.records import Origin
from adapter_commons.store.folder import open_store
from adapter_server import LLM, LoRARequest, PromptAdapterRequest, RefusalError, SamplingParams
from tests.support.activated import INVOCATION, Invoked, activated_zoo
from tests.support.classifiers import Classifiers
from tests.support.mixes import with_pefts_sums
from tests.support.parity import TOLERANCES, gap_to_peft, random_tokens
from tests.support.pooled import expected_vector
from tests.support.server import ONE_PROCESS, ROOT, SMALL_CACHE, Server, as_prompt_embeds
from tests.support.tensors import OUTPUTS, embeds_of, expected_activations, rows_of
from tests.unit.test_store import add, canonical

pytestmark = pytest.mark.slow
EXACT = TOLERANCES["float32"]
PROMPT = random_tokens("python", 40)
GREEDY = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="class")
def llm(llama_zoo):
    settings = {"enable_prompt_adapter": True, "max_prompt_adapter_token": 100, "max_loras": 1}
    settings |= {"max_prompt_adapters": 1, "max_waiting_requests": 4, "dtype": torch.float32}
    settings |= {"enable_prefix_adapters": True, "enable_prompt_embeds": True}
    settings |= {"default_chat_template_kwargs": {"mark": "Q"}}
    with LLM(llama_zoo.model, max_embedding_adapters=1, **settings) as llm:
        for name, folder in (llama_zoo.prompts | llama_zoo.loras).items():
            llm.add_adapter(name, folder)
        yield llm
    assert not [p for p in psutil.Process().children(recursive=True) if "VLLM" in p.name()]
    with pytest.raises(RefusalError, match="is closed"):
        llm.generate("a")


def assert_answers(zoo, outputs, models):
    for output, model in zip(outputs, models, strict=True):
        (choice,) = output.outputs
        scores = [
            top[id].logprob for id, top in zip(choice.token_ids, choice.logprobs, strict=True)
        ]
        served = {"token_ids": list(choice.token_ids), "logprobs": {"token_logprobs": scores}}
        assert len(output.prompt_token_ids) == len(PROMPT)
        assert gap_to_peft(zoo, model or "base", PROMPT, served) <= EXACT, model


class TestLLM:
    def test_one_adapter_for_each_prompt(self, llm, llama_zoo, capsys):
        models = ["wide", None, "long", "qv+prefix", "table", "ends", "twin-a+patterned"] * 3
        outputs = llm.generate([PROMPT] * len(models), GREEDY, adapter=models)
        assert_answers(llama_zoo, outputs, models)
        assert "21/21" in capsys.readouterr().err

    def test_activated_loras_and_scores_from_the_cache(self, llm, llama_zoo):
        zoo, prompt = activated_zoo(llama_zoo.model, llama_zoo.folder), [*PROMPT, *INVOCATION, 9]
        llm.add_adapter("judge", zoo.loras["judge"])
        llm.generate([PROMPT], GREEDY)
        scoring = SamplingParams(max_tokens=1, prompt_logprobs=0)
        prompts, names, firsts = [prompt, PROMPT, prompt], ["judge", "judge", None], [38, 39, 35]
        firsts[0] = np.int64(firsts[0])
        outputs = llm.generate(prompts, scoring, adapter=names, score_from=firsts)
        assert [output.is_activated for output in outputs] == [True, False, None]
        for output, tokens, name, first in zip(outputs, prompts, names, firsts, strict=True):
            assert (output.num_cached_tokens, output.prompt_logprobs[:first]) == (
                32,
                [None] * first,
            )
            rows = Invoked(zoo, tokens).logprobs(name or "base", tokens)
            for at in range(first, len(tokens)):
                found = output.prompt_logprobs[at][tokens[at]].logprob
                assert found == pytest.approx(float(rows[at - 1, tokens[at]]), abs=EXACT)
        with pytest.raises(RefusalError, match="also give prompt_logprobs"):
            llm.generate([PROMPT], GREEDY, score_from=3)

    def test_classify(self, llm, llama_zoo, tmp_path):
        heads = Classifiers(llama_zoo.model, tmp_path)
        soft = heads.add("soft", peft.PromptTuningConfig(num_virtual_tokens=3), labels=2)
        llm.add_adapter("soft", soft, label_names=["no", "yes"])
        for name in ("a", "b"):
            llm.add_adapter(name, heads.add(name, peft.LoraConfig()))
        names = ["a", "soft", "b"] * 5
        prompts = [random_tokens(at, 3 + at) for at in range(len(names))]
        for at, found in enumerate(llm.classify(prompts, adapter=names)):
            expected = heads.logits(names[at], prompts[at]).tolist()
            assert (found.index, found.logits) == (at, pytest.approx(expected, abs=EXACT))
        assert llm.classify("A text", adapter="soft")[0].label in ("no", "yes")
        with pytest.raises(RefusalError, match="is a classifier"):
            llm.generate("a", adapter="a")
        with pytest.raises(RefusalError, match="is no classifier"):
            llm.classify("a", adapter="wide")
        for name in heads.folders:
            llm.remove_adapter(name)

    def test_embed_and_score(self, llm, llama_zoo):
        modes = {"wide": "mean", "qv": "lasttoken"}
        for name, pooling in modes.items():
            llm.add_adapter(f"{name}-vectors", llama_zoo.loras[name], pooling=pooling)
        names, texts = ["wide", "qv", "wide"], ["One text", "Another", "A third"]
        tokens = [llm.get_tokenizer().encode(text) for text in texts]
        for at, found in enumerate(llm.embed(texts, adapter=[f"{n}-vectors" for n in names])):
            expected = expected_vector(llama_zoo, names[at], modes[names[at]], tokens[at]).tolist()
            assert (found.index, found.model) == (at, f"{names[at]}-vectors@1")
            assert found.embedding == pytest.approx(expected, abs=EXACT)
        first, *others = (expected_vector(llama_zoo, "wide", "mean", ids) for ids in tokens)
        scores = [each.score for each in llm.score(texts[0], texts[1:], adapter="wide-vectors")]
        assert scores == pytest.approx([float(first @ other) for other in others], abs=EXACT)
        with pytest.raises(RefusalError, match="the base model is no embedder"):
            llm.embed("a")
        for name in modes:
            llm.remove_adapter(f"{name}-vectors")

    def test_it_works_within_a_running_event_loop(self, llm, llama_zoo):
        async def notebook_cell():
            return llm.generate(PROMPT, GREEDY, adapter="short", use_tqdm=False)

        assert_answers(llama_zoo, asyncio.run(notebook_cell()), ["short"])

    def test_token_ids_may_be_a_tensor_or_an_array(self, llm, llama_zoo):
        ids = torch.tensor(PROMPT)
        prompts = [{"prompt_token_ids": given} for given in (ids, ids.numpy(), list(ids))]
        models = ["short", None, "qv"]
        assert_answers(llama_zoo, llm.generate(prompts, GREEDY, adapter=models), models)

    def test_the_request_objects_of_vllm_0_9(self, llm, llama_zoo):
        lora = LoRARequest("my lora", 1, str(llama_zoo.loras["qv"]))
        prompt = PromptAdapterRequest("my prompt", 1, str(llama_zoo.prompts["long"]), 100)
        prompts = [{"prompt_token_ids": PROMPT}] * 2
        outputs = llm.generate(
            prompts, GREEDY, lora_request=[lora, None], prompt_adapter_request=prompt
        )
        assert_answers(llama_zoo, outputs, ["qv+long", "long"])
        assert [output.lora_request for output in outputs] == [lora, None]
        wrong = PromptAdapterRequest("short", 2, str(llama_zoo.prompts["short"]), 8)
        with pytest.raises(RefusalError, match="has 3 virtual tokens, not 8"):
            llm.generate("a", prompt_adapter_request=wrong)

    def test_rows_in_and_activations_out(self, llm, llama_zoo):
        rows, embeds = rows_of(llama_zoo, "short"), {"prompt_embeds": embeds_of(llama_zoo, PROMPT)}
        outputs = llm.generate(
            [PROMPT, embeds, embeds, PROMPT],
            GREEDY,
            adapter=[None, "wide", "qv", "qv"],
            soft_prompt=[rows, None, rows.numpy(), rows.tolist()],
        )
        assert_answers(llama_zoo, outputs, ["short", "wide", "qv+short", "qv+short"])
        assert_answers(
            llama_zoo, llm.generate([PROMPT] * 2, GREEDY, soft_prompt=rows.tolist()), ["short"] * 2
        )
        found = llm.activations(PROMPT, [0, 1], OUTPUTS, adapter="wide", soft_prompt=rows)
        actual = {f"{at}.{name}": t for at, by in found.layers.items() for name, t in by.items()}
        expected = expected_activations(llama_zoo, "wide+short", PROMPT)
        torch.testing.assert_close(actual, expected, atol=EXACT, rtol=0)

    def test_a_chat_uses_the_adapters_template(self, llm, llama_zoo, tmp_path):
        folder = shutil.copytree(llama_zoo.prompts["short"], tmp_path / "own")
        (folder / "chat_template.jinja").write_text("{{ mark }}: {{ messages[0].content }}")
        assert llm.add_adapter("own", folder).has_chat_template
        outputs = llm.chat([[{"role": "user", "content": "hi"}]] * 2, adapter=["own", "long"])
        texts = [llm.get_tokenizer().decode(output.prompt_token_ids) for output in outputs]
        assert texts == ["Q: hi", "<s>user: hi\nbot:"]

    def test_mixes(self, llm, llama_zoo, tmp_path):
        zoo = with_pefts_sums(llama_zoo, tmp_path, {"sum": {"wide": 0.7, "qv": 0.3}})
        mixes = ["0.7*wide+0.3*qv", "1*qv", "qv*.3 + wide*.7 + short"]
        outputs = llm.generate([PROMPT] * 3, GREEDY, adapter=mixes)
        assert_answers(zoo, outputs, ["sum", "qv", "sum+short"])
        with pytest.raises(RefusalError, match="too large"):
            llm.generate([PROMPT], GREEDY, adapter="1e300*qv")

    def test_the_lifecycle(self, llm, llama_zoo):
        llm.compose_adapters("mine", "qv", "short")
        assert llm.merge_adapters("mine", {"wide": 1}).version == 2
        assert llm.rollback_adapter("mine").version == 1
        outputs = llm.generate([PROMPT] * 2, GREEDY, adapter=["mine", "mine@2"])
        assert_answers(llama_zoo, outputs, ["qv+short", "wide"])
        llm.remove_adapter("mine")
        assert "mine" not in [adapter.name for adapter in llm.list_adapters()]

    def test_a_live_model_is_staged_promoted_and_exported(self, llm, llama_zoo, tmp_path):
        llm.add_adapter("pushed", llama_zoo.reference("qv"))
        staged = llm.add_adapter("pushed", llama_zoo.reference("long"), activate=False, warm=True)
        llm.update_adapter("pushed", aliases={"next": staged.added_version}, if_match=staged.etag)
        llm.add_adapter("again", llm.export_adapter("pushed@next", tmp_path / "export"))
        outputs = llm.generate([PROMPT] * 3, GREEDY, adapter=["pushed", "pushed@next", "again"])
        assert_answers(llama_zoo, outputs, ["qv", "long", "long"])
        found = [(event.actor, event.action) for event in llm.list_events("pushed")]
        assert found == [("python", action) for action in ("add", "stage", "update")]
        for name in ("pushed", "again"):
            llm.remove_adapter(name)

    def test_it_sleeps_and_wakes(self, llm, llama_zoo):
        llm.sleep()
        with pytest.raises(RefusalError, match="wake_up"):
            llm.generate([PROMPT], GREEDY)
        llm.wake_up()
        assert_answers(llama_zoo, llm.generate([PROMPT], GREEDY, adapter="qv+long"), ["qv+long"])

    def test_a_refusal_comes_before_any_work(self, llm):
        def requests():
            return sum(adapter.use.requests for adapter in llm.list_adapters())

        before, negative = requests(), {"prompt_token_ids": [-100], "prompt_is_token_ids": [1]}
        for prompt, adapter, words in [
            ("a", ["wide", "lonk"], "did you mean 'long'"),
            ("a", ["wide"], "1 entries for 2 prompts"),
            ({"prompt_token_ids": [5] * 450}, ["wide", "long"], "shorten the prompt by 39"),
            ({"prompt_token_ids": [5, 6.0]}, "long", "whole numbers"),
            ({"prompt_token_ids": torch.tensor([PROMPT])}, "long", "one flat list"),
            ({"prompt_embeds": torch.ones(2, 128).to_sparse()}, "wide", "sparse"),
            ({"prompt_embeds": torch.ones(1, 128), **negative}, "wide", "token -100"),
        ]:
            with pytest.raises(RefusalError, match=words):
                llm.generate(["a", prompt], adapter=adapter)
        assert requests() == before


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"max_lora": 2}, "did you mean 'max-loras'"), ({"max_prompt_adapters": 0}, "above 0")],
)
def test_a_bad_setting_is_a_refusal(tiny_llama, settings, words):
    with pytest.raises(RefusalError, match=words):
        LLM(tiny_llama, **settings)


def test_a_servers_store_is_left_as_it_was(llama_zoo, tmp_path):
    with open_store(tmp_path, llama_zoo.model, 5) as folder:
        add(folder, "flagged", canonical(1), Origin.FLAG, "files")
        before = folder.catalog.changes()
    settings = {"store": tmp_path, "dtype": "float32", "kv_cache_memory_bytes": "128M"}
    with LLM(llama_zoo.model, **settings) as llm:
        for name in ("qv", "wide"):
            lora = LoRARequest(name, len(name), str(llama_zoo.loras[name]))
            assert_answers(llama_zoo, llm.generate(PROMPT, GREEDY, lora_request=lora), [name])
        assert [adapter.name for adapter in llm.list_adapters()] == ["flagged"]
    with open_store(tmp_path, llama_zoo.model, 5) as folder:
        assert folder.catalog.changes() == before


@pytest.mark.wide
def test_the_example_which_has_no_main_guard():
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples" / "python_api.py"], text=True
    )
    both = repr('{"topic": "food", "mood": "negative"}')
    assert output.splitlines()[-2:] == [f"topic+mood: {both}", f"by request objects: {both}"]


def test_a_model_without_a_tokenizer_takes_tensors_or_ids_and_gives_ids(llama_zoo, tmp_path):
    without = shutil.ignore_patterns("tokenizer*", "*.jinja")
    model = shutil.copytree(llama_zoo.model, tmp_path / "tiny-llama", ignore=without)
    flags = [model, *llama_zoo.flags()[1:], "--dtype", "float32", "--skip-tokenizer-init"]
    flags += ["--enable-prompt-embeds", "--max-embedding-adapters", 1, *SMALL_CACHE]
    ids = {"return_tokens_as_token_ids": True}
    with Server(flags, ONE_PROCESS) as server:
        embeds = as_prompt_embeds(embeds_of(llama_zoo, PROMPT))
        rows = rows_of(llama_zoo, "short").tolist()
        for reference, reply in [
            ("qv+long", server.complete("qv+long", PROMPT, **ids)),
            ("qv", server.complete("qv", None, prompt_embeds=embeds, **ids)),
            ("short", server.complete("base", PROMPT, soft_prompt=rows, **ids)),
        ]:
            assert gap_to_peft(llama_zoo, reference, PROMPT, reply["choices"][0]) <= EXACT
        assert server.post("/v1/activations", prompt=PROMPT, layers=[0])["token_ids"] == PROMPT
        for route, body in [("/v1/activations", {"layers": [0]}), ("/v1/completions", {})]:
            reply = server.http.post(route, json={"prompt": "text", **body})
            assert (reply.status_code, "tokenizer" in reply.text) == (400, True)
