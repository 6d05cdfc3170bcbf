"""Stock clients against SmolLM2 and the trained demo adapters."""

import json

import anthropic
import openai
import pytest
import torch
from transformers import AutoTokenizer

from adapter_server.demo.show import ADAPTERS
from tests.support.models import SMOLLM
from tests.support.parity import TOLERANCES, assert_core_cases, gap_to_peft
from tests.support.server import Server
from tests.support.zoo import Zoo

EXACT = TOLERANCES["float32"]
CONTEXT = 512
REVIEW = [{"role": "user", "content": "The curry was dreadful."}]
ANSWERS = {
    "mood": "negative",
    "topic": '{"topic": "food"}',
    "topic+mood": '{"topic": "food", "mood": "negative"}',
}
TEXT = "The quick brown fox"


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    zoo = Zoo(SMOLLM, tmp_path_factory.mktemp("smollm"))
    zoo.prompts["mood"], zoo.loras["topic"] = ADAPTERS / "mood", ADAPTERS / "topic"
    zoo.add_prompt("p-tuned", 40, p_tuning=True)
    # vLLM gives a LoRA of this name to every base request that has a text part.
    zoo.add_lora("text", lora_alpha=2)
    return zoo


@pytest.fixture(scope="module")
def server(zoo, tokenizer):
    """`tokenizer` comes first: vLLM cannot fetch it from a hub mirror that lists no files."""
    flags = ["--dtype", "float32", "--max-model-len", CONTEXT]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with Server([*zoo.flags(), *flags]) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="module")
def review_tokens(tokenizer):
    return tokenizer.apply_chat_template(REVIEW, add_generation_prompt=True)["input_ids"]


def test_start_up_is_short_and_ends_with_the_adapters_and_the_url(server):
    start_up = server.log.partition("Serving at")[0]
    assert server.screen.partition("Serving at")[0].count("\n") <= 32
    assert server.url.startswith("http://127.0.0.1:")
    rows = [line.split()[:5] for line in start_up.splitlines()]
    assert ["mood", "soft", "prompt", "16", "tokens"] in rows
    assert ["topic", "LoRA", "rank", "8"] in [row[:4] for row in rows]
    assert "Warning:" not in start_up


def test_core_cases(server, zoo):
    assert_core_cases(server, zoo)


def test_models_are_listed_with_parent_and_context(client, zoo):
    cards = {card.id: card for card in client.models.list()}
    assert cards.keys() == {"base", "mood", "p-tuned", "topic", "text"}
    assert (cards["mood"].parent, cards["mood"].max_model_len) == ("base", CONTEXT - 16)
    assert (cards["topic"].parent, cards["topic"].max_model_len) == ("base", CONTEXT)
    assert not any("/" in cards[name].root for name in (*zoo.prompts, *zoo.loras))


@pytest.mark.parametrize("model", ANSWERS)
def test_chat_matches_peft_behind_the_whole_template(client, zoo, review_tokens, model):
    reply = client.chat.completions.create(
        model=model, messages=REVIEW, temperature=0, logprobs=True,
        extra_body={"return_token_ids": True},
    )  # fmt: skip
    choice = reply.choices[0]
    assert (reply.model, choice.message.content) == (model, ANSWERS[model])
    assert reply.prompt_token_ids == review_tokens
    assert reply.usage.prompt_tokens == len(review_tokens)
    scores = {"token_logprobs": [entry.logprob for entry in choice.logprobs.content]}
    served = {"token_ids": choice.token_ids, "logprobs": scores}
    assert gap_to_peft(zoo, model, review_tokens, served) <= EXACT


def test_streamed_chat_with_n(client, review_tokens):
    *chunks, last = client.chat.completions.create(
        model="mood+topic", messages=REVIEW, n=2, temperature=0.01, seed=1,
        stream=True, stream_options={"include_usage": True},
    )  # fmt: skip
    choices = [choice for chunk in chunks for choice in chunk.choices]
    for index in range(2):
        text = "".join(choice.delta.content or "" for choice in choices if choice.index == index)
        assert text == ANSWERS["topic+mood"]
    assert {chunk.model for chunk in chunks} == {"mood+topic"}
    assert last.usage.prompt_tokens == len(review_tokens)


