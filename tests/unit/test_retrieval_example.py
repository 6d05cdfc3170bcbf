"""The retrieval example's figures mean something only if its questions are held out."""

import itertools
import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "retrieval"
passages = runpy.run_path(str(EXAMPLE / "passages.py"))
quality = runpy.run_path(str(EXAMPLE / "quality.py"))


def test_the_splits_share_no_question_and_no_passage():
    splits = [quality["read_questions"](split) for split in ("train", "validation", "test")]
    for one, other in itertools.combinations(splits, 2):
        assert one.keys().isdisjoint(other)
        assert set(one.values()).isdisjoint(other.values())
    assert sum(map(len, splits)) == len(quality["QUESTIONS"].read_text().splitlines())
    labels = {name for split in splits for name in split.values()}
    assert labels == passages["read_passages"](passages["TEXTS"]).keys()


def test_the_figures_of_known_ranks(capsys):
    questions = {"first": "a", "second": "b", "fifth": "e", "sixth": "f"}
    quality["print_quality"](questions, {"search": [list("abcdef")] * 4})
    assert capsys.readouterr().out.splitlines()[1].split() == ["search", "0.25", "0.75", "0.47"]
