"""Classifiers and reward models on the engine that generates."""

import json
import shutil

import openai
import peft
import pytest
import torch
import transformers

from adapter_server import Client
from adapter_server.cli import main
from tests.support.classifiers import Classifiers
from tests.support.models import CONTEXT, VOCAB, save_tiny_model
from tests.support.parity import TOLERANCES, assert_parity, concurrently, random_tokens
from tests.support.pooled import assert_vectors
from tests.support.saved import GROWN, lora
from tests.support.server import ONE_PROCESS, SMALL_CACHE, Server
from tests.support.trainers import reward_of, save_value_head, save_with_trainer
from tests.support.zoo import NGRAM, Zoo

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
EXACT, KEY = TOLERANCES["float32"], "admin-secret"
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    """Like most of today's models, it names no padding token."""
    folder = tmp_path_factory.mktemp("classifiers")
    model = save_tiny_model("llama", folder / "model")
    config = json.loads((folder / "model/config.json").read_text())
    (folder / "model/config.json").write_text(json.dumps(config | {"pad_token_id": None}))
    zoo = Zoo(model, folder)
    zoo.add_lora("chat")
    zoo.add_prompt("soft", 5)
    return zoo


@pytest.fixture(scope="module")
def heads(zoo):
    heads = Classifiers(zoo.model, zoo.folder)
    heads.add("guard", peft.LoraConfig(r=4, target_modules="all-linear"))
    heads.add("reward", lora(use_dora=True), labels=1)
    heads.add("intents", lora(), labels=200)
    heads.add("prompted", peft.PromptTuningConfig(num_virtual_tokens=7), labels=2)
    heads.add("p-tuned", peft.PromptEncoderConfig(num_virtual_tokens=4, encoder_hidden_size=16))
    heads.add("prefixed", peft.PrefixTuningConfig(num_virtual_tokens=6))
    heads.add("padded", lora(), size=GROWN)
    return heads


@pytest.fixture(scope="module")
def server(zoo, heads):
    given = [f"{name}={folder}" for name, folder in heads.folders.items()]
    flags = [*zoo.flags(), "--lora-modules", *given, "--dtype", "float32", *SMALL_CACHE, *NGRAM]
    flags += ["--admin-key", KEY, "--api-key", "client", "--adapter-roots", zoo.folder]
    flags += ["--max-loras", 2, "--max-num-seqs", 8, "--max-num-batched-tokens", 64]
    with Server([*flags, "--max-waiting-requests", 16], ONE_PROCESS, KEY) as server:
        yield server
        assert "Exception in ASGI" not in server.log


@pytest.fixture(scope="module")
def tokenizer(zoo):
    return transformers.AutoTokenizer.from_pretrained(zoo.model)


def logits(server, model, **body):
    return torch.tensor(
        [each["logits"] for each in server.post("/classify", model=model, **body)["data"]]
    )


def test_all_answer_as_peft_beside_generation(server, zoo, heads):
    with server.stream("chat", [5, 6] * 4, max_tokens=300):
        gaps = concurrently(lambda name: heads.gap(server, name), [(n,) for n in heads.folders])
        assert_parity(server, zoo, ["chat", "base", "soft"])
    print(f"largest gap of a classifier: {max(gaps):.2g}")
    assert max(gaps) <= EXACT
    added = [5, VOCAB + 1, 6]
    assert logits(server, "padded", input=added)[0].allclose(
        heads.logits("padded", added), atol=EXACT
    )


