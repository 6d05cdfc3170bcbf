"""Embedders and rerankers on the engine that generates, against sentence-transformers."""

import base64

import numpy as np
import openai
import peft
import pytest
import torch
import transformers
from torch.nn.functional import normalize
from vllm.entrypoints.pooling.embed.protocol import CohereEmbedResponse, build_typed_embeddings

from adapter_server import Client, RefusalError
from tests.support.classifiers import Classifiers
from tests.support.embedders import PROMPTS, Embedders, scores_of
from tests.support.models import CONTEXT, WIDTH, save_tiny_model
from tests.support.parity import TOLERANCES, assert_parity, concurrently, random_tokens
from tests.support.pooled import vectors_of
from tests.support.saved import lora
from tests.support.server import ONE_PROCESS, SMALL_CACHE, Server
from tests.support.zoo import Zoo

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
EXACT, KEY = TOLERANCES["float32"], "admin-secret"
# The longest takes several steps, and is past the saved lengths.
TEXTS = ["é", "The soup was cold.", " The ferry leaves at nine. " * 9]
QUERY = "When does the ferry leave?"
CALLING = [{"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "sh"}}]}]


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedders")
    zoo = Zoo(save_tiny_model("llama", folder / "model"), folder)
    zoo.add_lora("chat")
    zoo.add_prompt("soft", 5)
    return zoo


@pytest.fixture(scope="module")
def embedders(zoo):
    made = Embedders(zoo.model, zoo.folder)
    made.add("last", prompts=PROMPTS, length=100)
    made.add("mean", "mean", chat=False, prompts=PROMPTS, include_prompt=False, normalize=False)
    options = {"prompts": PROMPTS, "default_prompt_name": "document", "truncate_dim": 20}
    made.add("dense", "mean", dense=24, length=70, **options)
    made.add_reranker("by-tokens", prompts={"strict": "Be strict."}, max_length=400)
    made.add_reranker("by-head", by_tokens=False, max_length=61)
    return made


@pytest.fixture(scope="module")
def server(zoo, embedders):
    given = [f"{name}={folder}" for name, folder in embedders.folders.items()]
    flags = [*zoo.flags(), "--lora-modules", *given, "--dtype", "float32", *SMALL_CACHE]
    flags += ["--admin-key", KEY, "--api-key", "client", "--adapter-roots", zoo.folder]
    flags += ["--max-loras", 3, "--max-num-seqs", 8, "--max-num-batched-tokens", 64]
    flags += ["--max-reply-mib", 1, "--enable-prefix-adapters", "--enable-scaled-adapters"]
    with Server(flags, ONE_PROCESS, KEY) as server:
        yield server
        assert "Exception in ASGI" not in server.log


@pytest.fixture(scope="module")
def admin(server):
    return Client(str(server.url), KEY)


def gap(found, expected):
    assert found.shape == expected.shape
    return float((found - expected).abs().max())


def similarities(model):
    options = {"batch_size": 1, "convert_to_tensor": True}
    sides = model.encode_query([QUERY], **options), model.encode_document(TEXTS, **options)
    return model.similarity(*sides)[0]


def test_all_answer_as_sentence_transformers_beside_generation(server, zoo, embedders):
    def check(name, prompt_name):
        if name.startswith("by-"):
            found = scores_of(server, name, QUERY, TEXTS, prompt_name=prompt_name)
            pairs = [(QUERY, text) for text in TEXTS]
            return found, lambda: embedders.scores(name, pairs, prompt_name=prompt_name)
        found = vectors_of(server, name, TEXTS, prompt_name=prompt_name)
        return found, lambda: embedders.vectors(name, TEXTS, prompt_name=prompt_name)

    cases = [(name, each) for name in ("last", "mean", "dense") for each in (None, *PROMPTS)]
    cases += [("by-tokens", None), ("by-tokens", "strict"), ("by-head", None)]
    with server.stream("chat", [5, 6] * 4, max_tokens=300):
        # The second time, the prefix cache knows every text.
        answers = concurrently(check, cases) + concurrently(check, cases)
        assert_parity(server, zoo, ["chat", "base", "soft"])
    gaps = [gap(found, expected()) for found, expected in answers]
    print(f"largest gap of an embedder or a reranker: {max(gaps):.2g}")
    assert max(gaps) <= EXACT, list(zip(cases, gaps, strict=False))


def test_the_reply_is_openais_and_names_its_version(server, embedders):
    body = {"model": "mean", "input": TEXTS[:2], "encoding_format": "base64", "dimensions": None}
    reply = server.http.post("/v1/embeddings", json=body)
    found, expected = reply.json(), embedders.vectors("mean", TEXTS[:2])
    assert found["model"] == reply.headers["X-Adapter-Versions"] == "mean@1"
    assert found["usage"]["total_tokens"] == len("".join(TEXTS[:2]).encode())
    for index, each in enumerate(found["data"]):
        values = torch.frombuffer(bytearray(base64.b64decode(each["embedding"])), dtype=torch.float)
        assert (each["index"], each["object"]) == (index, "embedding")
        assert gap(values, expected[index]) <= EXACT


def test_vllms_fields_for_the_bytes_and_the_length(server, embedders):
    expected = embedders.vectors("mean", TEXTS)
    body = {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    data = server.post("/v1/embeddings", model="mean", input=TEXTS, **body)["data"]
    halves = np.stack([np.frombuffer(base64.b64decode(each["embedding"]), ">f2") for each in data])
    assert gap(torch.tensor(halves.astype("float32")), expected) <= TOLERANCES["float16"]
    unit = vectors_of(server, "mean", TEXTS, use_activation=True)
    assert gap(unit, normalize(expected)) <= EXACT
    raw = vectors_of(server, "last", TEXTS, use_activation=False)
    assert gap(normalize(raw), embedders.vectors("last", TEXTS)) <= EXACT
    assert raw.norm(dim=1).min() > 2


def test_coheres_route_answers_in_vllms_forms(server, embedders):
    forms = ["float", "base64", "binary", "ubinary"]
    body = {"texts": TEXTS, "input_type": "query", "output_dimension": 16, "embedding_types": forms}
    reply = server.post("/v2/embed", model="last", **body)
    options = {"prompt_name": "query", "truncate_dim": 16, "normalize_embeddings": True}
    floats = reply["embeddings"]["float"]
    assert gap(torch.tensor(floats), embedders.vectors("last", TEXTS, **options)) <= EXACT
    parsed = CohereEmbedResponse.model_validate(reply)
    assert (parsed.embeddings, parsed.texts) == (build_typed_embeddings(floats, forms), TEXTS)
    for side, kept in (("START", "6789"), ("END", "0123")):
        reply = server.post(
            "/v2/embed", model="mean", texts=["0123456789"], truncate=side, max_tokens=4
        )
        found = torch.tensor(reply["embeddings"]["float"])
        assert gap(found, embedders.vectors("mean", [kept])) <= EXACT
        assert (reply["model"], reply["meta"]["billed_units"]) == ("mean@1", {"input_tokens": 4})


def test_openais_client(server, embedders):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="client", max_retries=0)
    reply = client.embeddings.create(model="last", input=TEXTS, extra_body={"prompt_name": "query"})
    found = torch.tensor([each.embedding for each in reply.data])
    assert gap(found, embedders.vectors("last", TEXTS, prompt_name="query")) <= EXACT


def test_dimensions_cut_a_vector_and_keep_it_normalised(server, embedders):
    expected = embedders.vectors("last", TEXTS, truncate_dim=16, normalize_embeddings=True)
    assert gap(vectors_of(server, "last", TEXTS, dimensions=16), expected) <= EXACT
    expected = embedders.vectors("mean", TEXTS, truncate_dim=16)
    assert gap(vectors_of(server, "mean", TEXTS, dimensions=16), expected) <= EXACT


@pytest.mark.parametrize("name", ["last", "mean"])
def test_an_instruction_takes_the_place_of_a_saved_prompt(server, embedders, name):
    expected = embedders.vectors(name, TEXTS, prompt="Find: ")
    assert gap(vectors_of(server, name, TEXTS, instruction="Find: "), expected) <= EXACT


def test_an_embedder_that_takes_messages_reads_a_chat(server, embedders):
    chat = [{"role": "user", "content": TEXTS[1]}, {"role": "assistant", "content": TEXTS[2]}]
    expected = embedders.vectors("last", [chat], prompt_name="query")
    found = vectors_of(server, "last", None, messages=chat, prompt_name="query")
    assert gap(found, expected) <= EXACT


@pytest.mark.parametrize(
    ("pooling", "config"),
    [
        ("lasttoken", None),
        ("mean", None),
        ("lasttoken", peft.PromptTuningConfig(num_virtual_tokens=7)),
        ("mean", peft.PrefixTuningConfig(num_virtual_tokens=6)),
        ("mean", peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=[])),
    ],
)
def test_a_bare_folder_takes_options(server, admin, embedders, pooling, config):
    if config:
        config.task_type = "FEATURE_EXTRACTION"
    admin.add_adapter("bare", embedders.add_bare("bare", config), pooling=pooling)
    prompts = [random_tokens(length, length) for length in (1, 3, 150)]
    states = [embedders.hidden_states("bare", ids)[-len(ids) :] for ids in prompts]
    pooled = torch.stack([each.mean(0) if pooling == "mean" else each[-1] for each in states])
    for _ in range(2):
        assert gap(vectors_of(server, "bare", prompts), normalize(pooled)) <= EXACT


def test_a_pinned_version_keeps_its_vectors_and_a_split_is_refused(server, admin, embedders):
    admin.add_adapter("search", embedders.folders["last"])
    pinned = server.post("/v1/embeddings", model="search", input="a")["model"]
    admin.add_adapter("search", embedders.folders["dense"])
    assert server.post("/v1/embeddings", model="search", input="a")["model"] == "search@2"
    assert gap(vectors_of(server, pinned, TEXTS), embedders.vectors("last", TEXTS)) <= EXACT
    with pytest.raises(RefusalError, match="never share an index"):
        admin.update_adapter("search", traffic={1: 50, 2: 50})


def test_a_rerank_orders_cuts_and_returns_documents(server, embedders):
    expected = embedders.scores("by-tokens", [(QUERY, text) for text in TEXTS])
    best = expected.argsort(descending=True).tolist()
    for route in ("/rerank", "/v1/rerank", "/v2/rerank"):
        reply = server.post(route, model="by-tokens", query=QUERY, documents=TEXTS, top_n=2)
        assert reply["model"] == "by-tokens@1"
        assert reply["results"] == [
            {
                "index": at,
                "document": {"text": TEXTS[at]},
                "relevance_score": pytest.approx(float(expected[at]), abs=EXACT),
            }
            for at in best[:2]
        ]
    objects = [{"body": text, "id": at} for at, text in enumerate(TEXTS)]
    body = {"model": "by-tokens", "query": QUERY, "documents": objects, "rank_fields": ["body"]}
    assert [r["document"]["id"] for r in server.post("/rerank", **body)["results"]] == best
    results = server.post("/rerank", **body, return_documents=False)["results"]
    assert [each.keys() for each in results] == [{"index", "relevance_score"}] * 3


@pytest.mark.parametrize(
    "names", [("text_1", "text_2"), ("data_1", "data_2"), ("queries", "items")]
)
def test_a_score_takes_each_of_vllms_bodies(server, embedders, names):
    body = dict(zip(names, (TEXTS, TEXTS[::-1]), strict=True))
    data = server.post("/v1/score", model="by-head", use_activation=False, **body)["data"]
    pairs, logit = list(zip(TEXTS, TEXTS[::-1], strict=True)), torch.nn.Identity()
    expected = embedders.scores("by-head", pairs, activation_fn=logit)
    assert gap(torch.tensor([each["score"] for each in data]), expected) <= EXACT


def test_each_text_of_a_pair_may_be_cut_first(server, embedders):
    limits = {"max_tokens_per_query": 4, "max_tokens_per_doc": 9}
    expected = embedders.scores("by-tokens", [(QUERY[:4], text[:9]) for text in TEXTS])
    assert gap(scores_of(server, "by-tokens", QUERY, TEXTS, **limits), expected) <= EXACT


@pytest.mark.parametrize("name", ["last", "mean", "dense"])
def test_an_embedder_scores_by_the_cosine(server, embedders, name):
    expected = similarities(embedders.reference(name))
    assert gap(scores_of(server, name, QUERY, TEXTS), expected) <= EXACT


@pytest.mark.parametrize("measure", ["dot", "euclidean", "manhattan"])
def test_an_embedder_scores_by_its_saved_similarity(server, admin, zoo, tmp_path, measure):
    made = Embedders(zoo.model, tmp_path)
    admin.add_adapter("own", made.add("own", normalize=False, similarity_fn_name=measure))
    expected = similarities(made.reference("own"))
    assert gap(scores_of(server, "own", QUERY, TEXTS), expected) <= EXACT


@pytest.mark.parametrize("saved", [{}, {"task": "retrieval"}])
def test_a_template_gets_the_task_that_sentence_transformers_gives_it(
    server, admin, zoo, tmp_path, saved
):
    made, template = Embedders(zoo.model, tmp_path), "{{ messages[0].content }} as {{ task }}"
    first = {"processor_kwargs": {"chat_template": template}}
    first["processing_kwargs"] = {"chat_template": saved}
    admin.add_adapter("own", made.add("own", first=first))
    model = made.reference("own")
    assert gap(scores_of(server, "own", QUERY, TEXTS), similarities(model)) <= EXACT
    found = vectors_of(server, "own", [QUERY], chat_template_kwargs={"task": "query"} | saved)
    assert gap(found, model.encode_query([QUERY], convert_to_tensor=True)) <= EXACT


def test_a_template_may_need_a_prompt(server, admin, zoo, tmp_path):
    template = "{{ messages[0].content + messages[1].content }}"
    made, first = Embedders(zoo.model, tmp_path), {"processor_kwargs": {"chat_template": template}}
    admin.add_adapter("own", made.add("own", first=first, prompts=PROMPTS))
    expected = made.vectors("own", TEXTS, prompt_name="query")
    assert gap(vectors_of(server, "own", TEXTS, prompt_name="query"), expected) <= EXACT


def test_token_ids_are_not_cut_to_the_saved_length(server):
    reply = server.post("/v1/embeddings", model="last", input=random_tokens(0, 150))
    assert reply["usage"]["total_tokens"] == 150


def test_a_head_skips_the_padding_that_predict_skips(server, admin, zoo, tmp_path):
    made, first = Embedders(zoo.model, tmp_path), {"processor_kwargs": {"pad_token": "</s>"}}
    info = admin.add_adapter("own", made.add_reranker("own", by_tokens=False, first=first))
    assert "sentence-transformers skips" in "".join(info.warnings)
    texts = ["The end.</s>", "No end."]
    expected = made.scores("own", [(QUERY, text) for text in texts])
    assert gap(scores_of(server, "own", QUERY, texts), expected) <= EXACT
    first["processing_kwargs"] = {"text": {"pad_to_multiple_of": 8}}
    with pytest.raises(RefusalError, match="scores its own padding"):
        admin.add_adapter("own", made.add_reranker("padded", by_tokens=False, first=first))


def test_a_reranker_by_tokens_may_name_a_classifiers_task(server, admin, zoo, tmp_path):
    made = Embedders(zoo.model, tmp_path)
    admin.add_adapter("own", made.add_reranker("own", task="SEQ_CLS"))
    expected = made.scores("own", [(QUERY, text) for text in TEXTS])
    assert gap(scores_of(server, "own", QUERY, TEXTS), expected) <= EXACT


def test_a_plain_classifier_reads_pairs_as_its_tokenizer_joins_them(server, admin, zoo):
    heads = Classifiers(zoo.model, zoo.folder)
    admin.add_adapter("plain", heads.add("plain", lora(), labels=1))
    tokenizer = transformers.AutoTokenizer.from_pretrained(zoo.model)
    expected = torch.cat([heads.logits("plain", tokenizer(QUERY, t).input_ids) for t in TEXTS])
    assert gap(scores_of(server, "plain", QUERY, TEXTS), expected.sigmoid()) <= EXACT
    data = server.post("/classify", model="plain", input=[[QUERY, t] for t in TEXTS])["data"]
    assert gap(torch.tensor([each["logits"][0] for each in data]), expected) <= EXACT


@pytest.mark.parametrize("name", ["by-tokens", "plain-too"])
def test_the_documents_of_a_rerank_read_their_query_from_the_cache(server, admin, zoo, name):
    if name == "plain-too":
        admin.add_adapter(name, Classifiers(zoo.model, zoo.folder).add(name, lora(), labels=1))
    query, documents = "A long question. " * 16, [f"Answer {at}" for at in range(12)]
    before = server.metric("vllm:prefix_cache_hits_total")
    scores_of(server, name, query, documents)
    # Two whole blocks hold only the query, and all documents but the first find them.
    assert server.metric("vllm:prefix_cache_hits_total") - before >= 256 * 11


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/v1/embeddings", {"model": "mean", "input": "a" * CONTEXT}, "truncate_prompt_tokens"),
        ("/v1/embeddings", {"model": "mean", "input": []}, "not an empty one"),
        ("/v1/embeddings", {"model": "mean", "input": ["a", ""]}, "input 1 is empty; leave"),
        ("/v1/embeddings", {"model": "mean", "input": [[]]}, "input 0 is empty"),
        ("/v1/embeddings", {"model": "mean", "input": [[5, 10**6]]}, "leave that token out"),
        ("/v1/embeddings", {"model": "mean", "input": [["a", "b"]]}, "single texts"),
        ("/v1/embeddings", {"model": "mean", "input": ["a"] * 400}, "--max-reply-mib"),
        ("/v1/embeddings", {"model": "mean", "input": [""], "prompt_name": "query"}, "behind its"),
        ("/v1/embeddings", {"model": "mean", "input": "a", "prompt_name": "q"}, "'query'"),
        ("/v1/embeddings", {"model": "mean", "input": [5], "prompt_name": "query"}, "send texts"),
        ("/v1/embeddings", {"model": "mean", "input": "a", "dimensions": WIDTH + 1}, "at most"),
        ("/v1/embeddings", {"model": "base", "input": "a"}, "the base model is no embedder"),
        ("/v1/embeddings", {"model": "chat", "input": "a"}, "pooling=lasttoken"),
        ("/v1/embeddings", {"model": "by-head", "input": "a"}, "/rerank"),
        ("/v1/embeddings", {"model": "last+soft", "input": "a"}, "name the embedder alone"),
        ("/v2/embed", {"model": "dense", "texts": ["a"], "embedding_types": ["binary"]}, "of 8"),
        ("/v2/embed", {"model": "mean", "texts": ["a"], "input_type": "search"}, "'query'"),
        ("/v2/embed", {"model": "mean", "texts": ["a"], "truncate": "NONE"}, "'START' or 'END'"),
        ("/v2/embed", {"model": "mean", "texts": ["a"] * 400}, "--max-reply-mib"),
        ("/v2/embed", {"model": "chat", "texts": ["a"]}, "is no embedder"),
        ("/v1/completions", {"model": "last", "prompt": "a"}, "/v1/embeddings"),
        ("/v1/completions", {"model": "by-tokens", "prompt": "a"}, "/rerank"),
        ("/classify", {"model": "last", "input": "a"}, "/v1/embeddings"),
        ("/rerank", {"model": "chat", "query": "a", "documents": ["b"]}, "is no reranker"),
        ("/rerank", {"model": "by-head", "query": "a", "documents": []}, "at least 1"),
        ("/rerank", {"model": "by-head", "query": "a", "documents": [{"a": 1}]}, "rank_fields"),
        ("/rerank", {"model": "by-head", "query": "a" * 10**5, "documents": ["b"] * 999}, "split"),
        ("/score", {"model": "by-head", "queries": ["a", "b"], "documents": "c"}, "one for each"),
        ("/v1/moderations", {"model": "by-head", "input": "a"}, "reads pairs"),
        ("/classify", {"model": "by-tokens", "input": ["a", "b"]}, "reads pairs"),
        ("/classify", {"model": "by-tokens", "messages": CALLING}, "reads pairs"),
        ("/v1/embeddings", {"model": "last", "messages": CALLING}, "leaves out tool calls"),
    ],
)
def test_a_wrong_request_is_told_what_to_do(server, route, body, words):
    assert words in server.refusal(route, 400, **body)


def test_no_client_can_ask_the_workers_for_a_vector(server):
    body = {"model": "base", "prompt": "a", "vllm_xargs": {"adapter_server_pools_from": 0}}
    assert "reserved" in server.refusal("/v1/completions", 400, **body)


def test_a_text_may_be_cut_to_what_fits(server, embedders):
    text = "0123456789" * 70
    for side, kept in (("right", text[: CONTEXT - 1]), ("left", text[1 - CONTEXT :])):
        found = vectors_of(server, "mean", text, truncate_prompt_tokens=-1, truncation_side=side)
        assert gap(found, embedders.vectors("mean", [kept])) <= EXACT


@pytest.mark.parametrize(
    ("name", "pooling"), [("diverged", "lasttoken"), ("diverged", "mean"), ("flat", "mean")]
)
def test_an_embedder_that_overflows_is_refused_and_harms_nobody(
    server, admin, embedders, hostile, name, pooling
):
    admin.add_adapter("wild", hostile[name], pooling=pooling)
    assert "overflowed" in server.refusal("/v1/embeddings", 400, model="wild", input=TEXTS)
    assert gap(vectors_of(server, "mean", TEXTS), embedders.vectors("mean", TEXTS)) <= EXACT
