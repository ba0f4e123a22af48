"""One attempt's work: call the model and its tools until it answers in plain text."""

import json
from functools import partial

import msgspec

from goalagent.agent import compaction
from goalagent.agent.assignment import Assignment
from goalagent.agent.entries import Moved, Primed, Resting, Said, Told
from goalagent.agent.events import Text
from goalagent.agent.turn import Turn, is_always_held
from goalagent.base.errors import InvalidValueError
from goalagent.base.prompts import prompt
from goalagent.base.schemas import Shape
from goalagent.base.text import as_reason, scrub, unwrap_json
from goalagent.base.values import Json, copy_payload, encode
from goalagent.continuation.handlers import Park
from goalagent.continuation.records import Block, WorkResult
from goalagent.models.asking import ask
from goalagent.models.messages import Reply, Request, Stop, ToolCall, byte_size
from goalagent.models.model import Fault, LanguageModel, ModelError

MAX_IDLE_TURNS = 10
OUTPUT_TOKENS = 16_384


class Loop:
    """It works from the journal alone, so after any interruption it goes on where that ends."""

    def __init__(self, assignment: Assignment, model: LanguageModel) -> None:
        self._model = model
        self._job, self._journal, self._talk = assignment, assignment.journal, assignment.journal.talk
        self._turns_left = assignment.request.remaining.turns
        self._watch = StallWatch(assignment)

    async def run(self) -> WorkResult | Park:
        job, journal, talk = self._job, self._journal, self._talk
        if talk.primed != job.kit.digest:
            journal.add(Primed(job.kit.digest))
        resumed = True
        while True:
            if talk.calls and (park := await Turn(job, resumed=resumed).finish()):
                return park
            resumed = False
            if work := take_answer(job):
                return work
            if await self._watch.has_stalled(talk.idle_turns):
                return stalled_work(job)
            if self._turns_left == 0:
                return out_of_turns(job)
            job.request.stage.go_on()
            try:
                reply = await self._ask()
            except BaseException:
                if talk.calls and not talk.resting:  # The stop came as the reply was stored, so no call has started.
                    journal.add(Resting(True))
                raise
            if reply.stop is Stop.REFUSAL:
                reason = as_reason(
                    f"the model refused to go on: {reply.detail or reply.message.text or 'no reason given'}"
                )
                return Park(reason, block=Block("refusal"))

    async def _ask(self) -> Reply:
        job = self._job
        if compaction.is_due(job, self._model):
            await compaction.compact(job, self._model)
        while True:
            try:
                reply = await self._call()
                break
            except ModelError as error:
                if error.fault is not Fault.CONTEXT or not await compaction.compact(job, self._model, overflowed=True):
                    raise
        if self._turns_left is not None:
            self._turns_left -= 1
        if reply.stop is Stop.LENGTH:
            self._journal.add(Told(prompt("cut_off")))
        return reply

    async def _call(self) -> Reply:
        job, talk, kit = self._job, self._talk, self._job.kit
        profile, goal_id, emit = self._model.profile, job.request.execution_id, job.emit
        request = Request(
            tuple(talk.messages),
            kit.system,
            kit.offered,
            min(OUTPUT_TOKENS, profile.max_output_tokens or OUTPUT_TOKENS, profile.context_window // 4),
            job.output.schema if job.output and profile.schema_with_tools else None,
            conversation_id=goal_id,
            memo=talk.memo,
            on_text=emit and (lambda text: emit(Text(goal_id, scrub(text)))),
        )
        known = kit.size + byte_size(request.schema) if talk.reported_tokens is None else talk.reported_tokens
        meter = partial(
            job.meter,
            input_bound=known + talk.unreported_bytes,
            spare=job.verdict_room(talk.evidence_bytes),
            record=self._record,
            turns=1,
        )
        return await ask(self._model, request, meter=meter)

    def _record(self, reply: Reply) -> None:
        message = reply.message
        if reply.stop in (Stop.LENGTH, Stop.REFUSAL):
            self._journal.add(Said(scrub(message.text), stop=reply.stop))
            return
        tokens = reply.usage.tokens if reply.usage and reply.usage.input_tokens else None
        said = Said(scrub(message.text), clean_calls(message.calls, self._talk.length), message.replay, tokens)
        if said.replay and scrub(raw := encode(said.replay)) != raw:  # It repeats a key, and cannot be edited.
            said = Said(said.text, said.calls, None, tokens)
        self._journal.add(said)
        if any(is_always_held(self._job, call.name) for call in said.calls):
            self._journal.add(Resting(True))  # Stored with the reply, so that a crash leaves no doubt.


class StallWatch:
    """Calls that repeat may still change the workspace, so it is compared over the last half of the idle turns."""

    def __init__(self, assignment: Assignment) -> None:
        self._job = assignment
        self._survey: str | None = None

    async def has_stalled(self, idle_turns: int) -> bool:
        """Ask before each turn. At `MAX_IDLE_TURNS`, a no means that the workspace has moved."""
        if idle_turns < MAX_IDLE_TURNS // 2:
            self._survey = None
            return False
        if self._survey is None:
            self._survey = await self._look()
        if idle_turns < MAX_IDLE_TURNS:
            return False
        if await self._look() == self._survey:
            return True
        self._job.journal.add(Moved())
        self._survey = None
        return False

    async def _look(self) -> str:
        await self._job.save()
        return await self._job.survey()


def take_answer(job: Assignment) -> WorkResult | None:
    """The finished work, if the last answer stands. A person's message, or a misfit with the output type, undoes it."""
    journal, talk = job.journal, job.journal.talk
    while talk.heard:
        journal.add(Told(prompt("user_message", text=talk.heard[0]), "user"))
    if talk.answer is None:
        return None
    if problem := answer_problem(talk.answer, job.output):
        journal.add(Told(prompt("bad_output", problem=problem)))
        return None
    return WorkResult({"journal": talk.length})


def stalled_work(job: Assignment) -> WorkResult:
    return WorkResult({"journal": job.journal.talk.length, "stalled": True})


def out_of_turns(job: Assignment) -> Park:
    return Park(f"max_turns ({job.request.limits.max_turns}) is used up")


def clean_calls(calls: tuple[ToolCall, ...], position: int) -> tuple[ToolCall, ...]:
    """Calls that can be stored, each with an id of its own."""
    cleaned: dict[str, ToolCall] = {}
    for index, call in enumerate(calls):
        try:
            text = encode(call.arguments)
        except (TypeError, ValueError, OverflowError):
            text = encode(scrub(str(call.arguments)))
        id = call.id if call.id and call.id not in cleaned else f"call_{position}_{index}"
        cleaned[id] = ToolCall(scrub(call.name), msgspec.json.decode(scrub(text)), id)
    return tuple(cleaned.values())


def parse_output(answer: str) -> Json:
    try:
        return copy_payload(json.loads(unwrap_json(answer)), "the answer")
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"it is not JSON: {error}") from None


def answer_problem(answer: str, output: Shape | None) -> str | None:
    """What keeps an answer from being of the output type."""
    if output is None:
        return None
    try:
        output.validate(parse_output(answer))
    except InvalidValueError as error:
        return scrub(str(error))
    return None