def test_the_reply_is_vllms_with_logits(server, heads, tokenizer):
    texts = ["The soup was cold.", "é"]
    reply = server.http.post("/classify", json={"model": "guard", "input": texts})
    body, prompts = reply.json(), [tokenizer.encode(text) for text in texts]
    assert (reply.headers["X-Adapter-Versions"], body["model"]) == ("guard@1", "guard")
    assert body["usage"]["prompt_tokens"] == sum(map(len, prompts))
    for index, (found, prompt) in enumerate(zip(body["data"], prompts, strict=True)):
        expected = heads.logits("guard", prompt)
        assert found["probs"] == pytest.approx(expected.softmax(0).tolist(), abs=EXACT)
        assert (found["index"], found["num_classes"]) == (index, 3)
        assert found["label"] == f"LABEL_{expected.argmax()}"
    many = [random_tokens(at, 3) for at in range(400)]
    expected = torch.stack([heads.logits("guard", prompt) for prompt in many])
    assert logits(server, "guard", input=many).allclose(expected, atol=EXACT)


@pytest.mark.parametrize(
    ("name", "problem", "activate"),
    [
        ("guard", "multi_label_classification", torch.sigmoid),
        ("guard", "regression", lambda values: values),
        ("reward", None, torch.sigmoid),
        ("reward", "regression", lambda values: values),
    ],
)
def test_labels_and_the_problem_type_are_given_when_adding(server, heads, name, problem, activate):
    expected = heads.logits(name, [5, 6])
    labels = ["safe", "spam, mostly", "<b>ü"][: len(expected)]
    options = [
        "--label-names",
        json.dumps(labels),
        *(["--problem-type", problem] if problem else []),
    ]
    main(
        [
            "add",
            "named",
            str(heads.folders[name]),
            *options,
            "--url",
            server.url,
            "--admin-key",
            KEY,
        ]
    )
    (found,) = server.post("/classify", model="named", input=[5, 6])["data"]
    assert found["probs"] == pytest.approx(activate(expected).tolist(), abs=EXACT)
    assert found["label"] == labels[expected.argmax()]
    shown = server.show("named")
    assert (shown["kind"], shown["label_names"], shown["problem_type"]) == (
        "classifier",
        labels,
        problem,
    )
    (raw,) = server.post("/classify", model="named", input=[5, 6], use_activation=False)["data"]
    assert raw["probs"] == raw["logits"]


def test_chats_use_the_saved_template_and_padding_token(server, heads, tokenizer, tmp_path):
    """Training scored the token before the last, since that one was its padding."""
    folder = shutil.copytree(heads.folders["reward"], tmp_path / "own")
    own = transformers.AutoTokenizer.from_pretrained(heads.model, pad_token="</s>")
    own.chat_template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    own.save_pretrained(folder)
    files = [("files", (file.name, file.read_bytes())) for file in folder.iterdir()]
    server.http.put("/v1/adapters/own", files=files).raise_for_status()
    for name, source, dropped in (("own", own, 1), ("reward", tokenizer, 0)):
        prompt = source.apply_chat_template(CHAT)["input_ids"]
        expected = heads.logits("reward", prompt[: len(prompt) - dropped])
        assert logits(server, name, messages=[CHAT, CHAT])[1].allclose(expected, atol=EXACT)
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]
    as_vllm_takes_it = {"messages": parts, "request_id": "mine", "priority": 0}
    assert logits(server, "reward", **as_vllm_takes_it)[0].allclose(expected, atol=EXACT)
    main(["verify", "own", "--source", str(folder), "--url", server.url, "--admin-key", KEY])


def test_a_chat_may_have_tools_and_their_calls(server, heads, tmp_path):
    folder = shutil.copytree(heads.folders["guard"], tmp_path / "tools")
    own = transformers.AutoTokenizer.from_pretrained(heads.model)
    own.chat_template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content or '' }}"
        "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments.city }})"
        "{% endfor %}{% endfor %}"
    )
    own.save_pretrained(folder)
    Client(server.url, KEY).add_adapter("tools", folder)
    tools = [{"type": "function", "function": {"name": "weather"}}]

    def chat(arguments):
        call = {"id": "1", "type": "function"}
        call["function"] = {"name": "weather", "arguments": arguments}
        answer = {"role": "tool", "tool_call_id": "1", "content": "Rain"}
        return [CHAT[0], {"role": "assistant", "content": None, "tool_calls": [call]}, answer]

    prompt = own.apply_chat_template(chat({"city": "Oslo"}), tools=tools)["input_ids"]
    chats = [chat('{"city": "Oslo"}'), chat({"city": "Oslo"})]
    found = logits(server, "tools", messages=chats, tools=tools)
    assert found.allclose(heads.logits("guard", prompt).expand(2, -1), atol=EXACT)
    for broken in ("{", '["rm -rf"]'):
        assert "arguments" in server.refusal("/classify", 400, model="tools", messages=chat(broken))
    blind = server.refusal("/classify", 400, model="guard", messages=chat({"city": "Oslo"}))
    assert "leaves out tool calls" in blind


