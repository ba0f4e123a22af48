"""Every move that an execution can make."""

from goalagent.base.errors import StateError
from goalagent.continuation.records import TERMINAL, Phase, Status

RESTING = (Status.READY, Status.WAITING, Status.BLOCKED, Status.INTERRUPTED, Status.LIMITED)

TRANSITIONS: dict[tuple[Status, str], Status] = {
    (Status.READY, "advance"): Status.RUNNING,
    (Status.READY, "limit"): Status.LIMITED,
    # How a stage ends.
    (Status.RUNNING, "finish_work"): Status.READY,
    (Status.RUNNING, "continue"): Status.READY,
    (Status.RUNNING, "wait"): Status.WAITING,
    (Status.RUNNING, "block"): Status.BLOCKED,
    (Status.RUNNING, "limit"): Status.LIMITED,
    (Status.RUNNING, "interrupt"): Status.INTERRUPTED,
    (Status.RUNNING, "complete"): Status.COMPLETED,
    (Status.RUNNING, "abandon"): Status.CANCELLED,
    # How work goes on.
    (Status.WAITING, "wake"): Status.READY,
    (Status.BLOCKED, "resolve_block"): Status.READY,
    (Status.INTERRUPTED, "retry_work"): Status.READY,
    (Status.INTERRUPTED, "retry_decision"): Status.READY,
    (Status.LIMITED, "top_up"): Status.READY,
    # A root that waits takes on the state that stopped its tree. Time can also run out between stages.
    (Status.WAITING, "limit"): Status.LIMITED,
    (Status.WAITING, "block"): Status.BLOCKED,
    (Status.WAITING, "interrupt"): Status.INTERRUPTED,
    (Status.READY, "interrupt"): Status.INTERRUPTED,
    (Status.INTERRUPTED, "limit"): Status.LIMITED,
    # Pausing. A resumed execution returns to the status that it was paused from.
    **{(status, "pause"): Status.PAUSED for status in RESTING},
    (Status.RUNNING, "pause"): Status.PAUSE_REQUESTED,
    (Status.PAUSE_REQUESTED, "stop"): Status.PAUSED,
    (Status.PAUSE_REQUESTED, "complete"): Status.COMPLETED,
    (Status.PAUSE_REQUESTED, "abandon"): Status.CANCELLED,
    (Status.PAUSED, "resume"): Status.READY,
    (Status.PAUSED, "resume_waiting"): Status.WAITING,
    (Status.PAUSED, "resume_blocked"): Status.BLOCKED,
    (Status.PAUSED, "resume_interrupted"): Status.INTERRUPTED,
    # Ending from outside.
    **{(status, "cancel"): Status.CANCELLED for status in (*RESTING, Status.PAUSED)},
    (Status.RUNNING, "cancel"): Status.CANCEL_REQUESTED,
    (Status.PAUSE_REQUESTED, "cancel"): Status.CANCEL_REQUESTED,
    (Status.CANCEL_REQUESTED, "stop"): Status.CANCELLED,
    **{(status, "fail"): Status.FAILED for status in Status if status not in TERMINAL},
}

_ONLY_IN = {"retry_work": Phase.WORK, "retry_decision": Phase.DECISION}


def next_status(status: Status, phase: Phase, event: str) -> Status:
    """Raises `StateError` for a move that is not in the table."""
    target = TRANSITIONS.get((status, event))
    if target is None:
        raise StateError(event, status, phase)
    if _ONLY_IN.get(event, phase) is not phase:
        raise StateError(event, status, phase, f"it stopped in its {phase} phase")
    return target
