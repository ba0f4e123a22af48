"""A run's events as OpenTelemetry spans, by the GenAI conventions."""

import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from goalagent.agent.events import ChecksRan, Event, GoalChanged, Spent, ToolFinished, ToolStarted, Verdict
from goalagent.base.errors import MissingExtraError
from goalagent.base.text import clip, scrub
from goalagent.base.values import encode
from goalagent.continuation.records import IN_STAGE, Status
from goalagent.orchestration.spawner import DELEGATE
from goalagent.runtime.outbox import Finished, Raised, Started
from goalagent.runtime.run import Run

if TYPE_CHECKING:
    from opentelemetry.trace import Span, TracerProvider

_CONTENT_CHARS = 10_000
_ERRORS = (Status.FAILED, Status.INTERRUPTED, Status.LIMITED)
_PROVIDERS = {"openai-chat": "openai", "openai": "openai", "anthropic": "anthropic", "ollama": "ollama"}


@dataclass(eq=False)
class _Goal:
    id: str
    span: "Span"
    tree: dict[str, "_Goal"]
    """The goals of this call that have open spans, the root first."""
    status: Status
    reason: str = ""
    error: str | None = None
    tools: dict[str, "Span"] = field(default_factory=dict)


class Spans:
    """Pass one as `on_event`, to any number of runs. Each call's root span is a child of the caller's current span.

    Conditions, reasons, and tools' arguments and results are left out unless `content` is true. With `tools` false
    there are no tool spans, for a framework that makes its own.
    """

    def __init__(
        self,
        tracer_provider: "TracerProvider | None" = None,
        *,
        name: str = "goalagent",
        content: bool = False,
        tools: bool = True,
    ) -> None:
        try:
            from opentelemetry import trace
        except ImportError as error:
            raise MissingExtraError("OpenTelemetry", "otel") from error
        self._trace, self._tracer = trace, trace.get_tracer("goalagent", tracer_provider=tracer_provider)
        self._name, self._content, self._tools = name, content, tools
        self._goals: dict[str, _Goal] = {}
        self._lock = threading.Lock()

    def __call__(self, event: Event) -> None:
        with self._lock:
            goal = self._goals.get(event.goal_id)
            if isinstance(event, Started):
                if goal:
                    self._end_tree(goal.tree, event.at)
                self._open_run(event.run, None, event.at)
            elif goal:
                self._observe(goal, event)
            elif isinstance(event, GoalChanged) and (parent := self._goals.get(event.parent_id or "")):
                self._observe(self._open_goal(event.goal_id, event.condition, event.status, parent, event.at), event)

    def _observe(self, goal: _Goal, event: Event) -> None:
        match event:
            case GoalChanged():
                goal.span.set_attribute("goalagent.attempts", event.attempt)
                goal.status, goal.reason = event.status, event.reason
                if event.status.terminal and event.parent_id:
                    self._end_goal(goal, event.at)
            case Finished(run=run):
                goal.status, goal.reason = run.status, run.reason
                self._end_tree(goal.tree, event.at)
            case Raised(error=error):
                goal.error = error
                self._end_tree(goal.tree, event.at)
            case Spent():
                self._chat(goal, event)
            case ToolStarted() if self._tools and event.call_id not in goal.tools:
                goal.tools[event.call_id] = span = self._open_tool(goal, event)
                span.set_attributes(self._text({"gen_ai.tool.call.arguments": event.arguments}))
            case ToolFinished() if self._tools:
                span = goal.tools.pop(event.call_id) if event.call_id in goal.tools else self._open_tool(goal, event)
                span.set_attributes(self._text({"gen_ai.tool.call.result": event.result}))
                self._end(span, event.at, "tool_error" if event.is_error else None)
            case ChecksRan(results=results):
                counts = {"goalagent.checks": len(results), "goalagent.passed": sum(each.passed for each in results)}
                goal.span.add_event("goalagent.checks", counts, _nanoseconds(event.at))
            case Verdict():
                verdict = {
                    "gen_ai.evaluation.name": "goal",
                    "gen_ai.evaluation.score.label": event.outcome.value,
                    "goalagent.attempt": event.attempt,
                    "goalagent.verified": event.verified,
                } | self._text({"gen_ai.evaluation.explanation": event.reason})
                goal.span.add_event("gen_ai.evaluation.result", verdict, _nanoseconds(event.at))

    def _open_run(self, run: Run, parent: _Goal | None, at: float) -> None:
        goal = self._open_goal(run.id, run.condition, run.status, parent, at)
        for child in run.children:
            if not child.status.terminal:
                self._open_run(child, goal, at)

    def _open_goal(self, id: str, condition: str, status: Status, parent: _Goal | None, at: float) -> _Goal:
        name = f"{self._name}.subgoal" if parent else self._name
        attributes = {"gen_ai.agent.name": name, "gen_ai.conversation.id": id}
        span = self._open("invoke_agent", name, parent, at, attributes | self._text({"goalagent.condition": condition}))
        tree = parent.tree if parent else {}
        goal = self._goals[id] = tree[id] = _Goal(id, span, tree, status)
        return goal

    def _open_tool(self, goal: _Goal, event: ToolStarted | ToolFinished) -> "Span":
        attributes = {"gen_ai.tool.name": event.name, "gen_ai.tool.call.id": event.call_id}
        attributes["gen_ai.tool.type"] = "function"
        if event.name == DELEGATE:
            attributes["gen_ai.transfer.mode"] = "return_to_caller"
        return self._open("execute_tool", event.name, goal, event.at, attributes)

    def _chat(self, goal: _Goal, event: Spent) -> None:
        prefix, _, rest = event.model.partition(":")
        known = prefix in _PROVIDERS or prefix == "local"
        model, usage = rest if known and rest else event.model, event.usage
        attributes: dict[str, Any] = {
            "gen_ai.provider.name": _PROVIDERS.get(prefix, prefix) if known else "unknown",
            "gen_ai.request.model": model,
            "gen_ai.request.max_tokens": event.max_tokens,
            "goalagent.phase": str(event.phase),
            "goalagent.charged_tokens": usage.tokens,
        }
        if usage.cost is not None:
            attributes["goalagent.charged_usd"] = usage.cost
        if not event.error:  # A failed call is charged its hold, which is not what the provider counted.
            attributes |= {
                "gen_ai.usage.input_tokens": usage.input_tokens,
                "gen_ai.usage.output_tokens": usage.output_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cached_input_tokens,
                "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
                "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
            }
        self._end(self._open("chat", model, goal, event.started_at, attributes), event.at, event.error)

    def _open(
        self, operation: str, subject: str, parent: _Goal | None, at: float, attributes: dict[str, Any]
    ) -> "Span":
        kinds = self._trace.SpanKind
        return self._tracer.start_span(
            f"{operation} {subject}",
            # Events are delivered in a copy of the caller's context, so `None` is the caller's current span.
            self._trace.set_span_in_context(parent.span) if parent else None,
            kinds.CLIENT if operation == "chat" else kinds.INTERNAL,
            {"gen_ai.operation.name": operation, "gen_ai.conversation.id": parent.id if parent else ""} | attributes,
            start_time=_nanoseconds(at),
        )

    def _end_tree(self, tree: dict[str, _Goal], at: float) -> None:
        for goal in reversed(list(tree.values())):
            self._end_goal(goal, at)

    def _end_goal(self, goal: _Goal, at: float) -> None:
        del self._goals[goal.id], goal.tree[goal.id]
        for span in goal.tools.values():
            self._end(span, at, "unfinished")
        status = Status.INTERRUPTED if goal.status in IN_STAGE else goal.status
        goal.span.set_attributes({"goalagent.status": status.value} | self._text({"goalagent.reason": goal.reason}))
        self._end(goal.span, at, goal.error or (status.value if status in _ERRORS else None))

    def _end(self, span: "Span", at: float, error: str | None) -> None:
        if error:
            span.set_attribute("error.type", error)
            span.set_status(self._trace.StatusCode.ERROR)
        span.end(_nanoseconds(at))

    def _text(self, content: dict[str, Any]) -> dict[str, Any]:
        return {
            name: clip(scrub(value if isinstance(value, str) else encode(value)), _CONTENT_CHARS)
            for name, value in (content.items() if self._content else ())
        }


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
