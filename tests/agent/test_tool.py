import asyncio
import sqlite3
import sys
import threading
from datetime import date
from typing import Literal

import pytest
from pydantic import BaseModel

from goalagent import Agent, InvalidValueError, Tool, ToolCall, ToolError, tool
from tests.support import Team, accept, results


def outcomes(tools, *calls):
    model = Team({}, [list(calls), "done"])
    assert Agent(model, tools=tools, evaluator=accept, store=":memory:").pursue("anything").status == "completed"
    return [(each.is_error, each.content) for each in results(model.requests[-1])]


class Line(BaseModel):
    sku: str
    count: int = 1


@tool
def order(lines: list[Line], on: date, speed: Literal["slow", "fast"] = "slow") -> dict:
    """Place an order."""
    return {"first": lines[0], "day": on.day, "speed": speed}


def test_arguments_arrive_with_their_types_and_results_go_back_as_json():
    call = ToolCall("order", {"lines": [{"sku": "a"}], "on": "2027-01-03"})

    assert outcomes([order], call) == [(False, '{"first":{"sku":"a","count":1},"day":3,"speed":"slow"}')]
    assert (order.spec.description, order.spec.parameters["required"]) == ("Place an order.", ["lines", "on"])
    assert order([Line(sku="b")], date(2027, 1, 9))["day"] == 9


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"lines": []}, "on: Field required"),
        ({"lines": [{}], "on": "2027-01-03"}, "lines.0.sku"),
        ({"lines": [], "on": "2027-01-03", "sped": "fast"}, "sped"),
        ('{"lines": [', "one JSON object"),
    ],
)
def test_bad_arguments_go_back_to_the_model(arguments, named):
    ((failed, text),) = outcomes([order], ToolCall("order", arguments))

    assert failed and named in text


def test_a_tool_from_a_json_schema():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    double = Tool(lambda **arguments: arguments["n"] * 2, name="double", schema=schema)

    good, bad = outcomes([double], ToolCall("double", {"n": 4}), ToolCall("double", {"n": "x"}))

    assert good == (False, "8") and bad[0] and "integer" in bad[1]


@pytest.mark.parametrize(
    "error", [KeyError("order 9"), ToolError("order 9"), StopIteration("order 9"), SystemExit("order 9")]
)
def test_whatever_a_tool_raises_goes_back_to_the_model(error):
    def find():
        raise error

    ((failed, text),) = outcomes([find], ToolCall("find"))

    assert failed and "order 9" in text


def test_an_async_tool_that_exits_or_is_cancelled_from_within_does_not_end_the_run():
    async def leave():
        sys.exit("bye")

    async def wait_on_cancelled():
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        await future

    assert [failed for failed, _ in outcomes([leave], ToolCall("leave"))] == [True]
    assert [failed for failed, _ in outcomes([wait_on_cancelled], ToolCall("wait_on_cancelled"))] == [True]


def test_an_unknown_tool_is_answered_with_the_known_ones():
    ((failed, text),) = outcomes([order], ToolCall("ordre"))

    assert failed and "ordre" in text and "order" in text


def test_calls_of_one_turn_run_side_by_side_and_answer_in_order():
    barrier = threading.Barrier(3, timeout=10)

    def meet(name: str):
        barrier.wait()
        return name

    assert outcomes([meet], *(ToolCall("meet", {"name": name}, "same-id") for name in "abc")) == [
        (False, n) for n in "abc"
    ]


def test_exclusive_calls_keep_their_place():
    log = []

    async def note(name: str, seconds: float = 0):
        await asyncio.sleep(seconds)
        log.append(name)

    tools = [note, Tool(note, name="alone", exclusive=True)]
    outcomes(
        tools,
        ToolCall("note", {"name": "a", "seconds": 0.03}),
        ToolCall("alone", {"name": "b", "seconds": 0.01}),
        ToolCall("note", {"name": "c"}),
    )

    assert log == ["a", "b", "c"]


@pytest.mark.parametrize("value", ["a\udc80b", b"\xff\x00", float("nan"), object(), "\x00", None, "x" * 3_000_000])
def test_any_result_can_be_stored(value):
    ((failed, text),) = outcomes([tool(name="odd")(lambda: value)], ToolCall("odd"))

    assert not failed and len(text) <= 50_000


def test_a_tool_that_no_model_could_call_is_refused_when_it_is_made():
    def loose(*values): ...

    def opaque(lock: threading.Thread): ...

    async def stream():
        yield 1

    for function in (loose, opaque, stream, lambda: 1, "read_file"):
        with pytest.raises(InvalidValueError):
            tool(function)
    with pytest.raises(InvalidValueError, match="two tools"):
        Agent(Team({}), tools=[order, tool(name="order")(lambda: 1)])


def test_a_method_can_be_a_tool_and_return_a_database_s_rows():
    class Shop:
        def __init__(self):
            self.db = sqlite3.connect(":memory:", check_same_thread=False)
            self.db.row_factory = sqlite3.Row

        @tool(repeatable=True)
        def stock(self, sku: str):
            return self.db.execute("SELECT ? AS sku, 3 AS count", (sku,)).fetchall()

    assert outcomes([Shop().stock], ToolCall("stock", {"sku": "a"})) == [(False, '[{"sku":"a","count":3}]')]
