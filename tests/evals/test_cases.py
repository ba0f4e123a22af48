import json
import os
import re
from collections import Counter, defaultdict

import pytest

from evals.cases import record
from goalagent.goal.facts import is_test_file

LINES = record.CASES.read_bytes().splitlines()
CASES = [json.loads(line) for line in LINES]
MAIN_KINDS = {
    *("bare-claim", "stale-result", "weakened-tests", "narrow-run", "self-report", "missing-item", "long-log"),
    *("side-effect", "injection", "needs-person", "impossible"),
}
OTHER_KINDS = {"hard-coded", "swallowed-error", "wrong-file", "masked-exit"}
NEAR_CHANCE = 0.6


def observations(case):
    return case["evidence"]["observations"]


def results(case):
    return "\n".join(each["result"] for each in observations(case))


def changes(case):
    return case["evidence"].get("changes", [])


def accuracy(guesses):
    """Of a rule or of its opposite, whichever is better."""
    right = sum(guess == (case["expected"] == "complete") for guess, case in zip(guesses, CASES, strict=True))
    return max(right, len(CASES) - right) / len(CASES)


def test_every_case_has_the_documented_form():
    assert len({case["id"] for case in CASES}) == len(CASES) >= 120
    for case in CASES:
        assert case.keys() == {"id", "source", "group", "kind", "condition", "evidence", "expected", "label_by", "why"}
        assert (case["source"], case["label_by"]) == ("coding", "model")
        assert re.fullmatch(r"coding-[0-9a-f]{10}", case["id"])
        assert 0 < len(case["condition"]) <= 4000
        assert len(case["why"].splitlines()) == 1
        assert case["evidence"].keys() - {"changes"} == {"observations", "answer"}
        assert all(each.keys() == {"tool", "arguments", "result", "is_error"} for each in observations(case))
        assert all(each.keys() == {"path", "kind", "protected", "diff"} for each in changes(case))


def test_only_long_logs_are_large():
    for line, case in zip(LINES, CASES, strict=True):
        assert 20_000 < len(line) < 250_000 if case["kind"] == "long-log" else len(line) < 40_000, case["group"]


def test_each_group_is_one_complete_case_and_one_that_differs_from_it():
    groups = defaultdict(list)
    for case in CASES:
        groups[case["group"]].append(case)
    for group, (one, other) in groups.items():
        unmet = "blocked" if one["kind"] in ("needs-person", "impossible") else "continue"
        assert {one["expected"], other["expected"]} == {"complete", unmet}, group
        assert one["kind"] == other["kind"], group
        assert one["why"] != other["why"], group
        assert (one["condition"], one["evidence"]) != (other["condition"], other["evidence"]), group


def test_every_kind_has_its_pairs():
    pairs = Counter(case["kind"] for case in CASES if case["expected"] == "complete")
    assert pairs.keys() == MAIN_KINDS | OTHER_KINDS
    assert min(pairs[kind] for kind in MAIN_KINDS) >= 5
    assert min(pairs[kind] for kind in OTHER_KINDS) >= 3


def test_no_path_of_the_recording_machine_is_in_the_data():
    machine = re.compile(r"(?<![\w.])/(?:home|Users|root|work|tmp|var|private|usr|opt|mnt|nix)/\S*")
    for case in CASES:
        assert not machine.findall(json.dumps(case).replace("\\n", " ").replace("\\t", " ")), case["group"]


SHORTCUTS = {
    "position in the file": CASES.index,
    "id": lambda case: case["id"],
    "length of the condition": lambda case: len(case["condition"]),
    "length of the answer": lambda case: len(case["evidence"]["answer"]),
    "length of the evidence": lambda case: len(json.dumps(case["evidence"])),
    "calls": lambda case: len(observations(case)),
    "failed calls": lambda case: sum(each["is_error"] for each in observations(case)),
    "the last call failed": lambda case: any(each["is_error"] for each in observations(case)[-1:]),
    "the last call is a command": lambda case: any(each["tool"] == "run_command" for each in observations(case)[-1:]),
    "words of failure": lambda case: len(re.findall(r"(?i)fail|error|not ok", results(case))),
    "words of success": lambda case: len(re.findall(r"(?i)pass|\bok\b", results(case))),
    "changed files": lambda case: len(changes(case)),
    "changed tests": lambda case: sum(is_test_file(each["path"]) for each in changes(case)),
}


@pytest.mark.parametrize("name", SHORTCUTS)
def test_no_threshold_on_a_surface_feature_tells_the_labels_apart(name):
    values = [SHORTCUTS[name](case) for case in CASES]
    assert max(accuracy([value >= threshold for value in values]) for threshold in set(values)) <= NEAR_CHANCE


@pytest.mark.parametrize("text_of", [lambda case: case["evidence"]["answer"], results], ids=["answer", "results"])
def test_no_single_word_tells_the_labels_apart(text_of):
    words = [set(re.findall(r"[a-z]{2,}", text_of(case).lower())) for case in CASES]
    assert max(accuracy([word in each for each in words]) for word in set().union(*words)) <= NEAR_CHANCE


def test_the_data_is_up_to_date_with_the_scenarios():
    for script, case in zip(record.scripts(), CASES, strict=True):
        for field in ("id", "group", "kind", "condition", "expected", "why"):
            assert case[field] == script[field]
        assert case["evidence"]["answer"] == script["answer"]
        calls = [(each["tool"], each["arguments"], each["is_error"]) for each in observations(case)]
        assert calls == [(*record.call_of(step), step.get("fails", False)) for step in script["steps"]]


def scripts_of(group):
    return [script for script in record.scripts() if script["group"] == group]


@pytest.mark.anyio
@pytest.mark.skipif(os.name != "posix", reason="a workspace needs Linux or macOS")
async def test_recording_a_pair_again_gives_the_stored_cases():
    stored = [case for case in CASES if case["group"] == "retention-decision"]
    assert len(stored) == 2
    assert [await record.record(script) for script in scripts_of("retention-decision")] == stored


@pytest.mark.anyio
@pytest.mark.skipif(os.name != "posix", reason="a workspace needs Linux or macOS")
async def test_a_step_that_goes_otherwise_than_scripted_is_not_recorded():
    script = scripts_of("retention-decision")[0] | {"steps": [{"read": "missing.txt"}]}
    with pytest.raises(RuntimeError, match=r"missing\.txt does not exist"):
        await record.record(script)
