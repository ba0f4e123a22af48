"""The hook's snapshot of a workspace at the user's latest message. Each conversation has one, named in a file."""

import time
from contextlib import suppress
from pathlib import Path

import msgspec

from goalagent.base.errors import GoalAgentError
from goalagent.base.home import home
from goalagent.workspace.workspace import Workspace

_KEPT_SECONDS = 7 * 24 * 3600  # A host does not always say that a conversation is over.


class _Note(msgspec.Struct, frozen=True):
    workspace: Workspace
    token: str


class LastSnapshot:
    def __init__(self, conversation: str) -> None:
        self._file = home() / "hook-snapshots" / conversation

    def token(self) -> str | None:
        return note.token if (note := _read(self._file)) else None

    async def renew(self, workspace: Workspace) -> None:
        """Take a new one, and free those of conversations that have been left."""
        old = _take_away(self._file)  # If the snapshot fails, the earlier one must not stand in for it.
        try:
            note = _Note(workspace, await workspace.snapshot())
            self._file.parent.mkdir(exist_ok=True)
            self._file.write_bytes(msgspec.json.encode(note))
        finally:
            await _free(old)  # Last, so that files which have not changed are not copied again.
        for file in list(self._file.parent.iterdir()):
            with suppress(FileNotFoundError, GoalAgentError):  # Another conversation's trouble is not this one's.
                if time.time() - file.stat().st_mtime > _KEPT_SECONDS:
                    await _free(_take_away(file))

    async def free(self) -> None:
        await _free(_take_away(self._file))


def _read(file: Path) -> _Note | None:
    try:
        return msgspec.json.decode(file.read_bytes(), type=_Note)
    except (FileNotFoundError, msgspec.DecodeError):  # A hook that was killed may have left half a file.
        return None


def _take_away(file: Path) -> _Note | None:
    note = _read(file)
    file.unlink(missing_ok=True)
    return note


async def _free(note: _Note | None) -> None:
    if note:
        await note.workspace.forget(note.token)
