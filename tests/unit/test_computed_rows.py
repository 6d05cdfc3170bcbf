import torch

from adapter_commons.identity.adapter import Kind
from adapter_commons.worker.step import Segment, Stamp, Step
from prompt_adapter.soft.computed import ComputedRows


def run(cache, *requests, value=None, salt=None):
    """A request is its LoRA, its first position and its count of rows. Returns the known ones."""
    segments, positions = [], []
    for lora, first, count in requests:
        stamps = {Kind.SOFT_PROMPT: Stamp("soft", 10, salt)} | (
            {Kind.LORA: Stamp(lora)} if lora else {}
        )
        segments.append(Segment(stamps, range(len(positions), len(positions) + count), first))
        positions += range(first, first + count)
    rows = torch.tensor(positions, dtype=torch.float32)[:, None]
    reuse = cache.look_up(Step(segments, rows, rows))
    if reuse.wanted:
        cache.keep(reuse, rows[reuse.wanted] + (value or 0))
    assert torch.cat([rows[:0], *reuse.values]).equal(rows[reuse.known])
    return reuse.known


def test_rows_are_known_only_with_the_same_adapters_and_positions():
    cache = ComputedRows(1000)
    assert run(cache, (None, 0, 12), (None, 0, 12), ("a", 4, 3)) == []
    assert run(cache, ("b", 8, 3), (None, 8, 5), ("a", 5, 2), (None, 10, 1)) == [3, 4, 8, 9]
    assert run(cache, ("a", 5, 3), ("b", 7, 3)) == []


def test_rows_are_not_shared_between_salts():
    cache = ComputedRows(1000)
    assert [run(cache, (None, 9, 1), salt=salt) for salt in "aba"] == [[], [], [0]]


def test_rows_that_overflowed_are_not_kept():
    cache = ComputedRows(1000)
    run(cache, (None, 0, 12), value=torch.nan)
    assert run(cache, (None, 0, 12)) == []


def test_rows_go_with_either_adapter_and_within_the_bound():
    cache, all_known = ComputedRows(80), list(range(10))
    run(cache, ("a", 0, 10), ("b", 0, 10), ("c", 0, 10))
    assert run(cache, ("c", 0, 10), ("a", 0, 10)) == all_known
    cache.drop("a")
    assert run(cache, ("c", 0, 10), ("a", 0, 10)) == all_known
    cache.drop("soft")
    assert run(cache, ("c", 0, 10), ("a", 0, 10)) == []
    assert run(small := ComputedRows(8), ("a", 0, 10)) == run(small, ("a", 0, 10)) == []


def test_a_flood_of_salts_pushes_out_no_rows_of_other_adapters():
    cache, all_known = ComputedRows(1000), list(range(10))
    run(cache, ("calm", 0, 10))
    for salt in range(100):
        run(cache, ("loud", 0, 10), salt=str(salt))
        assert run(cache, ("loud", 0, 10), salt="busy") == (all_known if salt else [])
    assert run(cache, ("calm", 0, 10)) == run(cache, ("loud", 0, 10), salt="99") == all_known


def test_the_rows_of_several_salts_stay_within_the_bound():
    cache = ComputedRows(80)
    known = [bool(run(cache, (None, 0, 10), salt=salt)) for salt in "abccba"]
    assert known == [False, False, False, True, True, False]
