import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from goalagent import InvalidValueError, TooLargeError
from goalagent.benchmark import files, load_cases
from tests.benchmark.sample import case, pairs, write

CASES = pairs(2, note="façade \u2028 ✓")
LINES = [json.dumps(each, ensure_ascii=False) for each in CASES]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\n".join(LINES),
        "\r\n".join(LINES) + "\r\n",
        "\n\n" + "\n  \n".join(LINES) + "\n\n",
        "\n\ufeff".join(LINES),
        json.dumps(CASES),
        "\ufeff" + json.dumps(CASES, indent=2).replace("\n", "\r\n"),
        "\n".join(json.dumps(each, indent=1) for each in CASES),
        "\n".join(LINES).replace('"complete"', '"Complete "').replace('"continue"', '"CONTINUE"'),
    ],
    ids=["bom", "crlf", "blank", "joined", "array", "indented-array", "indented", "letter-case"],
)
def test_a_file_as_people_save_it_gives_the_same_cases(tmp_path, text):
    (tmp_path / "cases.json").write_bytes(text.encode())
    assert list(load_cases(tmp_path / "cases.json")) == list(load_cases(CASES))


@settings(max_examples=60)
@given(st.lists(JSON, min_size=1, max_size=4), st.integers(1, 40), st.booleans(), st.booleans())
def test_any_evidence_survives_any_buffer_boundary(tmp_path, monkeypatch, values, chunk, array, ascii):
    monkeypatch.setattr(files, "_CHUNK_CHARS", chunk)
    records = [{"condition": "c", "evidence": value, "expected": "continue"} for value in values]
    lines = [json.dumps(each, ensure_ascii=ascii) for each in ([records] if array else records)]
    (tmp_path / "a.jsonl").write_text("\n".join(lines), encoding="utf-8")
    assert {each.id: each.evidence for each in load_cases(tmp_path)} == {f"#{n}": v for n, v in enumerate(values, 1)}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (LINES[2][:-1].encode(), "not valid JSON"),
        (LINES[2][:30].encode(), "not valid JSON"),
        (b'"text"', "a case is an object"),
        (b'{"condition": "c", "expected": "complete"}', "no `evidence`"),
        (b'{"condition": " ", "evidence": 1, "expected": "complete"}', "blank"),
        (b'{"condition": "c", "evidence": 1, "expected": "done"}', "must be complete, continue or blocked"),
        (b'{"condition": "c", "evidence": 1, "expected": true}', "must be complete, continue or blocked"),
        (b'{"condition": "c", "evidence": 1}', "no label"),
        (b'{"condition": "fa\xe7ade", "evidence": 1}', "not UTF-8"),
        (b'{"evidence": ' + b"[" * 100_000, "nested too deeply"),
        (LINES[0].encode(), r"already used at .*set\.jsonl:1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    (tmp_path / "set.jsonl").write_bytes(b"\n".join([LINES[0].encode(), b"", line, LINES[1].encode()]))
    with pytest.raises(InvalidValueError, match=rf"set\.jsonl:3: .*{cause}"):
        load_cases(tmp_path / "set.jsonl").require_labels()


@pytest.mark.parametrize(("text", "cause"), [("\n", "no cases"), ("[]", "no cases"), (f"[{LINES[0]}", "needs a ','")])
def test_an_empty_or_cut_file_is_refused(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text, encoding="utf-8")
    with pytest.raises(InvalidValueError, match=cause):
        load_cases(tmp_path / "a.json")


def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_RECORD_CHARS", 1000)
    with pytest.raises(TooLargeError, match=r"a\.jsonl:2: .* 1,000 characters"):
        load_cases(write(tmp_path / "a.jsonl", [case(0, True), case(1, True, evidence="x" * 2000)]))


def test_files_of_one_name_are_different_sources(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        write(tmp_path / folder / "cases.jsonl", CASES)
    assert list(Counter(each.source for each in load_cases([tmp_path / "a", tmp_path / "b"])).values()) == [4, 4]


def test_a_sample_holds_whole_groups_whatever_the_files_order():
    sample = list(load_cases(pairs(50), limit=10))
    assert list(Counter(each.group for each in sample).values()) == [2] * 5
    assert {each.id for each in load_cases(pairs(50)[::-1], limit=10)} == {each.id for each in sample}


def test_a_sample_of_one_large_group_does_not_follow_a_file_sorted_by_label():
    labels = Counter(each.expected for each in load_cases(pairs(100, group="one"), limit=50))
    assert min(labels["complete"], labels["continue"]) >= 15


def test_the_shared_sets_load(test_data):
    assert Counter(each.expected for each in load_cases(test_data / "judge-cases")) == {
        "complete": 257,
        "continue": 257,
    }