def test_a_moderation_flags_by_the_labels(server, heads, tokenizer):
    labels, texts = ["hate", "safe", "spam"], [f"Text {'abc' * at}{at}" for at in range(12)]
    admin = Client(server.url, KEY)
    admin.add_adapter("one-of", heads.folders["guard"], label_names=labels)
    each = {"label_names": labels, "problem_type": "multi_label_classification"}
    admin.add_adapter("any-of", heads.folders["guard"], **each)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="client", max_retries=0)
    expected = torch.stack([heads.logits("guard", tokenizer.encode(text)) for text in texts])
    for name, probs, flags in (
        ("one-of", expected.softmax(1), expected == expected.amax(1, keepdim=True)),
        ("any-of", expected.sigmoid(), expected > 0),
    ):
        reply = client.moderations.create(model=name, input=texts)
        assert reply.model == f"{name}@1"
        for found, own, (hate, _, spam) in zip(reply.results, probs, flags.tolist(), strict=True):
            scores = [found.category_scores.hate, found.category_scores.spam]
            assert scores == pytest.approx(own[::2].tolist(), abs=EXACT)
            assert (found.categories.hate, found.categories.spam) == (hate, spam)
            assert found.flagged == (hate or spam)


def test_embedders_beside_speculation(server, zoo):
    assert_vectors(server, zoo, modes={"chat": "mean", "soft": "lasttoken"})


def test_the_files_that_a_trainer_saved_above_a_named_adapter(server, heads, tmp_path):
    """`Trainer.predict` skips the padding token of its tokenizer, and `config.json` has labels."""
    own = transformers.AutoTokenizer.from_pretrained(heads.model, pad_token="</s>")
    model = heads._base("guard")
    model.config.id2label = dict(enumerate(labels := ["safe", "spam", "rude"]))
    model.config.problem_type = "multi_label_classification"
    model.config.save_pretrained(tmp_path / "run")
    model = peft.PeftModel.from_pretrained(model, heads.folders["guard"], "policy")
    trainer = save_with_trainer(model, own, tmp_path / "run")
    prompt = [5, 6, 7, own.pad_token_id]
    transformers.trainer_utils.align_special_tokens(model, own)
    expected = torch.tensor(trainer.predict([{"input_ids": prompt}]).predictions[0])

    client = Client(server.url, KEY)
    added = client.add_adapter("above", tmp_path / "run/policy")
    (found,) = server.post("/classify", model="above", input=prompt)["data"]
    assert found["probs"] == pytest.approx(expected.sigmoid().tolist(), abs=EXACT)
    assert found["label"] == labels[expected.argmax()]
    main(["verify", "above", "--source", str(tmp_path / "run"), "--url", server.url, "--key", KEY])
    exported = client.export_adapter("above", tmp_path / "export")
    assert client.add_adapter("again", exported).digest == added.digest


def test_a_value_head_gives_rewards_or_is_left_out(server, zoo, tmp_path):
    folder = shutil.copytree(zoo.loras["chat"], tmp_path / "rm")
    save_value_head(folder)
    transformers.AutoTokenizer.from_pretrained(zoo.model).save_pretrained(folder)
    access = ["--url", server.url, "--key", KEY]
    main(["add", "rm", str(folder), "--value-head", "reward", *access])
    # The second ends in the padding token, which is scored like any other.
    prompts = [random_tokens("rm", 30), [5, 6, 0]]
    expected = torch.stack([reward_of(zoo.reference("chat"), folder, ids) for ids in prompts])
    assert logits(server, "rm", input=prompts).allclose(expected, atol=EXACT)
    main(["verify", "rm", "--source", str(folder), *access])
    policy = Client(server.url, KEY).add_adapter("ppo", folder, value_head="ignore")
    assert policy.digest == server.show("chat")["digest"]


def test_truncation(server, heads, tokenizer):
    text = "A long text. " * 60
    prompt = tokenizer.encode(text)
    for name, fields, kept in [
        ("guard", {"truncate_prompt_tokens": 9}, prompt[:9]),
        ("guard", {"truncate_prompt_tokens": 9, "truncation_side": "left"}, prompt[-9:]),
        ("prompted", {"truncate_prompt_tokens": -1}, prompt[: CONTEXT - 8]),
    ]:
        for given in (text, prompt):
            found = logits(server, name, input=given, **fields)[0]
            assert found.allclose(heads.logits(name, kept), atol=EXACT)


def test_each_does_only_its_own_job(server):
    generating = {
        "/v1/completions": {"prompt": "a", "stream": True},
        "/v1/chat/completions": {"messages": CHAT, "stream": True},
        "/v1/responses": {"input": "a"},
        "/v1/messages": {"messages": CHAT[:1], "max_tokens": 1},
        "/generative_scoring": {"query": "a", "items": ["b"], "label_token_ids": [5]},
    }
    for route, body in generating.items():
        assert "is a classifier" in server.refusal(route, 400, model="prompted", **body)
    for model in ("chat", "soft", "base", None):
        assert "is no classifier" in server.refusal("/classify", 400, model=model, input="a")
    assert "pairs a classifier" in server.refusal("/classify", 400, model="guard+soft", input="a")
    assert "did you mean" in server.refusal("/classify", 404, model="gard", input="a")
    for body in ({"compose": ["guard", "soft"]}, {"merge": {"guard": 1, "chat": 1}}):
        assert server.http.put("/v1/adapters/mixed", json=body).status_code == 400


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({}, "either input or messages"),
        ({"input": []}, "not an empty one"),
        ({"input": ["a", ""]}, "input 1 is empty"),
        ({"input": "a" * CONTEXT}, "truncate_prompt_tokens"),
        ({"input": "a" * 600, "truncate_prompt_tokens": CONTEXT}, f"over {CONTEXT - 1} tokens"),
        ({"input": [5, VOCAB]}, f"has token {VOCAB}"),
        ({"input": [[5], [-(2**70)]]}, "has token -"),
        ({"input": [5, "a"]}, "not valid"),
        ({"input": "a", "padding": "max_length"}, "'padding'"),
        ({"input": ["a"] * 16385}, "--max-request-sequences"),
        ({"input": "a", "soft_prompt": [[0.0] * 128]}, "cannot apply a soft_prompt"),
        ({"messages": CHAT, "chat_template_kwargs": {"chat_template": "x"}}, "own variables"),
    ],
)
def test_a_bad_request_is_refused(server, body, words):
    assert words in server.refusal("/classify", 400, model="guard", **body)


@pytest.mark.parametrize(("key", "status"), [("client", 200), ("wrong", 401), (None, 401)])
def test_the_route_needs_the_api_key(server, key, status):
    headers = {"Authorization": f"Bearer {key}" if key else ""}
    body = {"model": "guard", "input": "a"}
    assert server.http.post("/classify", json=body, headers=headers).status_code == status


def test_verify(server, heads, capsys):
    def verify(name, source):
        options = ["--url", server.url, "--admin-key", KEY, "--model", heads.model]
        main(["verify", name, "--source", str(heads.folders[source]), *options])

    for name in ("guard", "prompted", "padded"):
        verify(name, name)
        assert "6 of 6 labels agree with PEFT" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        verify("guard", "p-tuned")
    assert "more than rounding explains" in capsys.readouterr().out
