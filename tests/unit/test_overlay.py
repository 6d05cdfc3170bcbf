from itertools import accumulate

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adapter_commons.batch import BatchLayout
from prompt_adapter.overlay import Overlay
from prompt_adapter.placeholders import VirtualTokens, cache_salt, placeholders
from prompt_adapter.spans import Span, virtual_spans

PROMPTS = {f"p{n}": torch.arange(n * 2.0).view(n, 2) + 20 * n for n in (1, 3, 4, 7, 8)}
request = st.tuples(st.sampled_from([None, *PROMPTS]), st.integers(0, 9), st.integers(1, 9))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.lists(request, min_size=1, max_size=8), max_size=4))
def test_exactly_the_virtual_positions_are_overwritten(steps):
    overlay = Overlay(torch.zeros(2, 8, 2))
    for digest, rows in PROMPTS.items():
        overlay.load(digest, rows)
    for step in steps:
        digests, computed, scheduled = zip(*step, strict=True)
        ids = [str(at) for at in range(len(step))]
        prefixes = {
            id: VirtualTokens(digest, len(PROMPTS[digest]))
            for id, digest in zip(ids, digests, strict=True)
            if digest
        }
        embeds = torch.full((sum(scheduled), 2), -1.0)
        layout = BatchLayout(ids, computed, [0, *accumulate(scheduled)])
        overlay.apply(virtual_spans(layout, prefixes), embeds)
        assert embeds.tolist() == [
            PROMPTS[digest][at].tolist() if digest and at < len(PROMPTS[digest]) else [-1, -1]
            for digest, done, count in step
            for at in range(done, done + count)
        ]


def test_rows_are_cast_and_a_dropped_prompt_leaves_nothing_behind():
    overlay = Overlay(torch.zeros(1, 1, 2, dtype=torch.float16))
    embeds = torch.zeros(1, 2, dtype=torch.float16)
    for value in (1.5, -3.0):
        overlay.load("p", torch.full((1, 2), value, dtype=torch.bfloat16))
        overlay.apply([Span("p", 0, 1, 0)], embeds)
        assert embeds.tolist() == [[value, value]]
        overlay.drop("p")


def test_placeholders_add_no_token_to_a_repetition_penalty():
    assert placeholders(2, [7, 9], 1.0) == placeholders(2, [8, 9], 1.0)
    assert placeholders(2, [7, 9], 1.2) == [7, 7]


def test_no_two_adapters_and_client_salts_share_a_salt():
    pairs = [(None, None), (None, "a"), ("a", None), ("a", "b"), ("ab", None), (None, "null")]
    pairs.append((None, cache_salt("a", None)))
    assert len({cache_salt(*pair) for pair in pairs}) == len(pairs)
