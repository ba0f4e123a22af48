"""What a run has done to its workspace. `goalagent.workspace.authorship` tells that from what others did."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from goalagent.base.calls import finish, in_thread
from goalagent.base.errors import GoalAgentError
from goalagent.base.text import clip
from goalagent.runtime.settings import Settings, Shift
from goalagent.workspace.changes import Change, PutBack, Restored

if TYPE_CHECKING:
    from goalagent.workspace.authorship import Authorship
    from goalagent.workspace.calls import Heartbeat

T = TypeVar("T")


def may_write(settings: Settings) -> bool:
    return settings.workspace is not None and (not settings.workspace.read_only or settings.workspace.shell)


async def begin(settings: Settings) -> Shift | None:
    """The run's shift, under way."""
    if settings.workspace is None or not may_write(settings):
        return settings.shift
    return Shift(settings.shift.snapshot if settings.shift else await settings.workspace.snapshot())


async def end(settings: Settings, notify: Callable[[str], None]) -> Shift | None:
    if not settings.shift or settings.shift.resting:
        return settings.shift
    _report(await _with_authorship(settings, lambda run: run.rest()), notify)
    return Shift(settings.shift.snapshot, resting=True)


@asynccontextmanager
async def watching(settings: Settings, *, check: bool = False) -> AsyncIterator[None]:
    """Around a call that may write anywhere: what changes meanwhile is the agent's doing, or its checks'."""
    begun: list[Heartbeat] = []
    try:
        if settings.shift:
            await _with_authorship(settings, lambda run: begun.append(run.begin_call(check)))
        yield
    finally:
        if begun:
            try:
                # The call's result must not be lost. The next look meets the fault again, or makes up for this one.
                with suppress(GoalAgentError):
                    await _with_authorship(settings, lambda run: run.end_call(begun[0]))
            finally:
                begun[0].stop()


async def put_back_protected(settings: Settings, notify: Callable[[str], None]) -> PutBack:
    """Undo the run's changes to protected files."""
    if settings.workspace is None or not settings.workspace.protect or not settings.shift:
        return PutBack()
    put_back = await _with_authorship(settings, lambda run: run.put_back())
    _report(put_back, notify)
    return put_back


def _report(put_back: PutBack, notify: Callable[[str], None]) -> None:
    altered, reports = (clip(", ".join(paths), 500) for paths in (put_back.altered, put_back.reports))
    if altered:
        notify(f"put back the protected {altered}; what was there is kept in {put_back.kept}")
    if reports:
        notify(f"a check left {reports} among the protected files; that is now kept in {put_back.kept}")


async def changes(settings: Settings) -> list[Change]:
    """The agent's changes. Those to protected files are the business of `put_back_protected`."""
    made = await _with_authorship(settings, lambda run: run.changes()) if settings.shift else []
    return [replace(each, protected=False) for each in made]


async def diff(settings: Settings) -> str:
    return await _with_authorship(settings, lambda run: run.diff()) if settings.shift else ""


async def restore(settings: Settings, undo: bool) -> Restored | None:
    return await _with_authorship(settings, lambda run: run.restore(undo))


async def forget(settings: Settings) -> None:
    if settings.workspace and settings.shift:
        await settings.workspace.forget(settings.shift.snapshot)


async def _with_authorship(settings: Settings, operation: Callable[["Authorship"], T]) -> T:
    def work() -> T:
        from goalagent.workspace.authorship import open_authorship  # Loads dulwich.

        assert settings.workspace is not None and settings.shift is not None
        with open_authorship(settings.workspace.folder(), settings.shift.snapshot) as run:
            return operation(run)

    return await finish(in_thread(work))
