"""One attempt's work: call the model and its tools until it answers in plain text."""

import json
from functools import partial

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
        self._survey: str | None = None

    async def run(self) -> WorkResult | Park:
        job, journal, talk = self._job, self._journal, self._talk
        if talk.primed != job.kit.digest:
            journal.add(Primed(job.kit.digest))
        resumed = True
        while True:
            if talk.calls and (park := await Turn(job, resumed=resumed).finish()):
                return park
            resumed = False
            while talk.heard:
                journal.add(Told(prompt("user_message", text=talk.heard[0]), "user"))
            if talk.answer is not None:
                if not (problem := answer_problem(talk.answer, job.output)):
                    return WorkResult({"journal": talk.length})
                journal.add(Told(prompt("bad_output", problem=problem)))
            if talk.idle_turns >= MAX_IDLE_TURNS // 2 and await self._stalled():
                return WorkResult({"journal": talk.length, "stalled": True})
            if self._turns_left == 0:
                return Park(f"max_turns ({job.request.limits.max_turns}) is used up")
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

    async def _stalled(self) -> bool:
        """Calls that repeat may still change the workspace, so it is compared over the last half of them."""
        talk = self._talk
        if talk.idle_turns == MAX_IDLE_TURNS // 2 or self._survey is None:
            await self._job.save()
            self._survey = await self._job.survey()
        if talk.idle_turns < MAX_IDLE_TURNS:
            return False
        await self._job.save()
        if await self._job.survey() == self._survey:
            return True
        self._journal.add(Moved())
        return False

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


def clean_calls(calls: tuple[ToolCall, ...], position: int) -> tuple[ToolCall, ...]:
    """Calls that can be stored, each with an id of its own."""
    cleaned: dict[str, ToolCall] = {}
    for index, call in enumerate(calls):
        try:
            text = encode(call.arguments)
        except (TypeError, ValueError, OverflowError):
            text = encode(scrub(str(call.arguments)))
        id = call.id if call.id and call.id not in cleaned else f"call_{position}_{index}"
        cleaned[id] = ToolCall(scrub(call.name), json.loads(scrub(text)), id)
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
