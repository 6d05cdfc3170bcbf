"""Tokenizers as trainers change them, saved beside an adapter."""

import json
import shutil

import transformers

ENDING = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}A:"
MARKED = "{% for m in messages %}<|user|>{{ m.content }}{{ eos_token }}{% endfor %}<|bot|>"
# In the order of `NEW_IDS`.
NEW_TOKENS = ["<|user|>", "<|bot|>", "<|over|>", "\N{SNOWMAN}snow"]
RENAMED = {"<301>": "<think>", "<302>": "</think>", "<303>": "<tool_call>", "<304>": "</tool_call>"}
THINK, END_THINK, TOOL_CALL, END_TOOL_CALL = range(301, 305)


def beside(zoo, source, name, change):
    """A copy of an adapter under a new name, with the base tokenizer as `change` leaves it."""
    folder = shutil.copytree((zoo.loras | zoo.prompts)[source], zoo.folder / name)
    (zoo.loras if source in zoo.loras else zoo.prompts)[name] = folder
    zoo.sizes |= {name: zoo.sizes[source]} if source in zoo.sizes else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(zoo.model)
    change(tokenizer)
    tokenizer.save_pretrained(folder)
    return folder


def with_padding(tokenizer):
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    tokenizer(["a", "bc"], padding=True, truncation=True, max_length=7)


def with_end_token(tokenizer):
    tokenizer.add_special_tokens({"eos_token": "<300>"})
    tokenizer.chat_template = ENDING


def with_new_tokens(tokenizer):
    tokenizer.add_tokens(NEW_TOKENS[:2], special_tokens=True)
    tokenizer.add_special_tokens({"eos_token": NEW_TOKENS[2]})
    tokenizer.add_tokens(NEW_TOKENS[3:])
    tokenizer.chat_template = MARKED


def rename_reserved(folder):
    """As Unsloth does: it edits the tokenizer's text, and the ids stay."""
    for file in (folder / "tokenizer.json", folder / "tokenizer_config.json"):
        text = file.read_text()
        for old, new in (RENAMED | {"</s>": "<|im_end|>"}).items():
            text = text.replace(json.dumps(old), json.dumps(new))
        file.write_text(text)
    return folder


def with_reserved_tokens(tokenizer):
    tokenizer.add_tokens(list(RENAMED))
    tokenizer.chat_template = ENDING


def replacing(pattern, content):
    return {"type": "Replace", "pattern": pattern, "content": content}


def with_steps(folder, changes):
    file = folder / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


# Changes to a tokenizer.json. The first passes on any single token, and panics on 40 letters.
BACKTRACKING = {
    "decoder": {
        "type": "Sequence",
        "decoders": [{"type": "Fuse"}, replacing({"Regex": r"(\w|\w\w|\w)+\d\d\W\W"}, "")],
    }
}
TENFOLD = {
    "normalizer": {"type": "Sequence", "normalizers": [replacing({"String": "a"}, "a" * 10)] * 6}
}
LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
