"""Rows in and activations out, compared with Transformers and PEFT."""

from contextlib import ExitStack

import torch
from safetensors.torch import load

from tests.support.parity import TOLERANCES, concurrently, random_tokens
from tests.support.server import as_prompt_embeds

OUTPUTS = ["hidden_states", "attention_output", "attention_weights"]
_BLOCKS = ("DecoderLayer", "GPT2Block", "BloomBlock")
_PROJECTIONS = ("self_attn.o_proj", ".attn.c_proj", "self_attention.dense")


def rows_of(zoo, name):
    """A soft prompt's."""
    return zoo.reference(name).get_prompt(1)[0].detach()


def embeds_of(zoo, tokens):
    return zoo.reference("base").get_input_embeddings()(torch.tensor(tokens)).detach()


def gap_behind_rows(zoo, model, rows, choice, penalty=1):
    """For a prompt of `rows`: the logprob gap, after checking that each token is the greedy one."""
    reference, new = zoo.reference(model), torch.tensor(choice["token_ids"])
    with torch.no_grad():
        embeds = torch.cat([rows, reference.get_input_embeddings()(new)[:-1]])
        logits = reference(inputs_embeds=embeds[None]).logits[0, -len(new) :]
    expected = logits.log_softmax(-1)[range(len(new)), new]
    for at, row in enumerate(logits.clone()):
        seen = row[new[:at]]
        row[new[:at]] = torch.where(seen > 0, seen / penalty, seen * penalty)
        assert row.max() - row[new[at]] <= 2 * TOLERANCES["float32"], (model, at)
    return float((torch.tensor(choice["logprobs"]["token_logprobs"]) - expected).abs().max())


def expected_activations(zoo, model, tokens):
    """By `layer.output`, for the real tokens."""
    reference, found, count = zoo.reference(model), {name: [] for name in OUTPUTS}, len(tokens)

    def keep(name):
        return lambda _, __, out: found[name].append((out[0] if isinstance(out, tuple) else out)[0])

    with ExitStack() as hooks, torch.no_grad():
        for name, module in reference.named_modules():
            if type(module).__name__.endswith(_BLOCKS):
                hooks.enter_context(module.register_forward_hook(keep("hidden_states")))
            elif name.endswith(_PROJECTIONS):
                hooks.enter_context(module.register_forward_hook(keep("attention_output")))
        weights = reference(input_ids=torch.tensor([tokens]), output_attentions=True).attentions
    rows = {f"{at}.{name}": t[-count:] for name in OUTPUTS for at, t in enumerate(found[name])}
    return rows | {f"{at}.{OUTPUTS[2]}": w[0, :, -count:, -count:] for at, w in enumerate(weights)}


def assert_activations(server, zoo, models, length=90):
    """Longer than a tiny model's sliding window, and than a step under `TIGHT_FLAGS`."""
    tokens = random_tokens("activations", length)
    body = {"prompt": tokens, "layers": [1, 0], "outputs": OUTPUTS, "format": "safetensors"}
    for model in models:
        reply = server.http.post("/v1/activations", json={"model": model, **body})
        assert reply.status_code == 200, f"{reply.text}\n{server.log[-3000:]}"
        actual = load(reply.content)
        assert actual.pop("token_ids").tolist() == tokens
        expected = expected_activations(zoo, model, tokens)
        gap = max(float((actual[key] - expected[key]).abs().max()) for key in expected)
        print(f"largest gap in the activations of {model}: {gap:.2g}")
        torch.testing.assert_close(actual, expected, atol=TOLERANCES["float32"], rtol=0)


def assert_rows_in(server, zoo, models):
    """`prompt_embeds` for each of `models` and `soft_prompt`s, in one batch, with penalties."""

    def ask(model, rows, tokens, penalty):
        if tokens:
            return server.complete(model, tokens, soft_prompt=rows.tolist())
        embeds = as_prompt_embeds(rows)
        return server.complete(model, None, prompt_embeds=embeds, repetition_penalty=penalty)

    noise = torch.Generator().manual_seed(0)
    cases = [
        (model, 0.08 * torch.randn(5 + 17 * at, 128, generator=noise), None, 1 + at % 2)
        for at, model in enumerate(models)
    ]
    cases += [("base", cases[at][1], random_tokens(at, 9), 1) for at in range(3)]
    for (model, rows, tokens, penalty), reply in zip(cases, concurrently(ask, cases), strict=True):
        assert reply["usage"]["prompt_tokens"] == len(tokens or rows)
        rows = torch.cat([rows, embeds_of(zoo, tokens)]) if tokens else rows
        gap = gap_behind_rows(zoo, model, rows, reply["choices"][0], penalty)
        assert gap <= TOLERANCES["float32"], model

    # Only the id that stands in for an embedding, and one other, may be picked.
    for _, rows, _, _ in cases:
        choose = {"prompt_embeds": as_prompt_embeds(rows), "allowed_token_ids": [0, 300]}
        picks = [
            server.complete("base", None, max_tokens=1, repetition_penalty=penalty, **choose)
            for penalty in (1, 0.01, 100)
        ]
        assert len({pick["choices"][0]["token_ids"][0] for pick in picks}) == 1
