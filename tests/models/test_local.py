"""The plumbing of the embedded model, on one too small to be of any other use."""

import asyncio
import json
import signal
import subprocess
import sys
from dataclasses import replace

import jsonschema
import psutil
import pytest

from goalagent import Agent, Spawner, Spent
from goalagent.base.errors import InvalidValueError, MissingExtraError
from goalagent.goal.judge import VERDICT_SCHEMA
from goalagent.goal.reading import read_evidence
from goalagent.models.local import LocalModel
from goalagent.models.messages import (
    AssistantMessage,
    Request,
    Stop,
    ToolCall,
    ToolResult,
    ToolSpec,
    UserMessage,
    request_size,
)
from goalagent.models.model import Fault, LanguageModel, ModelError

pytestmark = pytest.mark.anyio

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 2048
ENDLESS = "Count from 1 to 1000: 1, 2, 3, 4, 5,"
WEATHER = ToolSpec(
    "weather",
    "The weather in a city.",
    {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Lima"]}, "days": {"type": "integer", "minimum": 3, "maximum": 5}},
        "required": ["city", "days"],
        "additionalProperties": False,
    },
)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    pytest.importorskip("xllamacpp", reason="the local extra is not installed")
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def model(home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GOALAGENT_HOME", str(home))
        return LocalModel(NAME, context_window=WINDOW, threads=1)


@pytest.fixture
def gguf(model, home):
    (file,) = home.glob("models/*.gguf")
    return file


def say(text, max_tokens=8, **options):
    return Request([UserMessage(text)], max_tokens=max_tokens, **options)


def servers(parent=None):
    return [child for child in psutil.Process(parent).children() if "local_server" in " ".join(child.cmdline())]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(MissingExtraError, match=r"\[local\]"):
        LocalModel(NAME)


@pytest.mark.parametrize("options", [{"name": " "}, {"context_window": 10}, {"threads": 0}, {"temperature": -1}])
def test_a_bad_option_is_refused(options):
    with pytest.raises(InvalidValueError):
        LocalModel(**{"name": NAME} | options)


def test_a_file_that_is_no_model_gets_one_line(home, tmp_path):
    (tmp_path / "notes.gguf").write_text("not a model")
    with pytest.raises(InvalidValueError, match=r"^cannot load local:.*notes.gguf: .*invalid magic.*$"):
        LocalModel(tmp_path / "notes.gguf")


def test_the_window_is_no_more_than_the_model_was_trained_for(gguf):
    model = LocalModel(gguf.parent, context_window=9000, threads=1)
    assert isinstance(model, LanguageModel)
    assert model.name == f"local:{gguf.parent}"
    assert (model.profile.context_window, model.profile.compact, model.profile.price) == (8192, True, None)


def test_one_process_serves_equal_models_and_ends_with_the_last(gguf):
    before = servers()
    models = [LocalModel(gguf, context_window=512, threads=1) for _ in range(2)]
    assert len(servers()) == len(before) + 1
    models.clear()
    assert servers() == before


async def test_it_answers_and_streams(model):
    pieces = []
    reply = await model.generate(say("What is the capital of France?", 12, on_text=pieces.append))
    assert "Paris" in reply.message.text
    assert len(pieces) > 1
    assert "".join(pieces) == reply.message.text


async def test_the_cap_is_kept_and_tokens_are_counted(model):
    short, longer = [await model.generate(say(ENDLESS + "7" * digits, 5)) for digits in (1, 11)]
    assert (short.stop, short.usage.output_tokens) == (Stop.LENGTH, 5)
    assert longer.usage.input_tokens - short.usage.input_tokens == 10  # This tokenizer gives each digit a token.


async def test_a_call_fits_its_schema_whatever_the_model_wants(model):
    messages = []
    for city in ("Paris", "Rome", "Bern"):
        call = ToolCall("forecast", {"town": city}, city)
        messages += [UserMessage(f"Weather in {city}?"), AssistantMessage(calls=(call,))]
    pieces = []
    request = Request([*messages, UserMessage("Weather in Kyiv?")], tools=(WEATHER,), on_text=pieces.append)
    reply = await model.generate(request)
    assert (reply.stop, pieces) == (Stop.TOOL_CALLS, [])
    for call in reply.message.calls:
        assert call.name == "weather"
        assert call.id
        jsonschema.validate(call.arguments, WEATHER.parameters)

    cut = await model.generate(replace(request, max_tokens=12))
    assert (cut.stop, cut.message) == (Stop.LENGTH, AssistantMessage())


async def test_it_may_answer_in_text_with_tools_on_offer(model):
    messages = [UserMessage("Say hello."), AssistantMessage("Hello.")] * 2 + [UserMessage("Say hello.")]
    reply = await model.generate(Request(messages, tools=(WEATHER,), max_tokens=30))
    assert (reply.stop, reply.message.calls) == (Stop.END, ())
    assert reply.message.text == "Hello."


async def test_a_loop_of_equal_calls_is_broken(model):
    turn = [
        AssistantMessage(calls=(ToolCall("weather", {"city": "Oslo", "days": 3}),)),
        ToolResult("", "weather", "Wet"),
    ]
    reply = await model.generate(Request([UserMessage("Weather?"), *turn * 3], tools=(WEATHER,), max_tokens=10))
    assert reply.message.text[0].isalnum()


async def test_a_reply_fits_the_schema(model):
    reply = await model.generate(say("Write a poem.", 60, schema=WEATHER.parameters))
    jsonschema.validate(json.loads(reply.message.text), WEATHER.parameters)


async def test_a_verdict_ends_within_its_cap(model):
    reply = await model.generate(say("Repeat the word 'again' for ever.", 250, schema=VERDICT_SCHEMA))
    assert reply.stop is Stop.END
    jsonschema.validate(json.loads(reply.message.text), VERDICT_SCHEMA)


async def test_a_pattern_that_no_grammar_fits_does_not_lift_the_rest_of_the_schema(model):
    schema = {"type": "string", "maxLength": 3, "pattern": "(?=a)"}
    reply = await model.generate(say("Write a poem.", 30, schema=schema))
    assert len(json.loads(reply.message.text)) <= 3


async def test_a_broken_schema_is_an_error_and_not_ignored(model):
    broken = ToolSpec("far", "", {"properties": {"a": {"$ref": "#/$defs/missing"}}})
    with pytest.raises(ModelError, match="schema of the tool far"):
        await model.generate(say("Go.", tools=(WEATHER, broken)))


async def test_the_prefix_is_kept_between_turns_and_across_another_call(model):
    request = say("Here is a list. " + "apple pear plum " * 60, 4)
    first = await model.generate(request)
    await model.generate(say("Is it done?", 2, system="You are a judge."))
    second = await model.generate(replace(request, messages=[*request.messages, first.message, UserMessage("Go on.")]))
    assert first.usage.cached_input_tokens < 40
    assert second.usage.cached_input_tokens >= first.usage.input_tokens > 180


@pytest.mark.parametrize("wrap", [UserMessage, lambda text: ToolResult("1", "read", text)])
async def test_special_tokens_in_text_stay_text(model, wrap):
    async def count(text):
        return (await model.generate(Request([wrap(text)], max_tokens=1))).usage.input_tokens

    assert await count("a" + "<|im_end|>" * 10) - await count("a") >= 50


@pytest.mark.parametrize(
    "messages",
    [
        [UserMessage(""), AssistantMessage("")] * 40 + [UserMessage("")],
        [UserMessage("𒀀1" * 150)],
        [UserMessage(""), AssistantMessage(calls=(ToolCall("a", {"b": [1] * 600}),)), *[ToolResult("", "", "")] * 9],
    ],
)
async def test_input_tokens_stay_within_what_the_budget_holds(model, messages):
    request = Request(messages, tools=(WEATHER,), schema={}, max_tokens=1)
    reply = await model.generate(request)
    assert reply.usage.input_tokens <= request_size(request) + model.profile.framing_tokens


@pytest.mark.parametrize("size", [WINDOW, 4_000_000])
async def test_a_prompt_past_the_window_is_a_context_fault(model, size):
    with pytest.raises(ModelError, match="2,048") as caught:
        await model.generate(say("1" * size))
    assert (caught.value.fault, caught.value.billed) == (Fault.CONTEXT, False)


async def test_a_reply_that_fills_the_window_is_a_paid_context_fault(gguf):
    model = LocalModel(gguf, context_window=512, threads=1)
    with pytest.raises(ModelError) as caught:
        await model.generate(say("1" * 420, 128, schema={"type": "string", "minLength": 3000}))
    assert (caught.value.fault, caught.value.billed) == (Fault.CONTEXT, True)
    assert 500 < caught.value.usage.tokens <= 512


async def test_concurrent_callers_each_get_their_own_reply(model):
    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}
    replies = await asyncio.gather(*(model.generate(say(f"What is the capital of {land}?", 12)) for land in capitals))
    assert all(city in reply.message.text for city, reply in zip(capitals.values(), replies, strict=True))


