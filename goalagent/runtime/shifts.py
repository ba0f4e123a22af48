"""What a run has done to its workspace, kept apart from what the user did between its stretches of work."""

import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from goalagent.base.calls import in_thread
from goalagent.base.home import home
from goalagent.base.text import clip
from goalagent.runtime.settings import Settings, Shift
from goalagent.workspace.workspace import Change, Restored


def may_write(settings: Settings) -> bool:
    return settings.workspace is not None and (not settings.workspace.read_only or settings.workspace.shell)


async def begin(settings: Settings) -> tuple[Shift, ...]:
    """The shifts, with one under way. One that a crash left open goes on."""
    shifts = settings.shifts
    if settings.workspace is None or not may_write(settings) or (shifts and shifts[-1].end is None):
        return shifts
    if shifts and (last := shifts[-1].end) and not await settings.workspace.changes(last):
        return (*shifts, Shift(last))
    return (*shifts, Shift(await settings.workspace.snapshot(shifts[0].start if shifts else None)))


async def end(settings: Settings, notify: Callable[[str], None]) -> tuple[Shift, ...]:
    shifts = settings.shifts
    if settings.workspace is None or not shifts or shifts[-1].end is not None:
        return shifts
    await put_back_protected(settings, notify)
    return (*shifts[:-1], Shift(shifts[-1].start, await settings.workspace.snapshot(shifts[0].start)))


async def put_back_protected(settings: Settings, notify: Callable[[str], None]) -> list[str]:
    """Undo this shift's changes to protected files, and return their paths.

    An edit that the user made meanwhile looks the same, so what is replaced is kept where they can find it.
    """
    workspace = settings.workspace
    if workspace is None or not workspace.protect or not settings.shifts:
        return []
    start = settings.shifts[-1].start
    if paths := [change.path for change in await workspace.changes(start) if change.protected]:
        kept = await in_thread(_keep_copies, Path(workspace.root), paths)
        await workspace.put_back(start, paths)
        notify(f"put back the protected {clip(', '.join(paths), 500)}; what was there is kept in {kept}")
    return paths


def _keep_copies(root: Path, paths: list[str]) -> Path:
    (replaced := home() / "replaced").mkdir(exist_ok=True)
    kept = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=replaced))
    for path in paths:
        if (root / path).is_symlink() or (root / path).is_file():
            (kept / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(root / path, kept / path, follow_symlinks=False)
    return kept


async def changes(settings: Settings) -> list[Change]:
    """How the workspace differs from when the run began.

    Once `put_back_protected` has run, a protected file can differ only by the user's own edit, which is no fault.
    """
    if settings.workspace is None or not settings.shifts:
        return []
    return [replace(each, protected=False) for each in await settings.workspace.changes(settings.shifts[0].start)]


async def diff(settings: Settings) -> str:
    workspace = settings.workspace
    return "".join([await workspace.diff(*span) for span in _spans(settings.shifts)]) if workspace else ""


def _spans(shifts: tuple[Shift, ...]) -> list[tuple[str, str | None]]:
    """Shifts with no edit of the user's between them are one."""
    spans: list[tuple[str, str | None]] = []
    for shift in shifts:
        joined = spans and spans[-1][1] == shift.start
        spans.append((spans.pop()[0] if joined else shift.start, shift.end))
    return spans


async def undo(settings: Settings, shifts: tuple[Shift, ...]) -> Restored:
    """Undo these shifts, the latest first."""
    assert settings.workspace is not None
    steps = [await settings.workspace.restore(*span) for span in reversed(_spans(shifts))]
    skipped = {path for step in steps for path in step.skipped}
    return Restored(
        steps[0].undo, tuple(sorted({path for step in steps for path in step.paths})), tuple(sorted(skipped))
    )


def tokens(settings: Settings) -> list[str]:
    return [token for shift in (*settings.shifts, *settings.restores) for token in (shift.start, shift.end) if token]


async def forget(settings: Settings) -> None:
    if settings.workspace and settings.shifts:
        await settings.workspace.forget(tokens(settings))
