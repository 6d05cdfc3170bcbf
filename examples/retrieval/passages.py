"""Reads a folder of text as passages."""

import re
from pathlib import Path

TEXTS = Path(__file__).with_name("texts")


def read_passages(folder: Path) -> dict[str, str]:
    """Returns the paragraphs of the folder's .txt files, under names such as `waste.txt#3`."""
    passages = {}
    for path in sorted(folder.glob("*.txt")):
        paragraphs = re.split(r"\n\s*\n", path.read_text(encoding="utf-8"))
        for number, paragraph in enumerate(filter(str.strip, paragraphs), 1):
            passages[f"{path.name}#{number}"] = " ".join(paragraph.split())
    return passages
