"""Ranks a long prompt's tokens by early-layer attention, then generates from the kept ones.

python examples/prune_prompt.py http://127.0.0.1:8000

If the server has an admin key, set ADAPTER_SERVER_ADMIN_KEY.
"""

import os
import sys

import httpx
import numpy as np
from safetensors.numpy import load

LAYER, QUESTION_TOKENS, KEPT_SHARE = 1, 12, 0.5
FILLER = "The weather was mild, and nothing happened. "
PROMPT = f"{FILLER * 3}The code word is tulip. {FILLER * 3}\nWhat is the code word? It is"

key = os.environ.get("ADAPTER_SERVER_ADMIN_KEY")
headers = {"Authorization": f"Bearer {key}"} if key else {}
http = httpx.Client(base_url=sys.argv[1], headers=headers, timeout=300)

query = {"prompt": PROMPT, "layers": [LAYER], "outputs": ["attention_weights"]}
reply = http.post("/v1/activations", json={**query, "format": "safetensors"}).raise_for_status()
found = load(reply.content)
tokens, weights = found["token_ids"], found[f"{LAYER}.attention_weights"]

# A token is worth the most attention that any head gives it from the question, which stays whole.
worth = weights[:, -QUESTION_TOKENS:].max(axis=(0, 1))
worth[-QUESTION_TOKENS:] = np.inf
kept = tokens[np.sort(np.argsort(-worth)[: int(len(tokens) * KEPT_SHARE)])]

for name, ids in (("all", tokens), ("kept", kept)):
    body = {"prompt": ids.tolist(), "max_tokens": 4, "temperature": 0}
    text = http.post("/v1/completions", json=body).json()["choices"][0]["text"]
    print(f"{name} {len(ids)} tokens: {text!r}")
