"""Running a judge over cases."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from goalagent.base.calls import in_thread, sync
from goalagent.base.errors import EvaluationError, GoalAgentError, LimitReachedError, describe
from goalagent.base.home import home
from goalagent.base.text import as_reason, keep_environment_secrets
from goalagent.base.usage import NO_USAGE, Usage
from goalagent.base.values import check_count
from goalagent.benchmark.cache import ReplyCache
from goalagent.benchmark.cases import Case, CasesLike, load_cases
from goalagent.benchmark.files import PathLike
from goalagent.benchmark.judges import JudgeLike, resolve_judge
from goalagent.benchmark.results import Results
from goalagent.benchmark.spending import Prices, Purse, Tab
from goalagent.goal.controller import checked_result
from goalagent.goal.judge import ModelEvaluator
from goalagent.goal.verdicts import EvaluationResult, NotYet, evaluate_with
from goalagent.models.asking import current_meter
from goalagent.models.model import Fault, ModelError
from goalagent.runtime.deciding import JUDGE_TRIES

CONCURRENCY = 8
_MOST_FAILURES_IN_A_ROW = (
    3  # One failure may be the case's own, as with a content filter. A run of them is the judge's.
)


class Benchmark:
    """One run, with its `results` readable while it lasts and after an interruption. See `arun_benchmark`."""

    def __init__(
        self,
        cases: CasesLike,
        judge: JudgeLike,
        *,
        prompt: str | None = None,
        plain: bool = False,
        limit: int | None = None,
        concurrency: int | None = None,
        max_tokens: int | None = None,
        max_cost: float | None = None,
        price: Prices = None,
        cache: PathLike | bool = True,
        name: str | None = None,
    ) -> None:
        keep_environment_secrets()
        check_count(concurrency, "concurrency")
        self._cases = load_cases(cases, limit=limit)
        self._cases.require_labels()
        self._judge = resolve_judge(judge, prompt, plain)
        folder = None if cache is False else home() / "replies" if cache is True else Path(cache)
        self._purse = Purse(self._judge, ReplyCache(folder) if folder else None, price, max_tokens, max_cost)
        # The embedded model takes its calls in turn, and waiting for one's turn is not latency.
        in_turn = self._judge.model is not None and self._judge.model.name.startswith("local:")
        self._concurrency = min(concurrency or (1 if in_turn else CONCURRENCY), len(self._cases))
        self.results = Results(as_reason(name or self._judge.name), len(self._cases))
        self._failure: tuple[Case, Exception] | None = None
        self._limit: LimitReachedError | None = None
        self._in_a_row, self._stopping = 0, False

    async def run(self, on_progress: Callable[[Results], None] | None = None) -> Results:
        results, waiting = self.results, iter(self._cases)
        await self._purse.open()
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(self._concurrency):
                    group.create_task(self._work(waiting, on_progress))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        except asyncio.CancelledError as interruption:
            self._stop("interrupted", "the run was interrupted")
            interruption.add_note(f"{len(results):,} of {results.offered:,} cases were judged")
            raise
        finally:
            results.spent = self._purse.spent
            self._purse.close()
        if self._failure:
            case, error = self._failure
            cause = f"the judge failed on {case.id} of {case.source}: {describe(error)}"
            if not results and isinstance(error, GoalAgentError):
                raise error
            if not results:
                raise EvaluationError(as_reason(cause)) from error
            self._stop("error", cause)
        if self._limit:
            self._stop("limited", str(self._limit))
        return results

    def _stop(self, how: str, why: str) -> None:
        if self.results.unjudged:
            self.results.stopped = how
            self.results.notes.append(as_reason(why))

    async def _work(self, waiting: Iterator[Case], on_progress: Callable[[Results], None] | None) -> None:
        while not self._stopping and (case := next(waiting, None)):
            try:
                await self._hear(case)
                self._in_a_row = 0
            except LimitReachedError as error:
                self._limit, self._stopping = error, True
            except Exception as error:
                self._failure, self._in_a_row = (case, error), self._in_a_row + 1
                self._stopping |= self._in_a_row >= _MOST_FAILURES_IN_A_ROW
            self.results.spent = self._purse.spent
            if on_progress:
                on_progress(self.results)
            await asyncio.sleep(0)  # A judge that never waits would otherwise hold off Ctrl-C.

    async def _hear(self, case: Case) -> None:
        tab = Tab(self._purse)
        current_meter.set(tab)
        started = time.perf_counter()
        verdict, claimed = await self._ask(case)
        seconds = tab.seconds if tab.calls else time.perf_counter() - started
        if tab.failure:
            raise tab.failure
        unmetered = claimed.beyond(tab.usage)
        usage = tab.usage + unmetered if unmetered else tab.usage
        cached = tab.calls > 0 and not tab.bought
        self.results.record(case, verdict, usage if tab.reported else None, seconds=seconds, cached=cached)
        if unmetered:
            await self._purse.charge(unmetered)

    async def _ask(self, case: Case) -> tuple[EvaluationResult | str, Usage]:
        """A verdict or why there is none, with the usage that the evaluator reports."""
        evaluator = self._judge.evaluator()
        evaluate, problem = evaluate_with(evaluator), ""
        for _ in range(JUDGE_TRIES):
            # Code of the user's gets a copy, so that the results hold the case as it was.
            shown = (
                case
                if isinstance(evaluator, ModelEvaluator)
                else replace(case, evidence=json.loads(json.dumps(case.evidence)))
            )
            try:
                result = checked_result(await evaluate(shown.evaluation))
            except (EvaluationError, NotYet) as error:
                return str(error), getattr(error, "usage", NO_USAGE)
            except ModelError as error:
                if error.fault is not Fault.CONTEXT:
                    raise
                problem = str(error)  # As in a live run, the evaluator now fits the evidence into less.
            else:
                return result, result.usage
        return problem, NO_USAGE


async def arun_benchmark(
    cases: CasesLike,
    judge: JudgeLike,
    *,
    prompt: str | None = None,
    plain: bool = False,
    limit: int | None = None,
    concurrency: int | None = None,
    max_tokens: int | None = None,
    max_cost: float | None = None,
    price: Prices = None,
    cache: PathLike | bool = True,
    name: str | None = None,
    on_progress: Callable[[Results], None] | None = None,
) -> Results:
    """Judge each case. `judge` is a model or its spec, a baseline's name, `module:attribute`, or an evaluator.

    `prompt` replaces a model's system prompt, and `plain` takes the model's word with no verification. `cache` is a
    folder for replies, or `False`. A run that its budget or an error cuts short returns what it has, with `stopped`
    set. Raises `InvalidValueError` for bad input, and the judge's error if that left no case judged.
    """
    benchmark = await in_thread(
        Benchmark,
        cases,
        judge,
        prompt=prompt,
        plain=plain,
        limit=limit,
        concurrency=concurrency,
        max_tokens=max_tokens,
        max_cost=max_cost,
        price=price,
        cache=cache,
        name=name,
    )
    return await benchmark.run(on_progress)


run_benchmark = sync(arun_benchmark)
