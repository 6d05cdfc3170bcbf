"""Reads the labelled questions, and measures how high a search ranks their passages."""

import json
from pathlib import Path

QUESTIONS = Path(__file__).with_name("questions.jsonl")
# How many of the nearest passages the reranker reads.
CANDIDATES = 5


def read_questions(split: str) -> dict[str, str]:
    """Returns the questions of `train`, `validation` or `test`, each with its passage's name."""
    rows = map(json.loads, QUESTIONS.read_text(encoding="utf-8").splitlines())
    return {row["question"]: row["passage"] for row in rows if row["split"] == split}


def print_quality(questions: dict[str, str], searches: dict[str, list[list[str]]]) -> None:
    """Prints a row for each search, which has all passages' names in order for each question."""
    print(f"{f'{len(questions)} questions':<36}{'recall@1':>10}{'recall@5':>10}{'MRR':>7}")
    for title, rankings in searches.items():
        ranks = [
            ranking.index(name) + 1
            for ranking, name in zip(rankings, questions.values(), strict=True)
        ]
        first, five = (sum(rank <= k for rank in ranks) / len(ranks) for k in (1, 5))
        reciprocal = sum(1 / rank for rank in ranks) / len(ranks)
        print(f"{title:<36}{first:>10.2f}{five:>10.2f}{reciprocal:>7.2f}")
