"""Files of examples as people save them, and the intervals of `compare`."""

import json
import random

import pytest
from scipy import stats

from adapter_commons.catalog.comparisons import MEASURES, Verdict
from adapter_commons.errors import RequestError
from adapter_server.batch.lines import ROUTES as BATCH_ROUTES
from adapter_server.compare import pairing
from adapter_server.compare.examples import Labelled, Preferred, Ranked, example_of
from adapter_server.compare.files import read_file
from adapter_server.compare.measures import Observation
from adapter_server.compare.ranking import with_candidates
from adapter_server.http.routes import ROUTES, Adapters
from tests.support.server import ROOT

ROWS = [{"text": 'é\u2028 "a", b;\nc', "label": "x"}, {"text": "b", "label": "y"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def examples(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    return {line: example_of(record) for line, record in read_file(tmp_path / name).records}


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.jsonl", "\n".join(LINES).encode(), [1, 2]),
        ("a.jsonl", "\r\n\r\n".join(["", *LINES, ""]).encode("utf-16"), [3, 5]),
        ("a.txt", "".join(f"\ufeff{line} \n" for line in LINES).encode(), [1, 2]),
        ("a.json", json.dumps([row | {"tools": None} for row in ROWS], indent=2).encode(), [2, 7]),
        ("a.csv", 'text,label\n"é\u2028 ""a"", b;\nc",x\n\nb,y'.encode(), [2, 5]),
        (
            "A.CSV",
            ' Text ;Label;\r\n"é\u2028 ""a"", b;\nc";x;\r\nb;y\r\n;;'.encode("utf-8-sig"),
            [2, 4],
        ),
    ],
)
def test_a_file_gives_the_same_rows_however_it_was_saved(tmp_path, name, content, lines):
    expected = [Labelled({"input": row["text"]}, row["label"]) for row in ROWS]
    assert examples(tmp_path, name, content) == dict(zip(lines, expected, strict=True))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "é"}'.encode("cp1252"), "line 2 .* is not UTF-8"),
        ("a.jsonl", b'{\n"text": "a"}', "not a JSON object on one line"),
        ("a.jsonl", b'{"text": "\\ud800"}', "half of a surrogate pair"),
        ("a.json", b'[{"text": "a"}] [{"text": "b"}]', "more follows the list"),
        ("a.csv", b"text,label\na, b,c", "more cells than the header"),
        ("a.csv", b'text,label\n"a,b\nc,d', "not valid CSV"),
        ("a.jsonl", b'{"instruction": "a", "output": "b"}', "it has 'instruction', 'output'; give"),
        ("a.jsonl", b'{"prompt": "a", "response": "b"}', "it has 'response'; name the answer"),
        ("a.jsonl", b'{"prompt": "a", "completion": [{"role": "a", "content": ""}]}', "is a chat"),
        ("a.jsonl", b'{"prompt": "a", "completion": "b", "label": false}', "a bad completion"),
        ("a.jsonl", b'{"prompt": "a", "Complection": "b"}', "name the answer `completion`"),
        ("a.jsonl", b'{"chosen": "a"}', "it has no `rejected`"),
        ("a.jsonl", b'{"messages": [{"content": "a"}]}', "lacks its `role`"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(tmp_path, name, content, words):
    with pytest.raises(RequestError, match=words):
        examples(tmp_path, name, content)


def test_a_prompt_that_is_only_implied_is_found():
    assert example_of({"chosen": "It is a", "rejected": "It is b"}) == Preferred(
        "It is", "It is a", "It is b"
    )


def test_no_answer_to_a_query_is_drawn_as_its_negative():
    rows = {1: Ranked("q", ["a"], []), 2: Ranked("q", ["b"], ["x"]), 3: Ranked("r", ["c"], [])}
    filled = with_candidates(rows, 9)
    assert [sorted(row.negatives) for row in filled.values()] == [
        ["c", "x"],
        ["c", "x"],
        ["a", "b", "x"],
    ]


@pytest.mark.parametrize("freedom", [7, 30, 1000])
@pytest.mark.parametrize("tail", [0.025, 0.002])
def test_students_t(freedom, tail):
    assert pairing.student(tail, freedom) == pytest.approx(stats.t.isf(tail, freedom), rel=3e-3)


@pytest.mark.parametrize(("rows", "runs"), [(8, 400), (100, 200)])
def test_an_equal_model_is_seldom_called_worse_and_a_worse_one_is(rows, runs):
    draw = random.Random(0)

    def verdict(harm):
        lengths = [draw.randint(1, 200) for _ in range(rows)]
        hardness = [draw.expovariate(1) for _ in range(rows)]

        def observed(harm):
            found = {}
            for line, (length, hard) in enumerate(zip(lengths, hardness, strict=True)):
                found[line] = Observation(
                    {"loss": (length * (hard + harm + draw.gauss(1, 0.1)), length)}
                )
                found[line].note(exact_match=draw.random() < 0.6, did_not_stop=draw.random() < 0.1)
            return found

        found, _ = pairing.differences(observed(0), observed(harm), pairing.Margins())
        return pairing.overall([each.verdict for each in found])

    def share(harm):
        return sum(verdict(harm) is Verdict.WORSE for _ in range(runs)) / runs

    assert (share(0) < 0.05, share(0.5) > 0.95) == (True, True)


def test_the_console_knows_every_measure_and_a_batch_every_route():
    script = (ROOT / "adapter_server/console/evidence.js").read_text()
    assert [name for name in MEASURES if f"  {name}: [" not in script] == []
    applying = {path for (_, path), rule in ROUTES.items() if rule.adapters is not Adapters.NONE}
    assert set(BATCH_ROUTES) == applying
