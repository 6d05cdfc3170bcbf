"""Trains an embedder and a reranker as LoRAs of one base model, in minutes on a CPU.

python examples/retrieval/train.py runs/retrieval

The texts are the handbook of an invented island. They and the questions are model-written and
model-labelled. The questions are split by passage, and training sees neither a held-out question
nor its passage. Each held-out question is searched for among all the passages.
"""

import argparse
import random
from pathlib import Path

import torch
from passages import TEXTS, read_passages
from peft import LoraConfig
from quality import CANDIDATES, print_quality, read_questions
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from torch.nn.functional import cross_entropy

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = {"query": "Question: ", "document": "Passage: "}
# The reranker reads a head and then a tail. Its chat template tells a server the same.
HEAD, TAIL = "Passage: {}\n", "Question: {}\nAnswer:"
ROLE = "{{{{ (messages | selectattr('role', 'eq', '{}') | first).content }}}}"
TEMPLATE = (HEAD + TAIL).format(ROLE.format("document"), ROLE.format("query"))
LORA = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}


def new_embedder():
    """Averages the hidden states of a text, which goes through no chat template."""
    first = Transformer(
        MODEL,
        model_kwargs={"dtype": "float32"},
        modality_config={"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
        module_output_name="token_embeddings",
    )
    modules = [first, Pooling(first.get_embedding_dimension(), "mean"), Normalize()]
    embedder = SentenceTransformer(modules=modules, prompts=PROMPTS, device="cpu")
    embedder.add_adapter(LoraConfig(task_type="FEATURE_EXTRACTION", **LORA))
    return embedder


def new_reranker():
    """Scores a pair by how much likelier the next word is Yes than No."""
    first = Transformer(
        MODEL,
        transformer_task="text-generation",
        model_kwargs={"dtype": "float32"},
        processor_kwargs={"chat_template": TEMPLATE},
    )
    yes, no = first.tokenizer.convert_tokens_to_ids(["Yes", "No"])
    reranker = CrossEncoder(modules=[first, LogitScore(yes, no)], device="cpu")
    reranker.add_adapter(LoraConfig(task_type="CAUSAL_LM", **LORA))
    return reranker


def embedder_losses(embedder, examples):
    """Each question must pick its own passage from those of the batch."""

    def embed(texts, kind):
        return embedder(embedder.preprocess(texts, prompt=PROMPTS[kind]))["sentence_embedding"]

    while True:
        passages = random.sample(list(examples), 12)
        questions = [question for passage in passages for question in examples[passage]]
        labels = [row for row, passage in enumerate(passages) for _ in examples[passage]]
        similarities = embed(questions, "query") @ embed(passages, "document").T
        yield cross_entropy(similarities / 0.05, torch.tensor(labels))


def score_all_pairs(reranker, passages, questions):
    """Returns a row of scores for each passage, which is read once for all the questions."""
    model, tokenizer = reranker[0].model, reranker.tokenizer
    padded = {"padding": True, "padding_side": "left", "return_tensors": "pt"}
    heads = tokenizer([HEAD.format(passage) for passage in passages], **padded)
    tails = tokenizer([TAIL.format(question) for question in questions] * len(passages), **padded)
    cache = model(**heads, use_cache=True, logits_to_keep=1).past_key_values
    cache.batch_repeat_interleave(len(questions))
    seen = heads.attention_mask.repeat_interleave(len(questions), dim=0)
    logits = model(
        tails.input_ids,
        attention_mask=torch.cat([seen, tails.attention_mask], dim=1),
        position_ids=seen.shape[1] - 1 + tails.attention_mask.cumsum(dim=1),
        past_key_values=cache,
        logits_to_keep=1,
    ).logits
    return reranker[1]({"causal_logits": logits})["scores"].view(len(passages), len(questions))


def reranker_losses(reranker, examples):
    """Each question must pick its own passage, and each passage its own question."""
    texts = list(examples)
    while True:
        # Neighbours share a subject, as the passages that a search finds do.
        start = random.randrange(len(texts) - 4)
        passages = random.sample(texts[start : start + 5], 4)
        questions = [random.choice(examples[passage]) for passage in passages]
        scores, labels = score_all_pairs(reranker, passages, questions), torch.arange(4)
        yield (cross_entropy(scores, labels) + cross_entropy(scores.T, labels)) / 2


def fit(model, losses, steps, rate):
    """Takes a step on each of the first losses, at a rate that warms up and then decays."""
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / 5, 1 - step / steps)
    )
    model.train()
    for step in range(1, steps + 1):
        loss = next(losses)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
        if step % 10 == 0:
            print(f"{type(model).__name__}, step {step} of {steps}: loss {loss.item():.3f}")


def search(embedder, questions, passages):
    """Returns for each question the names of all passages, the nearest first."""
    queries = embedder.encode_query(list(questions))
    documents = embedder.encode_document(list(passages.values()), batch_size=8)
    names = list(passages)
    return [[names[row] for row in rows] for rows in (-queries @ documents.T).argsort()]


def rerank(reranker, questions, passages, rankings):
    """Returns the rankings, with the first few of each in the reranker's order."""
    pairs = [
        (question, passages[name])
        for question, names in zip(questions, rankings, strict=True)
        for name in names[:CANDIDATES]
    ]
    scores = reranker.predict(pairs, batch_size=16).reshape(-1, CANDIDATES)
    return [
        [names[row] for row in rows] + names[CANDIDATES:]
        for names, rows in zip(rankings, (-scores).argsort(), strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to save embedder/ and reranker/")
    parser.add_argument(
        "--split",
        choices=["test", "validation"],
        default="test",
        help="the held-out questions to report on; choose settings on validation",
    )
    args = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    passages, questions = read_passages(TEXTS), read_questions(args.split)
    examples = {}
    for question, name in read_questions("train").items():
        examples.setdefault(passages[name], []).append(question)

    embedder = new_embedder()
    searches = {"untrained embedder": search(embedder, questions, passages)}
    fit(embedder, embedder_losses(embedder, examples), steps=20, rate=1e-3)
    embedder.save_pretrained(str(args.folder / "embedder"), create_model_card=False)
    found = searches["trained embedder"] = search(embedder, questions, passages)

    reranker = new_reranker()
    searches["  with the untrained reranker"] = rerank(reranker, questions, passages, found)
    fit(reranker, reranker_losses(reranker, examples), steps=30, rate=1e-3)
    reranker.save_pretrained(str(args.folder / "reranker"), create_model_card=False)
    searches["  with the trained reranker"] = rerank(reranker, questions, passages, found)
    print_quality(questions, searches)


if __name__ == "__main__":
    main()
