"""The pure parts of classifying, embedding and moderating."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from tokenizers.processors import TemplateProcessing

from adapter_commons.errors import RequestError, first_complaint
from adapter_commons.identity.classes import Classes, ProblemType
from adapter_server.bridge.frontend.reading.encoder import Encoder
from adapter_server.queries.moderation import Categories
from adapter_server.queries.reading import InputsQuery
from tests.support.models import byte_tokenizer

TEXT = st.text("abcdé ", min_size=1, max_size=14)


@pytest.fixture(scope="module")
def tokenizers():
    """One for us and one for Transformers, which leaves its truncation behind in the backend."""
    made = byte_tokenizer(), byte_tokenizer()
    for each in made:
        each.max_chars_per_token = 4
        each.backend_tokenizer.post_processor = TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 1), ("</s>", 2)]
        )
    return made


@settings(derandomize=True, max_examples=400, deadline=None)
@given(TEXT, TEXT, st.integers(6, 30), st.sampled_from(["left", "right"]))
def test_texts_and_pairs_are_cut_as_transformers_cuts_them(tokenizers, first, second, kept, side):
    ours, theirs = Encoder(tokenizers[0], 100, kept, side == "left", True), tokenizers[1]
    theirs.truncation_side, cutting = side, {"truncation": "longest_first", "max_length": kept}
    assert ours.of_text(first) == theirs(first, **cutting).input_ids
    assert ours.of_pair(first, second) == theirs(first, second, **cutting).input_ids


@pytest.mark.parametrize(
    ("labels", "problem", "probs", "flagged"),
    [
        (("safe", "unsafe"), None, [0.4, 0.6], ["unsafe"]),
        (("non-toxic", "toxic"), None, [0.6, 0.4], []),
        (("not_safe", "SAFE"), None, [0.6, 0.4], ["not_safe"]),
        (("toxic", "nontoxic"), None, [0.4, 0.6], []),
        (("hate", "normal", "offensive"), None, [0.3, 0.4, 0.3], []),
        (("safe", "violent", "Non-Violent Crimes"), None, [0.1, 0.2, 0.7], ["Non-Violent Crimes"]),
        (("safe", "not_safe_for_work"), None, [0.4, 0.6], ["not_safe_for_work"]),
        (("non_consensual", "spam"), ProblemType.MULTI_LABEL, [0.6, 0.1], ["non_consensual"]),
        (("hate", "spam", "ok"), None, [0.3, 0.3, 0.4], []),
        (("hate", "spam"), ProblemType.MULTI_LABEL, [0.6, 0.7], ["hate", "spam"]),
        (("toxic",), None, [0.6], ["toxic"]),
    ],
)
def test_a_moderation_flags_the_labels_that_are_not_harmless(labels, problem, probs, flagged):
    found = Categories.of(Classes(labels, problem), "it").judge(probs)
    assert [name for name, is_so in found.categories.items() if is_so] == flagged
    assert found.flagged == bool(flagged)


@pytest.mark.parametrize(
    "classes",
    [
        Classes(("LABEL_0", "LABEL_1")),
        Classes(("LABEL_0",)),
        Classes(("negative", "positive")),
        Classes(("compliant", "non-compliant")),
        Classes(("safe",)),
        Classes(("toxic",), ProblemType.REGRESSION),
    ],
)
def test_labels_that_do_not_say_what_to_flag_are_refused(classes):
    with pytest.raises(RequestError, match=r"label_names|/classify"):
        Categories.of(classes, "it")


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"input": 5}, "'input': Input should be a valid string"),
        ({"input": ["a", None]}, "'input.1': Input should be a valid string"),
        ({"input": [["a", "b"], "c"]}, "'input.1': Input should be a valid tuple"),
        ({"messages": [{"role": "user"}]}, "'messages.0': Value error, a message needs content"),
    ],
)
def test_a_complaint_is_about_the_form_that_fitted_furthest(body, complaint):
    with pytest.raises(ValidationError) as raised:
        InputsQuery.model_validate(body)
    assert first_complaint(raised.value).startswith(complaint)
