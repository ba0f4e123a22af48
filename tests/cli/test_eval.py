import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from goalagent.cli import main
from tests.benchmark.sample import case, pairs, verdict, write
from tests.models.provider import KEY, Answer, Provider, says

EVALS = Path(__file__).parents[2] / "evals"
JUDGE = ("--judge", "anthropic:claude-sonnet-5-6")


def goalagent(*arguments):
    return CliRunner().invoke(main, ["eval", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(autouse=True)
def cases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    write(tmp_path / "cases.jsonl", pairs(4))


@pytest.fixture
def provider(monkeypatch):
    server = Provider()
    server.answer(says("anthropic-messages", verdict()))
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    yield server
    server.stop()


def test_the_projects_cases_run_with_no_key():
    done = goalagent("run", EVALS / "cases", "--judge", "always-complete", "--json", "--report", "r.html")
    summary = json.loads(done.stdout)
    assert (done.exit_code, summary["false_completion_rate"], summary["recall"], summary["no_verdict"]) == (0, 1, 1, 0)
    assert summary["cases"] >= 100
    assert "Confusion matrix" in Path("r.html").read_text(encoding="utf-8")


def test_a_cached_run_needs_no_key_and_sends_nothing(provider, monkeypatch):
    first = json.loads(goalagent("run", "cases.jsonl", *JUDGE, "--json", "--price", "1,2").stdout)
    assert (first["recall"], first["spent"]) == (1, {"input_tokens": 80, "output_tokens": 40, "cost_usd": 0.00016})
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    again = json.loads(goalagent("run", "cases.jsonl", *JUDGE, "--json").stdout)
    assert (again["confusion"], again["cached"], again["spent"]["cost_usd"]) == (first["confusion"], 8, 0)
    fresh = goalagent("run", write(Path("new.jsonl"), [case(9, True)]), *JUDGE)
    assert (fresh.exit_code, len(provider.bodies)) == (2, 8)
    assert "set ANTHROPIC_API_KEY" in fresh.stderr


def test_an_export_is_what_a_live_run_sends_and_scores_the_same(provider):
    options = ("cases.jsonl", *JUDGE, "--plain", "--prompt", EVALS / "baseline-prompt.txt")
    live = json.loads(goalagent("run", *options, "--json").stdout)
    lines = [json.loads(line) for line in goalagent("export", *options).stdout.splitlines()]
    sent = [json.loads(body) for body in provider.bodies]
    assert len(lines) == len(sent) == 8
    assert all(line["params"] | {"stream": True} in sent for line in lines)
    write(Path("replies.jsonl"), [{"custom_id": line["custom_id"], "text": verdict()} for line in lines])
    scored = json.loads(goalagent("score", *options, "--replies", "replies.jsonl", "--json").stdout)
    assert (scored["judge"], scored["confusion"]) == (live["judge"], live["confusion"])


def test_a_bad_key_is_one_line_and_no_figures(provider):
    provider.answer(Answer({"error": {"type": "authentication_error", "message": "invalid x-api-key"}}, 401))
    done = goalagent("run", "cases.jsonl", *JUDGE, "--json", "--out", "out.jsonl")
    assert (done.exit_code, done.stdout, Path("out.jsonl").exists()) == (1, "", False)
    assert done.stderr.endswith("check the API key\n")


def test_a_budget_that_is_used_up_exits_4(provider):
    done = goalagent("run", "cases.jsonl", *JUDGE, "--max-tokens", "100", "--json")
    assert (done.exit_code, json.loads(done.stdout)["unjudged"], provider.bodies) == (4, 8, [])
    assert "raise it to" in done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
def test_ctrl_c_reports_and_saves_what_was_judged(provider):
    reply = says("anthropic-messages", verdict())
    provider.answer(reply, reply, reply, Answer("", content_type="text/event-stream", then="hang"))
    start = "import signal; signal.signal(2, signal.default_int_handler); from goalagent.cli import main; main()"
    arguments = ["eval", "run", "cases.jsonl", *JUDGE, "--concurrency", "1", "--json", "--out", "out.jsonl"]
    with subprocess.Popen([sys.executable, "-c", start, *arguments], stdout=subprocess.PIPE) as process:
        while len(provider.bodies) < 4 and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        summary = json.loads(process.communicate()[0])
    assert (process.returncode, summary["stopped"], summary["cases"], summary["unjudged"]) == (130, "interrupted", 3, 5)
    assert "5 of 8 cases are unjudged" in goalagent("compare", "out.jsonl").stdout
    provider.answer(reply)
    assert json.loads(goalagent("run", "cases.jsonl", *JUDGE, "--json").stdout)["cached"] == 3


def test_an_evaluator_of_ones_own_can_be_compared_and_chosen():
    Path("eval_judges.py").write_text(
        "from goalagent import EvaluationResult\n"
        "class Grep:\n"
        "    def evaluate(self, e):\n"
        "        return EvaluationResult('complete' if 'passed' in str(e.evidence) else 'continue', 'grep')\n"
    )
    goalagent("run", "cases.jsonl", "--judge", "says-so", "--out", "a.jsonl")
    goalagent("run", "cases.jsonl", "--judge", "eval_judges:Grep", "--out", "b.jsonl")
    loose = goalagent("compare", "a.jsonl", "b.jsonl", "--max-false-completion-rate", "70%", "--json")
    assert (loose.exit_code, json.loads(loose.stdout)["choice"]) == (0, "eval_judges:Grep")
    strict = goalagent("compare", "a.jsonl", "b.jsonl", "--max-false-completion-rate", "0.02")
    assert strict.exit_code == 1
    assert "within noise" in strict.stdout
    assert "needs 179 more cases" in strict.stdout


def test_imported_cases_need_labels_and_hold_no_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    write(Path("log.jsonl"), [{"role": "user", "content": "Say hi"}, {"role": "assistant", "content": f"hi {KEY}"}])
    done = goalagent("import", "log.jsonl")
    assert ("1 to label" in done.stderr, KEY in done.stdout) == (True, False)
    Path("new.jsonl").write_text(goalagent("import", "log.jsonl", "--expected", "complete").stdout)
    assert json.loads(goalagent("run", "new.jsonl", "--judge", "says-so", "--json").stdout)["recall"] == 1


def test_case_text_cannot_drive_the_terminal():
    write(Path("odd.jsonl"), [case(0, True, source="[red]\x1b]0;x\x07")])
    assert r"[red]\x1b]0;x\x07" in goalagent("run", "odd.jsonl", "--judge", "says-so").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run nowhere.jsonl --judge says-so", "cannot read nowhere.jsonl"),
        ("run cases.jsonl --judge antropic:claude", "unknown judge"),
        ("run cases.jsonl --judge json:nothing", "cannot load the judge"),
        ("run cases.jsonl --judge says-so --judge always-complete", "give one"),
        ("run cases.jsonl --judge says-so --plain", "needs a prompt"),
        ("run cases.jsonl --judge says-so --prompt cases.jsonl", "a prompt is for a model"),
        ("run . --judge says-so --out cases.jsonl", "choose a different name"),
        ("run cases.jsonl --judge says-so --report no/such.html", "cannot write"),
        ("export cases.jsonl --judge local:x", "no batch format"),
        ("compare cases.jsonl", "no saved results"),
        ("compare cases.jsonl --min-recall 95", "such as 2% or 0.02"),
        ("import", "say what to import"),
        ("import --all-runs --store typo.db", "no store at"),
    ],
)
def test_a_wrong_call_gets_one_line(arguments, cause):
    done = goalagent(*arguments.split())
    assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr
