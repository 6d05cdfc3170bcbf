"""Puts vectors from your own encoder in front of a chat. The client needs no torch.

python examples/context_vectors.py http://127.0.0.1:8000
"""

import random
import sys

from openai import OpenAI

client = OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="unused")
base = client.models.list().data[0]


def encode(document: str) -> list[float]:
    """Put a retriever or an encoder here that was trained with the base model. This is noise."""
    noise = random.Random(document)
    return [noise.gauss(0, 0.1) for _ in range(base.model_extra["embedding_width"])]


for documents in (["a menu"], ["a timetable", "a map"]):
    reply = client.chat.completions.create(
        model=base.id,
        messages=[{"role": "user", "content": "What is this about?"}],
        max_tokens=12,
        temperature=0,
        extra_body={"soft_prompt": [encode(document) for document in documents]},
    )
    print(f"{documents}: {reply.choices[0].message.content!r}")
