"""How the process ends: exit statuses, errors and signals."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

FAILED, WRONG_CALL, WAITING, LIMITED, INTERRUPTED = 1, 2, 3, 4, 130

_OF_STATUS = {
    **dict.fromkeys(("completed", "ready", "running", "waiting"), 0),  # Only workers leave a run under way.
    **dict.fromkeys(("blocked", "paused", "pause_requested"), WAITING),
    "limited": LIMITED,
}


class Signalled(KeyboardInterrupt):
    """SIGTERM or SIGHUP, which take the same way out as Ctrl-C."""

    def __init__(self, number: int) -> None:
        self.number = number


def exit_status(status: str) -> int:
    return _OF_STATUS.get(status, FAILED)


@contextmanager
def stop_on_signals() -> Iterator[None]:
    """A signal that is ignored, as under nohup, stays so."""
    on_main = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if on_main and hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]

    def stop(number: int, _: object) -> None:
        for each in numbers:  # A terminal that closes sends two, and the second must not cut the clean-up short.
            signal.signal(each, lambda *_: None)
        raise Signalled(number)

    for number in numbers:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def explain(error: BaseException) -> str:
    """One printable line, with no key in it."""
    from goalagent.base.errors import describe
    from goalagent.base.text import keep_environment_secrets, one_line, scrub

    keep_environment_secrets()
    if isinstance(error, Signalled):
        return f"stopped by {signal.Signals(error.number).name}"
    if isinstance(error, KeyboardInterrupt | click.Abort):
        return "stopped by Ctrl-C"
    return one_line(scrub(error.format_message() if isinstance(error, click.ClickException) else describe(error)), 2000)


def report_error(error: BaseException) -> int:
    """Say in one line what went wrong, and return the exit status. What can only be a bug is raised again."""
    from goalagent.base import errors

    if isinstance(error, KeyboardInterrupt | click.Abort):
        status = 128 + error.number if isinstance(error, Signalled) else INTERRUPTED
    elif isinstance(error, click.ClickException):
        status = error.exit_code
    elif isinstance(error, errors.GoalAgentError | OSError):
        wrong = ValueError | LookupError | ImportError | errors.AlreadyExistsError | errors.StateError
        status = WRONG_CALL if isinstance(error, wrong) else FAILED
    else:
        raise error
    with suppress(OSError):
        click.echo(f"goalagent: {explain(error)}", err=True)
    return status
