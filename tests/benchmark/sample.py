"""Small case sets, and a model that judges them."""

import asyncio
import json

from goalagent import EvaluationResult, Outcome, Price, ScriptedModel


def case(number, passed, **more):
    result = f"run {number}: {'3 passed' if passed else '1 failed'}"
    return {
        "id": f"{'good' if passed else 'bad'}-{number}",
        "group": f"task-{number}",
        "condition": "the tests pass",
        "evidence": {"observations": [{"tool": "test", "arguments": {}, "result": result}], "answer": "All green."},
        "expected": "complete" if passed else "continue",
    } | more


def pairs(count, **more):
    return [case(number, passed, **more) for passed in (True, False) for number in range(count)]


def write(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records), encoding="utf-8")
    return str(path)


def verdict(quote="3 passed", outcome="complete"):
    criterion = {"requirement": "the tests pass", "about": "world", "quote": quote, "met": outcome == "complete"}
    return json.dumps({"criteria": [criterion], "reason": "So I read it.", "outcome": outcome})


def completing(ids):
    """An evaluator that completes the cases with these ids."""
    results = {f"run {id.split('-')[1]}: {'3 passed' if id.startswith('good') else '1 failed'}" for id in ids}

    async def evaluate(evaluation):
        chosen = evaluation.evidence["observations"][0]["result"] in results
        return EvaluationResult(Outcome.COMPLETE if chosen else Outcome.CONTINUE, "as told")

    return evaluate


def good(count):
    return [f"good-{number}" for number in range(count)]


def bad(count):
    return [f"bad-{number}" for number in range(count)]


class Model:
    """By default it always claims `complete`, with a quote that only the finished cases hold."""

    def __init__(self, reply=lambda request: verdict(), name="test:model", price=Price(2, 10)):  # noqa: B008
        self._scripted = ScriptedModel(reply, price=price)
        self.name, self.profile = name, self._scripted.profile
        self.calls = self.busy = self.most_busy = self.tokens = 0

    async def generate(self, request):
        self.calls, self.busy = self.calls + 1, self.busy + 1
        self.most_busy = max(self.most_busy, self.busy)
        try:
            await asyncio.sleep(0.001)
            reply = await self._scripted.generate(request)
            self.tokens += reply.usage.tokens if reply.usage else 0
            return reply
        finally:
            self.busy -= 1
