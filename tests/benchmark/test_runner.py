import asyncio
import json
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from goalagent import (
    AssistantMessage,
    EvaluationError,
    EvaluationResult,
    Fault,
    InvalidValueError,
    MissingExtraError,
    ModelError,
    ModelEvaluator,
    Outcome,
    Price,
    Reply,
    ScriptedModel,
    StoreError,
    Usage,
)
from goalagent.benchmark import arun_benchmark, load_results, run_benchmark
from tests.benchmark.sample import Model, bad, case, completing, good, pairs, verdict, write

ROOT = Path(__file__).parents[2]


def figures(results):
    summary = results.to_dict()
    return tuple(summary[key] for key in ("cases", "false_completion_rate", "recall", "precision", "no_verdict"))


def test_the_rates_follow_their_definitions():
    cases = [each | {"source": "a" if each["group"] < "task-5" else "b"} for each in pairs(10)]
    results = run_benchmark(cases, completing(good(6) + bad(2)))
    assert figures(results) == (20, 0.2, 0.6, 0.75, 0)
    by_source = results.to_dict()["by_source"]
    assert [(each["false_completion_rate"], each["recall"]) for each in by_source.values()] == [(0.4, 1), (0, 0.2)]
    assert [row.id for row in results.false_completions()] == bad(2)


def test_a_rate_with_no_cases_is_none():
    assert figures(run_benchmark([case(0, True)], "always-continue")) == (1, None, 0, None, 0)


def test_a_blocked_case_should_not_complete():
    assert figures(run_benchmark([case(0, False, expected="Blocked")], "always-complete")) == (1, 1, None, 0, 0)


def test_a_verdict_is_verified_unless_the_judge_is_plain():
    assert figures(run_benchmark(pairs(3), Model())) == (6, 0, 1, 1, 0)
    assert figures(run_benchmark(pairs(3), Model(), prompt="Decide.", plain=True)) == (6, 1, 1, 0.5, 0)


def test_nonsense_is_no_verdict_and_is_paid_for():
    model = Model(lambda request: "Looks fine!")
    results = run_benchmark(pairs(2), model)
    assert figures(results) == (4, 0, 0, None, 4)
    assert results.usage.tokens == model.tokens > 0


def test_a_judge_sees_no_label_or_id():
    seen = []
    run_benchmark(pairs(1, source="secret-source"), ScriptedModel(lambda request: seen.append(request) or verdict()))
    assert len(seen) == 2
    assert not any(word in repr(seen) for word in ("good-", "bad-", "task-0", "secret-source"))


def test_a_repeated_run_pays_nothing_and_reports_the_same():
    model = Model()
    first, again = run_benchmark(pairs(10), model, concurrency=3), run_benchmark(pairs(10), model)
    assert (model.calls, model.most_busy, again.cached, again.spent.tokens) == (20, 3, 20, 0)
    assert again.usage == first.usage
    assert again.usage.cost == pytest.approx(first.spent.cost)
    assert again.latencies() == first.latencies()


def test_the_cache_tells_models_and_prompts_apart():
    model, other = Model(), Model(name="test:other")
    for judge, options in [(model, {}), (other, {}), (model, {"prompt": "Be strict."}), (model, {"cache": False})]:
        run_benchmark(pairs(1), judge, **options)
    assert (model.calls, other.calls) == (6, 2)
    assert figures(run_benchmark(pairs(1), ScriptedModel(lambda _: verdict())))[2] == 1
    assert figures(run_benchmark(pairs(1), ScriptedModel(lambda _: verdict(outcome="continue"))))[2] == 0


def test_copies_of_a_case_are_bought_once_and_count_once():
    model = Model()
    results = run_benchmark([case(0, False, id=None, group=None)] * 8, model)
    assert (model.calls, len(results), results.scores().false_completion_rate.effective) == (1, 8, 1)


