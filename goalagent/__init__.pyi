"""The public names, for type checkers and editors. `__init__.py` imports each on first use."""

from goalagent.agent.events import (
    ChecksRan,
    Event,
    GoalChanged,
    Notice,
    Spent,
    Text,
    ToolFinished,
    ToolStarted,
    Verdict,
)
from goalagent.agent.tool import Tool, ToolContext, tool
from goalagent.base.clock import Clock
from goalagent.base.errors import (
    AlreadyExistsError,
    ConflictError,
    EvaluationError,
    GoalAgentError,
    HandlerMismatchError,
    InvalidValueError,
    LeaseLostError,
    LimitReachedError,
    MissingExtraError,
    NotFoundError,
    SpawnRefusedError,
    StateError,
    StoreError,
    TooLargeError,
    ToolError,
)
from goalagent.base.usage import Usage
from goalagent.continuation.engine import Driven
from goalagent.continuation.handlers import Action, Decision, DecisionRequest, Handlers, Park, Worker, WorkRequest
from goalagent.continuation.records import (
    Accounting,
    Activation,
    Attempt,
    Block,
    Execution,
    Grant,
    HandlerRef,
    HistoryEntry,
    Limits,
    Phase,
    Progress,
    Remaining,
    Signal,
    Status,
    Target,
    Wait,
    WorkResult,
)
from goalagent.goal.checks import Checked, CheckResult, JUnitCheck, SchemaCheck, all_of
from goalagent.goal.controller import Controller
from goalagent.goal.judge import ModelEvaluator
from goalagent.goal.state import MAX_CONDITION_CHARS, Setup, State, WorkInput, decode_state, decode_work_input, prepare
from goalagent.goal.transcripts import evidence_from_messages
from goalagent.goal.verdicts import (
    Criterion,
    Evaluation,
    EvaluationRecord,
    EvaluationResult,
    Evaluator,
    NotYet,
    Outcome,
)
from goalagent.models.anthropic_messages import AnthropicModel
from goalagent.models.asking import Retry, ask
from goalagent.models.local import LocalModel
from goalagent.models.messages import AssistantMessage, Reply, Request, Stop, ToolCall, ToolResult, UserMessage
from goalagent.models.model import Fault, LanguageModel, ModelError, Price, Profile
from goalagent.models.ollama import OllamaModel
from goalagent.models.openai_chat import OpenAIChatModel
from goalagent.models.openai_responses import OpenAIResponsesModel
from goalagent.models.scripted import ScriptedModel
from goalagent.models.specs import resolve_model
from goalagent.orchestration.accounts import Hold
from goalagent.orchestration.engine import Engine
from goalagent.orchestration.ledger import Amount, Ledger, Pool
from goalagent.orchestration.spawner import AgentProfile, Spawner
from goalagent.orchestration.spawns import ChildResult, SubGoal
from goalagent.runtime.agent import Agent
from goalagent.runtime.crew import NamedAgent
from goalagent.runtime.goals import Goals
from goalagent.runtime.outbox import Finished, Raised, Started
from goalagent.runtime.run import PendingCall, Run
from goalagent.store.store import Store
from goalagent.workspace.workspace import Workspace

__all__ = [
    "MAX_CONDITION_CHARS",
    "Accounting",
    "Action",
    "Activation",
    "Agent",
    "AgentProfile",
    "AlreadyExistsError",
    "Amount",
    "AnthropicModel",
    "AssistantMessage",
    "Attempt",
    "Block",
    "CheckResult",
    "Checked",
    "ChecksRan",
    "ChildResult",
    "Clock",
    "ConflictError",
    "Controller",
    "Criterion",
    "Decision",
    "DecisionRequest",
    "Driven",
    "Engine",
    "Evaluation",
    "EvaluationError",
    "EvaluationRecord",
    "EvaluationResult",
    "Evaluator",
    "Event",
    "Execution",
    "Fault",
    "Finished",
    "GoalAgentError",
    "GoalChanged",
    "Goals",
    "Grant",
    "HandlerMismatchError",
    "HandlerRef",
    "Handlers",
    "HistoryEntry",
    "Hold",
    "InvalidValueError",
    "JUnitCheck",
    "LanguageModel",
    "LeaseLostError",
    "Ledger",
    "LimitReachedError",
    "Limits",
    "LocalModel",
    "MissingExtraError",
    "ModelError",
    "ModelEvaluator",
    "NamedAgent",
    "NotFoundError",
    "NotYet",
    "Notice",
    "OllamaModel",
    "OpenAIChatModel",
    "OpenAIResponsesModel",
    "Outcome",
    "Park",
    "PendingCall",
    "Phase",
    "Pool",
    "Price",
    "Profile",
    "Progress",
    "Raised",
    "Remaining",
    "Reply",
    "Request",
    "Retry",
    "Run",
    "SchemaCheck",
    "ScriptedModel",
    "Setup",
    "Signal",
    "SpawnRefusedError",
    "Spawner",
    "Spent",
    "Started",
    "State",
    "StateError",
    "Status",
    "Stop",
    "Store",
    "StoreError",
    "SubGoal",
    "Target",
    "Text",
    "TooLargeError",
    "Tool",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "ToolFinished",
    "ToolResult",
    "ToolStarted",
    "Usage",
    "UserMessage",
    "Verdict",
    "Wait",
    "WorkInput",
    "WorkRequest",
    "WorkResult",
    "Worker",
    "Workspace",
    "all_of",
    "ask",
    "decode_state",
    "decode_work_input",
    "evidence_from_messages",
    "prepare",
    "resolve_model",
    "tool",
]
