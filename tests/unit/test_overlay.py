from itertools import accumulate

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adapter_commons.identity.adapter import Kind
from adapter_commons.worker.step import Step
from prompt_adapter.placeholders import cache_salt, placeholders
from prompt_adapter.rows import ROWS_KEY
from prompt_adapter.soft.overlay import Overlay
from tests.support.holders import segment

PROMPTS = {f"p{n}": torch.arange(n * 2.0).view(n, 2) + 20 * n for n in (1, 3, 4, 7, 8)}
request = st.tuples(st.sampled_from([None, *PROMPTS]), st.integers(0, 9), st.integers(1, 9))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.lists(request, min_size=1, max_size=8), max_size=4))
def test_exactly_the_virtual_positions_are_overwritten(steps):
    overlay = Overlay(torch.zeros(2, 8, 2))
    for digest, rows in PROMPTS.items():
        overlay.load(digest, {ROWS_KEY: rows})
    for step in steps:
        starts = [0, *accumulate(count for _, _, count in step)]
        segments = [
            segment(Kind.SOFT_PROMPT, digest, start, count, done)
            for (digest, done, count), start in zip(step, starts, strict=False)
            if digest
        ]
        embeds = torch.full((starts[-1], 2), -1.0)

        overlay.apply(Step(segments, None, embeds))

        assert embeds.tolist() == [
            PROMPTS[digest][at].tolist() if digest and at < len(PROMPTS[digest]) else [-1, -1]
            for digest, done, count in step
            for at in range(done, done + count)
        ]


def test_rows_are_cast_and_a_dropped_prompt_leaves_nothing_behind():
    overlay = Overlay(torch.zeros(1, 1, 2, dtype=torch.float16))
    embeds = torch.zeros(1, 2, dtype=torch.float16)
    for value in (1.5, -3.0):
        overlay.load("p", {ROWS_KEY: torch.full((1, 2), value, dtype=torch.bfloat16)})
        overlay.apply(Step([segment(Kind.SOFT_PROMPT, "p", 0, 1)], None, embeds))
        assert embeds.tolist() == [[value, value]]
        overlay.drop("p")


def test_placeholders_add_no_token_to_a_repetition_penalty():
    assert placeholders(2, [7, 9], 1.0) == placeholders(2, [8, 9], 1.0)
    assert placeholders(2, [7, 9], 1.2) == [7, 7]


def test_no_two_adapters_and_client_salts_share_a_salt():
    pairs = [([], None), ([], "a"), (["a"], None), (["a"], "b"), (["ab"], None), ([], "null")]
    pairs += [(["a", "b"], None), ([], cache_salt(["a"], None))]
    assert len({cache_salt(*pair) for pair in pairs}) == len(pairs)