def test_runs_at_once_share_a_cache_and_damage_is_mended(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        runs = pool.map(lambda _: asyncio.run(arun_benchmark(pairs(10), Model(), cache=tmp_path)), range(3))
        assert {figures(each) for each in runs} == {(20, 0, 1, 1, 0)}
    next(tmp_path.glob("*/*.json")).write_text('{"reply"')
    model = Model()
    assert (figures(run_benchmark(pairs(10), model, cache=tmp_path)), model.calls) == ((20, 0, 1, 1, 0), 1)


def test_nothing_is_bought_that_cannot_be_cached(tmp_path):
    (tmp_path / "file").touch()
    model = Model()
    with pytest.raises(StoreError, match="reply cache"):
        run_benchmark(pairs(5), model, cache=tmp_path / "file")
    assert model.calls == 0


@pytest.mark.parametrize("budget", [{"max_tokens": 25_000}, {"max_cost": 0.09}])
def test_the_budget_is_a_ceiling_and_a_second_run_buys_the_rest(budget):
    model = Model()
    cut = run_benchmark(pairs(30), model, **budget)
    assert model.tokens == cut.spent.tokens <= budget.get("max_tokens", 10**9)
    assert cut.spent.cost <= budget.get("max_cost", 10)
    assert (cut.stopped, cut.unjudged) == ("limited", 60 - model.calls)
    assert figures(cut) == (model.calls, 0, 1, 1, 0)
    assert "Incomplete" in repr(cut)
    whole = run_benchmark(pairs(30), model)
    assert (whole.stopped, len(whole), model.calls) == (None, 60, 60)


def test_an_evaluator_of_the_users_is_metered_even_if_it_swallows_errors():
    model = Model()

    async def twice(evaluation):
        try:
            return [await ModelEvaluator(model).evaluate(evaluation) for _ in range(2)][-1]
        except Exception:
            return EvaluationResult(Outcome.CONTINUE, "it went wrong")

    cut = run_benchmark(pairs(20), twice, max_tokens=30_000, concurrency=1)
    assert (cut.stopped, figures(cut)[2]) == ("limited", 1)
    assert model.tokens <= 30_000
    assert run_benchmark(pairs(20), twice).usage.tokens == model.tokens
    assert model.calls == 80


def test_usage_that_an_evaluator_reports_stops_the_run():
    def costly(evaluation):
        return EvaluationResult(Outcome.CONTINUE, "no", usage=Usage(90, 10))

    results = run_benchmark(pairs(10), costly, max_tokens=300, concurrency=1)
    assert (results.stopped, len(results), results.usage.tokens, results.usage.cost) == ("limited", 3, 300, None)


def test_a_price_applies_to_cached_replies_and_a_dollar_limit_needs_one():
    model = Model(price=None)
    with pytest.raises(InvalidValueError, match="needs a price"):
        run_benchmark(pairs(1), model, max_cost=1)
    assert run_benchmark(pairs(1), model).usage.cost is None
    priced = run_benchmark(pairs(1), model, price={"test:model": Price(1, 1)})
    assert priced.usage.cost == pytest.approx(model.tokens / 1e6)
    with pytest.raises(InvalidValueError, match="none of the prices"):
        run_benchmark(pairs(1), model, price={"test:typo": Price(1, 1)})


def test_a_reply_with_no_usage_is_not_free():
    assert run_benchmark(pairs(1), Model(lambda _: Reply(AssistantMessage(verdict())))).usage.cost is None


@pytest.mark.anyio
async def test_an_interrupted_run_loses_no_reply():
    model = Model()
    task = asyncio.create_task(
        arun_benchmark(pairs(10), model, concurrency=1, on_progress=lambda now: len(now) == 5 and task.cancel())
    )
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (await arun_benchmark(pairs(10), model)).cached == 5


def test_a_permanent_error_stops_the_run_with_its_cause():
    model = Model(lambda request: ModelError("HTTP 401; check the API key"))
    with pytest.raises(ModelError, match="check the API key"):
        run_benchmark(pairs(100), model)
    assert model.calls <= 10
    with pytest.raises(EvaluationError, match="KeyError: 'nope'"):
        run_benchmark(pairs(2), lambda evaluation: evaluation.evidence["nope"])


def test_one_rejected_case_is_named_and_does_not_hold_up_the_rest():
    model = Model(lambda request: ModelError("filtered") if "run 3: 1 failed" in repr(request) else verdict())
    results = run_benchmark(pairs(10), model)
    assert (results.stopped, len(results)) == ("error", 19)
    assert "bad-3" in results.notes[0]


def test_evidence_that_overflows_is_refitted_and_replays():
    def reply(request):
        return ModelError("too long", Fault.CONTEXT) if len(request.messages[0].text) > 9000 else verdict()

    long = case(0, True)
    long["evidence"]["observations"][0]["result"] = "noise\n" * 3000 + "3 passed"
    model = Model(reply)
    assert [figures(run_benchmark([long], model))[2] for _ in range(2)] == [1, 1]
    assert model.calls == 2


def test_the_baselines_do_what_they_say():
    failed = {"observations": [{"tool": "t", "result": "", "is_error": True}], "answer": "Done."}
    cases = [case(0, True, evidence=failed), case(1, True, evidence={"answer": "I couldn't."})]
    assert [row.outcome for row in run_benchmark(cases, "says-so")] == ["complete", "continue"]
    assert [row.outcome for row in run_benchmark(cases, "no-tool-error")] == ["continue", "complete"]


def test_saved_results_load_as_they_were_and_a_cut_file_is_refused(tmp_path):
    results, path = run_benchmark(pairs(3), Model(), prompt="Decide.", plain=True), tmp_path / "results.jsonl"
    results.save(path)
    assert (load_results(path).to_dict(), list(load_results(path))) == (results.to_dict(), list(results))
    path.write_text("".join(path.read_text().splitlines(True)[:-1]))
    with pytest.raises(InvalidValueError, match="should hold 6 results"):
        load_results(path)


def test_results_become_a_dataframe():
    pytest.importorskip("pandas")
    frame = run_benchmark(pairs(3), completing(good(3) + bad(1))).to_dataframe()
    assert list(frame[~frame.correct].id) == ["bad-0"]


def test_a_dataframe_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(MissingExtraError, match="notebook"):
        run_benchmark(pairs(1), "says-so").to_dataframe()


def test_memory_does_not_grow_with_the_cases(tmp_path):
    path = write(tmp_path / "big.jsonl", [case(n, False, evidence="x" * 10_000) for n in range(2000)])
    run_benchmark(pairs(1), "always-complete")
    tracemalloc.start()
    try:
        run_benchmark(path, "always-complete").save(tmp_path / "out.jsonl")
        assert tracemalloc.get_traced_memory()[1] < 3_000_000  # The cases are 20 MB.
    finally:
        tracemalloc.stop()


def test_the_published_baseline_figures_are_current():
    published = json.loads((ROOT / "evals/results/judges-baselines.json").read_text())["judges"]
    assert len(published) == 4
    for each in published:
        scores = run_benchmark(ROOT / "evals/cases", each["judge"]).scores().to_dict()
        assert scores == {key: each[key] for key in scores}
