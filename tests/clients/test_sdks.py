"""The `openai` and `anthropic` packages, with the key set as their own manuals set it."""

import anthropic
import openai
import pytest
from transformers import AutoTokenizer

from tests.clients.conftest import API_KEY, MANY

pytestmark = pytest.mark.slow
CHAT = [{"role": "user", "content": "Hello there"}]


@pytest.fixture(scope="module", params=["wide+long", "prefix"])
def case(request, llama_zoo):
    """A model, and the text that PEFT generates for it."""
    tokenizer = AutoTokenizer.from_pretrained(llama_zoo.model)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    tokens = llama_zoo.generate(request.param, prompt, max_new_tokens=8)
    return request.param, tokenizer.decode(tokens, skip_special_tokens=True)


def same_text(served, expected):
    """A random model emits broken UTF-8, which a server holds back at the end."""
    return served and served.replace("\ufffd", "") == expected.replace("\ufffd", "")


def test_openai(server, case):
    model, expected = case
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=API_KEY, max_retries=0)
    options = {"model": model, "messages": CHAT, "max_tokens": 8, "temperature": 0}
    assert same_text(client.chat.completions.create(**options).choices[0].message.content, expected)
    with client.chat.completions.stream(**options) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
    assert same_text(text, expected)
    reply = client.responses.create(model=model, input=CHAT, max_output_tokens=8, temperature=0)
    assert same_text(reply.output_text, expected)


def test_openai_lists_and_retrieves_models(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=API_KEY, max_retries=0)
    listed = {model.id: model for model in client.models.list()}
    assert len(listed) > MANY
    for name in ("base", "long", "zoo/0042"):
        found = client.models.retrieve(name)
        assert (found.id, found.max_model_len) == (name, listed[name].max_model_len)
    assert client.models.retrieve("wide@1+long").max_model_len == listed["long"].max_model_len
    with pytest.raises(openai.NotFoundError, match="did you mean 'long'"):
        client.models.retrieve("lung")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.retrieve("long")


def test_anthropic(server, case):
    model, expected = case
    client = anthropic.Anthropic(base_url=server.url, api_key=API_KEY, max_retries=0)
    options = {"model": model, "messages": CHAT, "max_tokens": 8, "extra_body": {"temperature": 0}}
    assert same_text(client.messages.create(**options).content[0].text, expected)
    with client.messages.stream(**options) as stream:
        assert same_text(stream.get_final_text(), expected)
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="wrong").messages.create(**options)
