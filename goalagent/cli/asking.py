"""Asking the person at the terminal for what a blocked run waits for."""

import os
import sys
from contextlib import suppress
from typing import Any

from goalagent.cli import wording
from goalagent.cli.screen import Screen, line
from goalagent.runtime.run import Run


def can_ask(screen: Screen) -> bool:
    """A job in the background would be stopped by its first read."""
    if not (screen.is_terminal and sys.stdin and sys.stdin.isatty()):
        return False
    with suppress(OSError):
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    return True


def ask(screen: Screen, run: Run) -> dict[str, Any]:
    """The arguments for `Agent.resume`, or none if the person leaves it for later."""
    if run.question:
        screen.say([line(run.question, lead=("Question: ", "bold"))])
        answer = _read(screen, "Your answer (Enter to answer later): ")
        return {"message": answer} if answer else {}
    answers: dict[str, Any] = {}
    for call in run.pending:
        asker = "The agent" if call.goal_id == run.id else f"The sub-goal {call.goal_id}"
        screen.say([line((f"{asker} wants to call:", "bold")), *wording.call_in_full(call)])
        choice = "?"
        while choice not in ("y", "yes", "n", "no", ""):
            choice = _read(screen, "Approve? y or n (Enter to decide later): ").lower()
        if not choice:
            break
        answers.setdefault("approve" if choice[0] == "y" else "deny", []).append(call.id)
    if "deny" in answers:
        answers["message"] = _read(screen, "Tell the agent why not (optional): ") or None
    return answers


def _read(screen: Screen, prompt: str) -> str:
    import termios

    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # Keys pressed while the agent worked answer nothing.
    screen.write(prompt)
    typed = b""
    try:
        typed = sys.stdin.buffer.readline()
    finally:
        if not typed.endswith(b"\n"):
            screen.write("\n")
    return typed.decode(sys.stdin.encoding, errors="replace").strip()