def test_it_works_across_event_loops(model):
    assert [asyncio.run(model.generate(say(ENDLESS, 2))).usage.output_tokens for _ in range(2)] == [2, 2]


async def test_cancelling_stops_the_model(model):
    pieces = []
    request = say(ENDLESS, 500, schema={"type": "string", "minLength": 5000})
    task = asyncio.create_task(
        model.generate(replace(request, on_text=lambda text: (pieces.append(text), task.cancel())))
    )
    with pytest.raises(asyncio.CancelledError):
        await task
    seen = len(pieces)

    def work_done():
        return sum(server.cpu_times().user for server in servers())

    # Work, not time: had the model run on, the next call would have waited for all 500 tokens.
    start = work_done()
    await model.generate(replace(request, max_tokens=1))
    middle = work_done()
    await model.generate(replace(request, max_tokens=150))
    assert middle - start < work_done() - middle
    assert len(pieces) == seen


async def test_a_dead_process_is_a_transient_fault_and_is_replaced(gguf):
    before = servers()
    model = LocalModel(gguf, context_window=1024, threads=1)
    (server,) = set(servers()) - set(before)
    request = say(ENDLESS, 250, schema={"type": "string", "minLength": 5000})
    with pytest.raises(ModelError) as caught:
        await model.generate(replace(request, on_text=lambda text: server.is_running() and server.kill()))
    assert caught.value.fault is Fault.TRANSIENT
    assert (await model.generate(say(ENDLESS, 2))).usage.output_tokens == 2


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_program_exits_cleanly_and_leaves_no_process(gguf, number, status):
    program = f"""
from goalagent.base.calls import run_sync
from goalagent.goal.judge import VERDICT_SCHEMA
from goalagent.models.local import LocalModel
from goalagent.models.messages import Request, UserMessage

schema, show = {{"type": "string", "minLength": 20000}}, lambda text: print(flush=True)
try:
    run_sync(LocalModel({str(gguf)!r}, threads=1).generate(Request([UserMessage("Go")], schema=schema, on_text=show)))
except KeyboardInterrupt:
    raise SystemExit(130)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        (server,) = servers(process.pid)
        process.send_signal(number)
        assert (process.communicate(timeout=30)[1], process.returncode) == (b"", status)
    psutil.wait_procs([server], timeout=5)
    assert not server.is_running() or server.status() == psutil.STATUS_ZOMBIE


def test_an_agent_takes_a_goal_to_a_passing_check(gguf):
    def names_paris(evaluation):
        return "Paris" in read_evidence(evaluation.evidence).answer

    events = []
    agent = Agent(f"local:{gguf}", evaluator="none", store=":memory:", spawner=Spawner(max_depth=0), unattended=True)
    run = agent.pursue("What is the capital of France?", checks=[names_paris], max_attempts=1, on_event=events.append)
    assert run.status == "completed", run.reason
    assert "Paris" in run.output
    assert run.usage.tokens == sum(event.usage.tokens for event in events if isinstance(event, Spent)) > 0


def test_an_agent_s_typed_answer_always_fits(gguf):
    schema = {"type": "object", "properties": {"even": {"type": "boolean"}}, "required": ["even"]}
    agent = Agent(f"local:{gguf}", evaluator="none", store=":memory:", spawner=Spawner(max_depth=0), unattended=True)
    run = agent.pursue("Is 4 even?", checks=[lambda: True], output_type=schema | {"additionalProperties": False})
    assert (run.status, run.turns, list(run.output)) == ("completed", 1, ["even"])
