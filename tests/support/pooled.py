"""A zoo's adapters as embedders, against PEFT's hidden states. It needs only PEFT itself."""

from contextlib import contextmanager

import torch
from torch.nn.functional import normalize

from tests.support.parity import TOLERANCES, concurrently, random_tokens

_MODES = {"wide": "mean", "qv": "lasttoken", "prefix": "mean", "short": "lasttoken"}


def add_embedder(server, name, folder, pooling):
    files = [("files", (file.name, file.read_bytes())) for file in folder.glob("adapter_*")]
    reply = server.http.put(f"/v1/adapters/{name}", files=files, data={"pooling": pooling})
    assert reply.status_code == 200, reply.text


def vectors_of(server, model, texts, **body):
    data = server.post("/v1/embeddings", model=model, input=texts, **body)["data"]
    return torch.tensor([each["embedding"] for each in data])


def expected_vector(zoo, name, pooling, tokens):
    with torch.no_grad():
        output = zoo.reference(name)(input_ids=torch.tensor([tokens]), output_hidden_states=True)
    states = output.hidden_states[-1][0, -len(tokens) :]
    return normalize(states.mean(0) if pooling == "mean" else states[-1], dim=0)


@contextmanager
def as_embedders(server, zoo, modes=None):
    """Gives the pooling of each adapter that is served as `NAME-vectors` meanwhile."""
    folders = zoo.loras | zoo.prompts
    modes = modes or {name: mode for name, mode in _MODES.items() if name in folders}
    for name, pooling in modes.items():
        add_embedder(server, f"{name}-vectors", folders[name], pooling)
    yield modes
    for name in modes:
        server.http.delete(f"/v1/adapters/{name}-vectors").raise_for_status()


def vector_gap(server, zoo, modes, lengths=(1, 5, 100), seed=0):
    """The largest distance to PEFT's vector. All have the length 1."""
    prompts = [random_tokens(f"pooled {seed} {at}", length) for at, length in enumerate(lengths)]
    cases = [(f"{name}-vectors", prompts) for name in modes]
    found = torch.cat(concurrently(lambda *case: vectors_of(server, *case), cases))
    expected = [expected_vector(zoo, *each, ids) for each in modes.items() for ids in prompts]
    return float((found - torch.stack(expected)).norm(dim=1).max())


def assert_vectors(server, zoo, dtype="float32", modes=None):
    """Beside a request that decodes, and a second time when the prefix cache knows the texts."""
    with (
        as_embedders(server, zoo, modes) as modes,
        server.stream("base", [5, 6] * 4, max_tokens=40),
    ):
        gaps = [vector_gap(server, zoo, modes) for _ in range(2)]
    print(f"largest gap of an embedder: {max(gaps):.2g}")
    assert max(gaps) <= TOLERANCES[dtype]
