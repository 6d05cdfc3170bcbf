"""Fills a store with the code of whichever commit is on the path, and prints what that code reads.

`write.py` runs it. Its arguments are a folder, or the URLs of a bucket and a catalog.
"""

import json
import secrets
import sys
import time
from dataclasses import replace
from datetime import date
from pathlib import Path

import torch
from contents import contents

from adapter_commons.catalog.records import Origin
from adapter_commons.shared.opening import open_shared_store

try:
    from adapter_commons.catalog.requests import Arrival, Author, Update
    from adapter_commons.identity import adapter as identity
    from adapter_commons.identity.callers import Caller
    from adapter_commons.identity.canonical import CanonicalAdapter
    from adapter_commons.identity.classes import Classes, ProblemType
    from adapter_commons.store.folder import open_store
    from lora_bridge.lora.towers import for_text_only

    try:
        from adapter_commons.identity.keys import NewKey
    except ImportError:
        from adapter_commons.identity.callers import NewKey

    HAS_RELEASES = True
except ImportError:
    from adapter_commons.canonical import CanonicalAdapter
    from adapter_commons.store_folder import open_store

    from adapter_commons import adapter as identity

    HAS_RELEASES = False

Kind, Selection = identity.Kind, identity.Selection
MODULE = "model.layers.0.self_attn.k_proj"
SECRETS = iter("12")
KEY = f"base_model.model.{MODULE}"


def prompt(value):
    config = {"peft_type": "PROMPT_TUNING", "task_type": "CAUSAL_LM", "num_virtual_tokens": 1}
    tensors = {"prompt_embeddings": torch.full((1, 128), float(value))}
    return CanonicalAdapter(Kind.SOFT_PROMPT, "PROMPT_TUNING", config, tensors, 1)


def lora(**more):
    config = {"peft_type": "LORA", "target_modules": [MODULE], "r": 1, "lora_alpha": 1}
    config |= {"rank_pattern": {}, "alpha_pattern": {}}
    tensors = {
        f"{KEY}.lora_A.weight": torch.ones(1, 128),
        f"{KEY}.lora_B.weight": torch.ones(128, 1),
    }
    tensors |= {f"{KEY}.{name}": tensor for name, tensor in more.items()}
    return CanonicalAdapter(Kind.LORA, "LORA", config, tensors, rank=1)


def stand_in(kind, **traits):
    """The catalog knows it as that kind, but no reader would take its files."""
    return CanonicalAdapter(kind, "LORA", {"kind": kind}, {"values": torch.ones(1)}, **traits)


def encoders():
    from adapter_commons.identity.encoding import NORMALIZE, Framing, Pooling, PoolingMode, Stage

    framing = Framing((("query", "é: "),), "query", 9, "left", "flat", '{"a": 1}', False)
    pooling = Pooling(PoolingMode.MEAN, 8, False, (Stage("Dense", "Tanh", True), NORMALIZE))
    return {
        "embedder": stand_in(Kind.EMBEDDER, pooling=pooling, framing=framing),
        "reranker": replace(
            stand_in(Kind.CLASSIFIER, classes=Classes(("LABEL_0",)), framing=framing),
            config={"kind": "reranker"},
        ),
    }


def fill(folder):
    catalog = folder.catalog

    def put(canonical):
        with folder.store.put(canonical) as stored:
            return stored

    def add(name, canonical, *more, **options):
        return catalog.add(name, put(canonical), *(more or [Origin.API]), **options)

    add("a", prompt(1))
    second = add("a", prompt(2)).current.adapter
    flagged = add("flagged", lora(), Origin.FLAG, "files").current.adapter
    catalog.add("pair", Selection.of([flagged, second]).as_one("flagged@1+a@2"), Origin.API)
    add("removed", prompt(1))
    catalog.remove("removed", Origin.API)
    prefix = stand_in(Kind.PREFIX, virtual_tokens=4, warnings=("é",))
    add("prefix", prefix.with_chat_templates({"default": "{{ messages }}"}), Origin.WATCH, "seen")
    table = put(stand_in(Kind.EMBEDDING))
    if not HAS_RELEASES:
        catalog.add("table", Selection(lora=flagged, table=table).as_one(), Origin.API)
        add("a", prompt(3))
        catalog.rollback("a", None)
        return

    staging = Arrival(activate=False, labels={"eval": "0.9"})
    add("a", prompt(3), arrival=staging, source="upload")
    release = Update(aliases={"next": 3}, traffic={1: 10, 2: 90}, keep_loaded=True)
    catalog.update("a", release, None, None)
    add("dora", replace(lora(served_scale=torch.full((128,), 2.0)), is_scaled=True))
    add("text-only", for_text_only(lora()))
    add("hidden", prompt(1), Origin.WATCH, "watched")
    catalog.hide("hidden", Origin.WATCH)
    rows = put(stand_in(Kind.TOKEN_ROWS, vocabulary=9, has_head=True))
    if hasattr(identity, "Basis"):
        catalog.starts.record("weights")
        rows = replace(rows, basis=identity.Basis("weights", True, "source"))
    tokenizer = put(stand_in(Kind.TOKENIZER))
    classes = Classes(("no", "yes\0"), ProblemType.SINGLE_LABEL, 0)
    head = put(stand_in(Kind.CLASSIFIER, classes=classes))
    together = {
        "table": [flagged, table],
        "rows": [rows],
        "chat": [flagged, rows, tokenizer],
        "spoken": [second, tokenizer],
        "head": [head],
        "guard": [flagged, head],
    }
    if hasattr(Kind, "EMBEDDER"):
        together |= {name: [flagged, put(part)] for name, part in encoders().items()}
    made = {name: identity.as_one(parts) for name, parts in together.items()}
    made["chat-pair"] = Selection.of([made["chat"], second]).as_one("chat@1+a@2")
    for name, adapter in made.items():
        catalog.add(name, adapter, Origin.API)

    catalog.keys.create(NewKey(name="old", prefix="b/"), "admin")
    catalog.keys.revoke("old", "admin")
    _, key = catalog.keys.create(
        NewKey(name="k", prefix="a/", role="manage", max_bytes=9999), "admin"
    )
    for value in (1, 2, 3):
        add("a/own", prompt(value), author=Author(Caller("k", key)))
    catalog.rollback("a/own", None)
    counts = {"writer": "w", "requests": 1, "prompt_tokens": 2, "completion_tokens": 3}
    counts["day"] = date(2026, 12, 31)
    users = [
        {"key": "admin", "prefix": "", "model": "a"},
        {"key": "k", "prefix": "a/", "model": "a/own"},
    ]
    catalog.totals.write([counts | user for user in users])


if __name__ == "__main__":
    # The local store and the shared one then have the same times and keys.
    time.time, secrets.token_urlsafe = lambda: 1798700000, lambda _: next(SECRETS)
    where, *catalog_url = sys.argv[1:]
    if catalog_url:
        opening = open_shared_store(where, *catalog_url, "m", 5, None, 2**20)
    else:
        opening = open_store(Path(where), "m", 5)
    with opening as opened:
        fill(opened)
        print(json.dumps(contents(opened.catalog)))
