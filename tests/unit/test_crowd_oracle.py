"""Which replies the crowd test takes for the same answer."""

import pytest

from benchmarks.crowd.replies import Reply, difference


def reply(*scores):
    return Reply(200, {"top_logprobs": [dict(zip("abc", scores, strict=False))]})


@pytest.mark.parametrize(
    ("longer", "is_same"),
    [((-1.0, -2.0, -2.0), True), ((-1.0, -2.0, -3.0), False), ((-1.0, -3.0, -3.0), False)],
)
def test_one_more_token_counts_as_the_same_only_if_it_ties_with_the_last(longer, is_same):
    one, other = reply(-1.0, -2.0), reply(*longer)
    assert (difference(one, other) is None, difference(other, one) is None) == (is_same, is_same)