@pytest.mark.parametrize("model", ["mood", "topic+mood"])
def test_responses(client, review_tokens, model):
    reply = client.responses.create(model=model, input=REVIEW, temperature=0)
    assert (reply.model, reply.output_text) == (model, ANSWERS[model])
    assert reply.usage.input_tokens == len(review_tokens)
    events = client.responses.create(model=model, input=REVIEW, temperature=0, stream=True)
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == ANSWERS[model]


def test_responses_read_every_part_of_an_earlier_reply(server):
    fields = {"id": "a", "status": "completed", "type": "message"}

    def tokens(content):
        turns = [{"role": "assistant", "content": content, **fields}, *REVIEW]
        return server.post("/v1/responses", input=turns, max_output_tokens=1)["usage"][
            "input_tokens"
        ]

    def text(words):
        return {"type": "output_text", "text": words, "annotations": []}

    parts = [{"type": "refusal", "refusal": "I will not."}, text(" Ask me something else.")]
    assert tokens(parts) == tokens([text("I will not. Ask me something else.")])


def test_anthropic_messages(server, review_tokens):
    client = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
    options = {"messages": REVIEW, "max_tokens": 20, "extra_body": {"temperature": 0}}
    reply = client.messages.create(model="topic+mood", **options)
    assert reply.content[0].text == ANSWERS["topic+mood"]
    counted = client.messages.count_tokens(model="mood", messages=REVIEW)
    assert counted.input_tokens == len(review_tokens)
    with pytest.raises(anthropic.NotFoundError, match="did you mean"):
        client.messages.create(model="moood", **options)


def test_batch_chat_and_invocations(server):
    options = {"model": "topic+mood", "temperature": 0}
    batch = server.post("/v1/chat/completions/batch", messages=[REVIEW, REVIEW], **options)
    single = server.post("/invocations", messages=REVIEW, **options)
    texts = [choice["message"]["content"] for choice in batch["choices"] + single["choices"]]
    assert texts == [ANSWERS["topic+mood"]] * 3


def test_generative_scoring(server, zoo, review_tokens, tokenizer):
    labels = [tokenizer.encode(word)[0] for word in ("negative", "positive")]
    reply = server.post(
        "/generative_scoring", model="p-tuned", query=review_tokens[:-1],
        items=[review_tokens[-1:]], label_token_ids=labels, apply_softmax=False,
    )  # fmt: skip
    expected = zoo.logprobs("p-tuned", review_tokens)[-1, labels[0]]
    assert abs(torch.tensor(reply["data"][0]["score"]).log() - expected) <= EXACT


@pytest.mark.parametrize("stream", [False, True])
def test_echo_shows_real_tokens_only(client, zoo, tokenizer, stream):
    reply = client.completions.create(
        model="topic+mood", prompt=TEXT, echo=True, logprobs=1, max_tokens=0, stream=stream
    )
    choice = (next(reply) if stream else reply).choices[0]
    assert choice.text == TEXT
    assert choice.logprobs.tokens == ["The", " quick", " brown", " fox"]
    assert choice.logprobs.text_offset == [0, 3, 9, 15]
    assert choice.logprobs.token_logprobs[0] is None
    tokens = tokenizer.encode(TEXT)
    expected = zoo.logprobs("topic+mood", tokens)[range(3), tokens[1:]]
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=EXACT)


def test_beam_search_matches_peft(server, zoo, tokenizer):
    tokens = tokenizer.encode(TEXT)
    reply = server.complete("topic+p-tuned", TEXT, use_beam_search=True, n=3, max_tokens=4)
    beams = [([], 0.0)]
    for _ in range(4):
        grown = []
        for beam, score in beams:
            best = zoo.logprobs("topic+p-tuned", tokens + beam)[-1].topk(3)
            grown += [([*beam, int(t)], score + float(s)) for s, t in zip(*best, strict=True)]
        beams = sorted(grown, key=lambda entry: -entry[1])[:3]
    assert [choice["token_ids"] for choice in reply["choices"]] == [beam for beam, _ in beams]
    assert reply["usage"]["prompt_tokens"] == len(tokens)


def test_beam_search_stops_at_the_shorter_context(server):
    options = {"use_beam_search": True, "n": 2, "max_tokens": 50}
    assert len(server.complete("mood", [5] * 493, **options)["choices"][0]["token_ids"]) == 3


def test_stop_strings(client):
    reply = client.chat.completions.create(
        model="topic+mood", messages=REVIEW, temperature=0, stop=[', "mood']
    )
    assert reply.choices[0].message.content == '{"topic": "food"'


