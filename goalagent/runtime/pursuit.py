"""One goal of a tree, with the parts that its work and its verdicts share."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import TYPE_CHECKING

from goalagent.agent.conversation import MAX_SHOWN_CHARS, Conversation
from goalagent.agent.entries import Baseline
from goalagent.agent.events import ChecksRan, Notice, Spent
from goalagent.agent.journal import Journal
from goalagent.base.errors import describe
from goalagent.base.values import encode
from goalagent.continuation.records import Execution
from goalagent.continuation.stages import Stage
from goalagent.goal.checks import Checked, CheckResult
from goalagent.goal.judge import MAX_EVIDENCE_BYTES
from goalagent.goal.verdicts import EvaluatorLike
from goalagent.models import asking
from goalagent.models.asking import Retry, current_meter, current_retry
from goalagent.models.model import ModelError
from goalagent.orchestration import accounts, spawns
from goalagent.orchestration.meter import Call, Meter, Spare
from goalagent.store.transaction import Tx
from goalagent.workspace.workspace import Change

if TYPE_CHECKING:
    from goalagent.runtime.tree import Tree

_ranks = itertools.count()  # The goal that began first.
_QUICK_TRIES = 5  # About 10 seconds.
_PATIENT_TRIES = 16  # About 10 minutes.
_JUDGE_PROMPT_BYTES = 8000
_JUDGE_OUTPUT_TOKENS = 4096


class Pursuit:
    """It outlives a stage, so that a parked goal need not read its journal again."""

    def __init__(self, tree: "Tree", execution: Execution, tx: Tx) -> None:
        self.tree, self.id, settings = tree, execution.id, tree.settings
        spawn = spawns.find(tx, execution.id) if execution.parent_id else None
        spender = accounts.spender_of(tx, execution)
        assert spender is not None
        self.spender, self._rank = spender, next(_ranks)
        self.agent = spawn.agent if spawn else None
        self.role = tree.crew.role(self.agent)
        self.task = spawn.goal.objective if spawn else settings.task
        # The run's checks and output type are the root's or, in a fan-out, each item's.
        self.depth = execution.depth - (settings.items is not None)
        self.checks = tree.checks if self.depth == 0 else ()
        self.output = tree.output if self.depth == 0 else None
        shown_chars = min(
            MAX_SHOWN_CHARS, self.role.model.profile.context_window if self.role.model else MAX_SHOWN_CHARS
        )
        self.journal = Journal(execution.id, Conversation(shown_chars))

    def meter(self, stage: Stage) -> Meter:
        emit = self.tree.emit

        def report(call: Call) -> None:
            assert emit is not None
            phase = stage.execution.phase
            emit(Spent(self.id, call.model, call.usage, phase, call.started_at, call.max_tokens, call.error))
            if call.error and not call.reported:
                emit(
                    Notice(
                        self.id,
                        f"a call was cut off, and is charged the most it could cost: {call.usage.tokens:,} tokens",
                    )
                )

        return Meter(
            self.tree.ledger,
            self.spender,
            stage=stage,
            books=self.journal,
            needs_price=self.tree.settings.needs_price,
            on_spend=report if emit else None,
            rank=self._rank,
        )

    @contextmanager
    def on(self, stage: Stage, meter: asking.Meter) -> Iterator[None]:
        """Have every model call within pass through `meter`, and what is unsaved be stored as the stage ends."""
        stage.last_words.append(self.journal.flush)
        tokens = current_meter.set(meter), current_retry.set(self.tree.retry or self._retry())
        try:
            yield
        finally:
            current_meter.reset(tokens[0])
            current_retry.reset(tokens[1])

    def _retry(self) -> Retry:
        tree = self.tree

        def announce(error: ModelError, seconds: float) -> None:
            if tree.emit:
                tree.emit(Notice(self.id, f"{describe(error)}; trying again in {seconds:.0f} s"))

        def tries() -> int:
            # At a root's first call, a provider is more likely set up wrongly than down.
            patient = self.id != tree.root_id or self.journal.talk.evidence_bytes or tree.settings.unattended
            return _PATIENT_TRIES if patient else _QUICK_TRIES

        return Retry(tries, sleep=tree.clock.sleep, on_wait=announce)

    def checked(self, judge: EvaluatorLike | None, seen: list[CheckResult]) -> Checked:
        """The goal's checks, in front of `judge`. Their results are added to `seen`."""
        settings, emit = self.tree.settings, self.tree.emit

        def on_results(results: list[CheckResult]) -> None:
            seen.extend(results)
            kept = tuple(CheckResult(each.name, each.passed, state=each.state) for each in results if each.state)
            if kept != self.journal.talk.baseline:
                self.journal.add(Baseline(kept))
            if emit:
                emit(ChecksRan(self.id, tuple(results)))

        return Checked(
            self.checks,
            judge,
            workspace=settings.check_workspace,
            timeout_seconds=settings.check_timeout,
            baseline=self.journal.talk.baseline,
            on_results=on_results,
        )

    def verdict_room(self, evidence_bytes: int) -> Spare:
        """Roughly what the judge's hold will be. An evaluator of the user's may hide a model, so it gets room too."""
        if self.role.evaluator is None:
            return Spare()
        judge = self.role.judge_model or self.role.model
        size = min(evidence_bytes, MAX_EVIDENCE_BYTES) + _JUDGE_PROMPT_BYTES
        rates = judge.profile.price.worst_rates(size) if judge and judge.profile.price else (0, 0)
        return Spare(size + _JUDGE_OUTPUT_TOKENS, int((size * rates[0] + _JUDGE_OUTPUT_TOKENS * rates[1]) * 1000))


def digest_of(changes: list[Change], results: list[CheckResult]) -> str:
    """What counts as progress outside the conversation: the workspace's content, and each check's status."""
    if not changes and not results:
        return ""
    state = [(each.path, each.digest) for each in changes], [(each.passed, each.exit_code) for each in results]
    return blake2b(encode(state).encode(), digest_size=8).hexdigest()
