"""An LLM agent that works until an independent evaluator finds its goal proven by evidence."""

from importlib import import_module
from typing import Any

# A name's module is imported when the name is first used, so that starting up costs only what a program needs.
_MODULES = {
    "agent.events": (
        "ChecksRan",
        "Event",
        "GoalChanged",
        "Notice",
        "Spent",
        "Text",
        "ToolFinished",
        "ToolStarted",
        "Verdict",
    ),
    "agent.tool": ("Tool", "ToolContext", "tool"),
    "base.clock": ("Clock",),
    "base.errors": (
        "AlreadyExistsError",
        "ConflictError",
        "EvaluationError",
        "GoalAgentError",
        "HandlerMismatchError",
        "InvalidValueError",
        "LeaseLostError",
        "LimitReachedError",
        "MissingExtraError",
        "NotFoundError",
        "SpawnRefusedError",
        "StateError",
        "StoreError",
        "TooLargeError",
        "ToolError",
    ),
    "base.usage": ("Usage",),
    "continuation.engine": ("Driven",),
    "continuation.handlers": ("Action", "Decision", "DecisionRequest", "Handlers", "Park", "Worker", "WorkRequest"),
    "continuation.records": (
        "Accounting",
        "Activation",
        "Attempt",
        "Block",
        "Execution",
        "Grant",
        "HandlerRef",
        "HistoryEntry",
        "Limits",
        "Phase",
        "Progress",
        "Remaining",
        "Signal",
        "Status",
        "Target",
        "Wait",
        "WorkResult",
    ),
    "goal.checks": ("Checked", "CheckResult", "JUnitCheck", "SchemaCheck", "all_of"),
    "goal.controller": ("Controller",),
    "goal.judge": ("ModelEvaluator",),
    "goal.state": (
        "MAX_CONDITION_CHARS",
        "Setup",
        "State",
        "WorkInput",
        "decode_state",
        "decode_work_input",
        "prepare",
    ),
    "goal.transcripts": ("evidence_from_messages",),
    "goal.verdicts": (
        "Criterion",
        "Evaluation",
        "EvaluationRecord",
        "EvaluationResult",
        "Evaluator",
        "NotYet",
        "Outcome",
    ),
    "models.anthropic_messages": ("AnthropicModel",),
    "models.asking": ("Retry", "ask"),
    "models.local": ("LocalModel",),
    "models.messages": ("AssistantMessage", "Reply", "Request", "Stop", "ToolCall", "ToolResult", "UserMessage"),
    "models.model": ("Fault", "LanguageModel", "ModelError", "Price", "Profile"),
    "models.ollama": ("OllamaModel",),
    "models.openai_chat": ("OpenAIChatModel",),
    "models.openai_responses": ("OpenAIResponsesModel",),
    "models.scripted": ("ScriptedModel",),
    "models.specs": ("resolve_model",),
    "orchestration.accounts": ("Hold",),
    "orchestration.engine": ("Engine",),
    "orchestration.ledger": ("Amount", "Ledger", "Pool"),
    "orchestration.spawner": ("AgentProfile", "Spawner"),
    "orchestration.spawns": ("ChildResult", "SubGoal"),
    "runtime.agent": ("Agent",),
    "runtime.crew": ("NamedAgent",),
    "runtime.goals": ("Goals",),
    "runtime.outbox": ("Finished", "Raised", "Started"),
    "runtime.run": ("PendingCall", "Run"),
    "store.store": ("Store",),
    "workspace.workspace": ("Workspace",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'goalagent' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"goalagent.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
