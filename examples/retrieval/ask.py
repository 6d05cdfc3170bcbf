"""Answers questions over a folder of text. One server embeds, reranks and writes the answer.

adapter-server serve HuggingFaceTB/SmolLM2-135M-Instruct \\
    --lora-modules embedder=runs/retrieval/embedder reranker=runs/retrieval/reranker
python examples/retrieval/ask.py http://127.0.0.1:8000 "Can my dog come on the ferry?"

It needs `pip install openai`. If the server asks for a key, set ADAPTER_SERVER_KEY.
"""

import argparse
import os
from pathlib import Path

import numpy as np
from openai import OpenAI
from passages import TEXTS, read_passages
from quality import CANDIDATES, print_quality, read_questions

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 64


class Index:
    """The passages' vectors, and the version of the embedder that made them."""

    def __init__(self, client, passages):
        self.client, self.passages, self.embedder = client, passages, "embedder"
        texts = list(passages.values())
        batches = [texts[start : start + BATCH] for start in range(0, len(texts), BATCH)]
        self.vectors = np.concatenate([self.embed(batch, "document") for batch in batches])

    def embed(self, texts, kind):
        reply = self.client.embeddings.create(
            model=self.embedder, input=texts, extra_body={"prompt_name": kind}
        )
        # The reply names a version, such as `embedder@1`. Another version's vectors would not
        # be comparable, so all later requests ask for this one.
        self.embedder = reply.model
        return np.array([each.embedding for each in reply.data])

    def search(self, question):
        """Returns the names of all passages, the nearest first."""
        similarities = self.vectors @ self.embed([question], "query")[0]
        names = list(self.passages)
        return [names[row] for row in np.argsort(-similarities)]

    def rerank(self, question, names):
        """Returns the names, with the first few in the reranker's order."""
        documents = [self.passages[name] for name in names[:CANDIDATES]]
        body = {"model": "reranker", "query": question, "documents": documents}
        results = self.client.post("/rerank", body=body, cast_to=object)["results"]
        return [names[result["index"]] for result in results] + names[CANDIDATES:]


def answer(client, question, passage):
    prompt = f"{passage}\n\nAnswer in one sentence, from the text above: {question}"
    reply = client.chat.completions.create(
        model=MODEL, messages=[{"role": "user", "content": prompt}], temperature=0, max_tokens=60
    )
    return reply.choices[0].message.content


def measure(index):
    questions = read_questions("test")
    found = [index.search(question) for question in questions]
    reranked = list(map(index.rerank, questions, found))
    print_quality(questions, {index.embedder: found, "with the reranker": reranked})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="the server's address")
    parser.add_argument("questions", nargs="*")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--texts", type=Path, default=TEXTS, help="a folder of .txt files")
    source.add_argument("--measure", action="store_true", help="score the held-out questions")
    args = parser.parse_args()
    if not (args.questions or args.measure):
        parser.error("give a question, or --measure")
    if not (passages := read_passages(args.texts)):
        parser.error(f"{args.texts} has no .txt file with text in it")

    key = os.environ.get("ADAPTER_SERVER_KEY") or "none"
    client = OpenAI(base_url=f"{args.url.rstrip('/')}/v1", api_key=key)
    index = Index(client, passages)
    print(f"Indexed {len(passages)} passages with {index.embedder}")
    for question in args.questions:
        best = index.rerank(question, index.search(question))[0]
        print(f"\n{question}\n  {best}: {passages[best]}")
        print(f"  Answer: {answer(client, question, passages[best])}")
    if args.measure:
        measure(index)


if __name__ == "__main__":
    main()
