from hypothesis import given, settings
from hypothesis import strategies as st

from adapter_commons.worker.device_slots import SlotTable


@settings(derandomize=True, max_examples=100)
@given(st.integers(1, 4), st.lists(st.tuples(st.booleans(), st.sampled_from("abcdef"))))
def test_the_most_recently_used_digests_hold_the_slots(capacity, operations):
    table, recent, contents = SlotTable(capacity), [], {}
    for use, digest in operations:
        others = [other for other in recent if other != digest]
        if use:
            slot, filled = table.acquire(digest)
            assert filled == (digest in recent)
            assert not filled or contents[slot] == digest
            contents[slot] = digest
            recent = [*others, digest][-capacity:]
        else:
            table.release(digest)
            recent = others
        assert sorted([*table._free, *table._slots.values()]) == list(range(capacity))
