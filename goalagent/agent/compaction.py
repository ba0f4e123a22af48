"""Making room in a long conversation: older turns give way to a summary, and the goal always stays."""

from functools import partial

from goalagent.agent.assignment import Assignment
from goalagent.agent.entries import Compacted
from goalagent.agent.events import Notice
from goalagent.base.prompts import prompt
from goalagent.base.text import clip, scrub
from goalagent.base.values import encode
from goalagent.models.asking import ask
from goalagent.models.messages import AssistantMessage, Message, Reply, Request, Stop, ToolResult, UserMessage
from goalagent.models.model import Fault, LanguageModel, ModelError

_BYTES_PER_TOKEN = 3  # Only to choose the moment. If it is too late, the provider says so.
_SUMMARY_TOKENS = 4096
_MOST_SUMMARISED_CHARS = 400_000


def is_due(job: Assignment, model: LanguageModel) -> bool:
    talk = job.journal.talk
    known = job.kit.size // _BYTES_PER_TOKEN if talk.reported_tokens is None else talk.reported_tokens
    return known + talk.unreported_bytes // _BYTES_PER_TOKEN > model.profile.context_window * 0.7


def cut_point(messages: list[Message], sizes: list[int], kept_bytes: int) -> int:
    """How many messages to drop so that the rest fit. A call and its results stay on one side."""
    cut, size = len(messages), 0
    for index in reversed(range(len(messages))):
        size += sizes[index]
        if size > kept_bytes:
            break
        if not isinstance(messages[index], ToolResult):
            cut = index
    return cut


async def compact(job: Assignment, model: LanguageModel, *, overflowed: bool = False) -> bool:
    """Returns false if there is too little to drop. `overflowed` means that the provider found the prompt too long."""
    talk = job.journal.talk
    total = sum(talk.sizes)
    room = min(model.profile.context_window * _BYTES_PER_TOKEN, total if overflowed else 2**62)
    cut = cut_point(talk.messages, talk.sizes, room // 4)
    dropped = talk.messages[:cut]
    if not any(isinstance(message, AssistantMessage) for message in dropped):
        return False
    cap = min(_SUMMARY_TOKENS, model.profile.max_output_tokens or _SUMMARY_TOKENS, max(64, room // 24))
    transcript = _transcript(dropped, min(room // 2, _MOST_SUMMARISED_CHARS))

    def record(reply: Reply | None) -> None:
        """Where the model gave no whole summary, extracts of the turns stand in for one."""
        summary = reply.message.text.strip() if reply and reply.stop is Stop.END else ""
        job.journal.add(Compacted(cut, clip(scrub(summary), cap * 6) or _transcript(dropped, cap * _BYTES_PER_TOKEN)))

    try:
        await ask(
            model,
            Request((UserMessage(transcript),), prompt("compaction"), max_tokens=cap, effort="low"),
            meter=partial(job.meter, spare=job.verdict_room(talk.evidence_bytes), record=record),
        )
    except ModelError as error:
        if error.fault is not Fault.CONTEXT:
            raise
        record(None)
    if job.emit:
        job.emit(Notice(job.journal.id, f"summarised {cut} older messages to make room"))
    return True


def _transcript(messages: list[Message], limit: int) -> str:
    """The messages as JSON lines, so that none can pass for another. Long ones are cut first."""
    share = max(200, limit // len(messages))
    lines = []
    for message in messages:
        match message:
            case UserMessage(text):
                lines.append(encode({"user": clip(text, max(share, limit // 4))}))
            case AssistantMessage(text, calls):
                made = [f"{call.name}({clip(encode(call.arguments), share)})" for call in calls]
                lines.append(encode({"agent": clip(text, share), "calls": made}))
            case ToolResult(content=content, is_error=is_error):
                lines.append(encode({"error" if is_error else "result": clip(content, share)}))
    return clip("\n".join(lines), limit)
