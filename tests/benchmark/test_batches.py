import json
import re

import pytest

from goalagent import InvalidValueError, Price
from goalagent.benchmark import export_requests, run_benchmark, score_replies
from tests.benchmark.sample import Model, case, pairs, verdict, write
from tests.models.provider import chat_usage, message, output_text, response

CLAUDE = "anthropic:claude-sonnet-5-6"
OUTPUTS = {
    CLAUDE: {"result": {"type": "succeeded", "message": message({"type": "text", "text": verdict()})}},
    "openai:gpt-6.2-sol": {"response": {"status_code": 200, "body": response(output_text(verdict()))}},
    "openai-chat:gpt-4o": {
        "response": {"body": chat_usage() | {"choices": [{"message": {"content": verdict()}, "finish_reason": "stop"}]}}
    },
}


def replies(cases, **options):
    return [{"custom_id": line["custom_id"], "text": verdict()} for line in export_requests(cases, CLAUDE, **options)]


@pytest.mark.parametrize("judge", OUTPUTS)
def test_an_export_owes_nothing_to_labels_ids_or_order(judge):
    cases = [*pairs(5), case(0, True, id="copy")]
    bare = [{key: each[key] for key in ("condition", "evidence")} for each in reversed(cases)]
    lines = list(export_requests(cases, judge))
    assert lines == list(export_requests(bare, judge))
    assert len({line["custom_id"] for line in lines if re.fullmatch(r"[A-Za-z0-9_-]{1,64}", line["custom_id"])}) == 11


@pytest.mark.parametrize("judge", OUTPUTS)
def test_a_batch_in_any_order_scores_as_a_live_run(tmp_path, judge):
    output = [{"custom_id": line["custom_id"]} | OUTPUTS[judge] for line in export_requests(pairs(4), judge)]
    scored = score_replies(pairs(4), write(tmp_path / "out.jsonl", output[::-1]), price=Price(1, 2))
    live = run_benchmark(pairs(4), Model())
    assert [(row.id, row.outcome, row.reason) for row in scored] == [(row.id, row.outcome, row.reason) for row in live]
    assert (scored.scores().precision.value, scored.usage.tokens, scored.usage.cost) == (1, 120, pytest.approx(160e-6))


def test_missing_expired_and_unknown_ids_are_named_and_a_failure_is_no_verdict(tmp_path):
    gone, expired, failed, *rest = replies(pairs(4))
    lines = [
        {"custom_id": expired["custom_id"], "result": {"type": "expired"}},
        {"custom_id": failed["custom_id"], "error": {"code": "server_error", "message": "oops"}},
        {"custom_id": "stranger", "text": verdict()},
        *rest,
    ]
    first = write(tmp_path / "out.jsonl", lines)
    results = score_replies(pairs(4), first)
    assert (len(results), results.unjudged, results.scores().no_verdict, results.stopped) == (6, 2, 1, "error")
    assert all(id in " ".join(results.notes) for id in (gone["custom_id"], expired["custom_id"], "stranger"))
    mended = score_replies(pairs(4), [write(tmp_path / "again.jsonl", [gone, expired, failed]), first])
    assert (len(mended), mended.scores().no_verdict, mended.stopped) == (8, 0, None)


def test_duplicates_and_bad_lines_are_refused(tmp_path):
    lines = replies(pairs(1))
    with pytest.raises(InvalidValueError, match=rf"duplicate ids: {lines[0]['custom_id']} \(.*:1 and .*:3\)"):
        score_replies(pairs(1), write(tmp_path / "out.jsonl", [*lines, lines[0]]))
    with pytest.raises(InvalidValueError, match=r"in\.jsonl:1: .*give the batch's output"):
        score_replies(pairs(1), write(tmp_path / "in.jsonl", export_requests(pairs(1), CLAUDE)))


def test_replies_to_another_kind_of_request_are_not_scored(tmp_path):
    plain = {"prompt": "Decide.", "plain": True}
    text = json.dumps({"reason": "yes", "outcome": "complete"})
    path = write(tmp_path / "out.jsonl", [each | {"text": text} for each in replies(pairs(2), **plain)])
    assert score_replies(pairs(2), path, **plain).scores().false_completion_rate.value == 1
    with pytest.raises(InvalidValueError, match="--plain of the export"):
        score_replies(pairs(2), path)


def test_a_batch_that_failed_whole_gives_the_cause(tmp_path):
    lines = [{"custom_id": each["custom_id"], "error": {"message": "no such model"}} for each in replies(pairs(2))]
    with pytest.raises(InvalidValueError, match="no such model"):
        score_replies(pairs(2), write(tmp_path / "out.jsonl", lines))