def test_penalties_match_peft(server, zoo, tokenizer):
    tokens, generated = tokenizer.encode(TEXT), []
    for _ in range(8):
        counts = torch.bincount(torch.tensor(generated, dtype=torch.long), minlength=len(tokenizer))
        scores = zoo.logprobs("mood", tokens + generated)[-1] + 2 * counts + 1.5 * (counts > 0)
        generated.append(int(scores.argmax()))
    options = {"frequency_penalty": -2, "presence_penalty": -1.5, "max_tokens": 8}
    assert server.complete("mood", TEXT, **options)["choices"][0]["token_ids"] == generated
    assert server.complete("mood", TEXT, max_tokens=8)["choices"][0]["token_ids"] != generated


def test_json_schema_and_tools(client):
    labels = {"topic": {"enum": ["travel", "food"]}, "mood": {"enum": ["positive", "negative"]}}
    schema = {"type": "object", "properties": labels, "required": list(labels)}
    schema["additionalProperties"] = False
    options = {"model": "topic+mood", "messages": REVIEW, "temperature": 0, "max_tokens": 80}
    expected = json.loads(ANSWERS["topic+mood"])

    response_format = {"type": "json_schema", "json_schema": {"name": "labels", "schema": schema}}
    reply = client.chat.completions.create(response_format=response_format, **options)
    assert json.loads(reply.choices[0].message.content) == expected

    reply = client.chat.completions.create(
        tools=[
            {"type": "function", "function": {"name": "file", "parameters": schema, "strict": True}}
        ],
        tool_choice={"type": "function", "function": {"name": "file"}},
        **options,
    )
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == expected


def test_a_lora_named_text_stays_out_of_base_requests(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": TEXT}]}]
    reply = server.post("/v1/chat/completions", model="base", messages=parts, max_tokens=1)
    assert reply["model"] == "base"


@pytest.mark.parametrize(
    ("model", "status", "words"),
    [
        ("mod", 404, "did you mean 'mood'?"),
        ("topic+", 404, "no model is named ''"),
        ("x" * 100_000, 404, "GET /v1/models"),
        ("mood+p-tuned", 400, "joins adapters of one kind"),
        ("topic+mood+text", 400, "joins adapters of one kind"),
        ("base+mood", 400, "is the base model"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_model_is_refused(server, model, status, words):
    message = server.refusal("/v1/completions", status, model=model, prompt=TEXT)
    assert words in message
    assert len(message) < 400


@pytest.mark.parametrize("stream", [False, True])
def test_length_checks_count_virtual_tokens_before_streaming(server, stream):
    options, words = {"model": "mood", "stream": stream}, "16 of the base model's 512 positions"
    body = {"prompt": [5] * 500, "max_tokens": 1}
    assert words in server.refusal("/v1/completions", 400, **body, **options)
    chat = [{"role": "user", "content": " cat" * 475}]
    assert words in server.refusal("/v1/chat/completions", 400, messages=chat, **options)
    assert words in server.refusal("/v1/responses", 400, input=chat, **options)
    body = {"prompt": [5] * 496, "max_tokens": None}
    assert "virtual tokens" in server.refusal("/v1/completions", 400, **body, **options)


def test_generation_and_truncation_stop_at_the_shorter_context(server):
    assert (
        server.complete("mood", [5] * 490, max_tokens=20)["usage"]["total_tokens"] == CONTEXT - 16
    )
    chat = [{"role": "user", "content": " cat" * 460}]
    reply = server.post("/v1/chat/completions", model="mood", messages=chat, ignore_eos=True)
    assert reply["usage"]["total_tokens"] == CONTEXT - 16
    reply = server.complete("mood", [5] * 600, truncate_prompt_tokens=-1, max_tokens=2)
    assert reply["usage"]["prompt_tokens"] == CONTEXT - 16 - 1
    assert server.post("/tokenize", model="mood", prompt=" cat" * 600)["count"] == 600


def test_other_bad_requests_are_refused(server):
    route = "/v1/completions"
    assert "empty" in server.refusal(route, 400, model="mood", prompt="")
    assert "vocabulary" in server.refusal(route, 400, model="mood", prompt=[10**6])
    message = server.refusal(route, 400, model="base", prompt_embeds="AAAA")
    assert "--enable-prompt-embeds" in message
