"""The routes that read a label as the first token of a chat's reply."""

import math

import transformers

from tests.support.models import save_tiny_model

TEMPLATE = "<s>{% for m in messages %}[{{ m.content }}]{% endfor %}</s>Say:"
# As vLLM words it.
QUESTION = "Question: Wet?\nyes\nno\nAnswer with yes or no only."


def save_deciding_model(folder):
    """vLLM has these routes for Qwen3, if each label is one token."""
    save_tiny_model("qwen3", folder)
    file = folder / "tokenizer.json"
    file.write_text(file.read_text().replace('"<318>"', '"yes"').replace('"<319>"', '"no"'))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    return str(folder)


def assert_decisions_use_own_templates(server, zoo):
    zoo.add_lora("own")
    (zoo.loras["own"] / "chat_template.jinja").write_text(TEMPLATE)
    files = [("files", (file.name, file.read_bytes())) for file in zoo.loras["own"].iterdir()]
    assert server.http.put("/v1/adapters/own", files=files).json()["has_chat_template"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(zoo.model)

    def prompt_of(text):
        chat = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(chat, chat_template=TEMPLATE, return_dict=False)

    chat = {"model": "own", "messages": [{"role": "user", "content": "Hi"}]}
    reply = server.post("/v1/chat/completions", **chat, max_tokens=4, return_token_ids=True)
    assert (
        reply["prompt_token_ids"] == server.post("/tokenize", **chat)["tokens"] == prompt_of("Hi")
    )

    scores = zoo.logprobs("own", prompt_of(f"Rain.\n\n{QUESTION}"))[-1]
    expected = float(scores[tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)[0])
    questions = {"wet": {"type": "noul", "instructions": "Wet?"}}
    reply = server.post("/v1/systemone", model="own", state="Rain.", questions=questions)
    assert math.isclose(reply["answers"]["wet"]["noul"], expected, abs_tol=1e-3)
    if "/v1/decisions" in server.http.get("/openapi.json").json()["paths"]:
        questions = [{"type": "predicate", "instructions": "Wet?"}]
        reply = server.post("/v1/decisions", model="own", input="Rain.", questions=questions)
        assert math.isclose(reply["answers"][0]["probability"], expected, abs_tol=1e-3)
