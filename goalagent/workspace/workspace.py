"""The folder that an agent works in."""

import asyncio
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from goalagent.base.calls import finish, in_thread
from goalagent.base.errors import InvalidValueError, ToolError
from goalagent.base.text import clip, scrub
from goalagent.base.values import check_positive
from goalagent.workspace import commands, sandbox, scan
from goalagent.workspace.changes import Change, Restored
from goalagent.workspace.commands import CommandResult
from goalagent.workspace.folder import Folder, is_secret, require_folder
from goalagent.workspace.globs import Globs, clean_globs, link_target

if TYPE_CHECKING:
    from goalagent.workspace.snapshots import Snapshots

__all__ = ["Change", "CommandResult", "Restored", "Workspace"]

T = TypeVar("T")
_Path: TypeAlias = str | os.PathLike[str]

MAX_INSTRUCTIONS_CHARACTERS = 32_000


@dataclass(frozen=True, slots=True, init=False)
class Workspace:
    """A folder, and what an agent may do in it.

    `protect` and `hide` take patterns as in `.gitignore`: protected paths cannot be changed, and hidden ones cannot be
    read either. `shell` offers `run_command`. `unconfined` runs commands and checks without the sandbox. `state` names
    files of goalagent's own, such as a store outside its home: they are out of all reach, and out of snapshots.

    Raises `InvalidValueError` if the folder is missing. One decoded from JSON raises that only when it is used.
    """

    root: str
    protect: tuple[str, ...] = ()
    hide: tuple[str, ...] = ()
    read_only: bool = False
    shell: bool = False
    unconfined: bool = False
    state: tuple[str, ...] = ()

    def __init__(
        self,
        root: _Path,
        protect: _Path | Iterable[_Path] = (),
        hide: _Path | Iterable[_Path] = (),
        read_only: bool = False,
        shell: bool = False,
        unconfined: bool = False,
        state: Iterable[_Path] = (),
    ) -> None:
        if os.name != "posix":
            raise InvalidValueError("a workspace needs Linux or macOS; on Windows, use WSL")
        if not isinstance(root, str | os.PathLike) or not os.fspath(root) or "\0" in os.fspath(root):
            raise InvalidValueError(f"a workspace is the path of a folder, not {root!r:.80}")
        root = os.path.realpath(os.path.expanduser(root))
        require_folder(root)
        hide = clean_globs(hide, root)
        with suppress(OSError):  # A `.env` may be a link to a file with an innocent name.
            exceptions = Globs(hide)
            secrets = [name for name in sorted(os.listdir(root)) if is_secret(name, exceptions)]
            hide = (*(target for name in secrets for target in link_target(name, root) if target not in hide), *hide)
        for name, value in {
            "root": root,
            "protect": clean_globs(protect, root),
            "hide": hide,
            "read_only": bool(read_only),
            "shell": bool(shell),
            "unconfined": bool(unconfined),
            "state": tuple(os.path.realpath(path) for path in state),
        }.items():
            object.__setattr__(self, name, value)

    def folder(self) -> Folder:
        """The rules on paths, for one operation."""
        return Folder(self.root, self.protect, self.hide, self.state)

    def describe(self) -> str:
        """One line that says which confinement holds, which patterns match nothing, and what cannot be restored.

        Raises `InvalidValueError` if the folder has gone.
        """
        folder = self.folder()
        remarks = "".join(
            f"; nothing matches the {option} pattern {pattern.removeprefix('/')}"
            for option, patterns in (("protect", self.protect), ("hide", self.hide))
            for pattern in scan.unmatched(folder, patterns)
        )
        if self.shell and os.stat(self.root).st_dev != os.stat(folder.own[0]).st_dev:
            remarks += "; GOALAGENT_HOME is on another file system, so large ignored files cannot be restored"
        subject = "commands and checks" if self.shell else "no shell; checks"
        if self.unconfined:
            confinement = "run unconfined, as allowed"
        elif sandbox.bubblewrap():
            confinement = "are confined by bubblewrap"
        else:
            confinement = "run unconfined, because bubblewrap is not installed or does not work here"
        return f"Workspace {self.root}{' (read-only)' if self.read_only else ''}: {subject} {confinement}{remarks}"

    def instructions(self) -> str:
        """The text of `AGENTS.md` at the root, or "" if there is none that the agent may read."""
        folder = self.folder()
        with suppress(ToolError, OSError), folder.open(folder.resolve("AGENTS.md")) as file:
            text = file.read(1_000_000).decode("utf-8-sig", errors="replace")
            if "\0" in text:
                raise InvalidValueError(f"{folder.prefix}AGENTS.md is not UTF-8 text: save it as UTF-8")
            return clip(scrub(text.replace("\r\n", "\n").strip()), MAX_INSTRUCTIONS_CHARACTERS)
        return ""

    async def run(
        self, command: str, *, timeout_seconds: float, check: bool = False, stdin: str | None = None
    ) -> CommandResult:
        """Run a shell command in the root. A `check` may read hidden paths, and write to a read-only workspace.

        Every process that it started has ended when this returns, or raises a cancellation.
        """
        commands.check_command(command)
        check_positive(timeout_seconds, "timeout_seconds")
        stop = threading.Event()

        def work() -> CommandResult:
            folder, wrapper = self.folder(), []
            survey = sandbox.Survey(folder)
            sandbox.drop_stale_bytecode(folder, survey)
            if not self.unconfined and (program := sandbox.bubblewrap()):
                writable = check or not self.read_only
                wrapper = sandbox.confine(program, folder, survey, writable=writable, sees_hidden=check)
            if stop.is_set():
                return CommandResult(None, "")
            return commands.run_command(command, self.root, wrapper, timeout_seconds, stdin, stop)

        running = in_thread(work)
        try:
            await asyncio.wait([running])
        finally:
            stop.set()
            await finish(running)
        return running.result()

    def require_program(self, command: str) -> None:
        """Raise `InvalidValueError` if a check is not valid shell, or its program plainly is not there."""
        commands.require_program(command, self.folder().root)

    async def snapshot(self, since: str | None = None) -> str:
        """Record the files as they are, outside the workspace, and return a token.

        With `since`, it takes in what that snapshot would, whatever has happened to the ignore files meanwhile.
        Raises `TooLargeError` past 500,000 files or 5 GB.
        """
        return await self._with_snapshots(lambda snapshots: snapshots.take(since))

    async def changes(self, since: str) -> list[Change]:
        """What differs from a snapshot, sorted by path. What is ignored is what was ignored then."""
        return await self._with_snapshots(lambda snapshots: snapshots.changes(since))

    async def diff(self, since: str, until: str | None = None) -> str:
        """A unified diff between two snapshots, or from one to now. Hidden, binary and huge files are only named."""
        return await self._with_snapshots(lambda snapshots: snapshots.diff(since, until))

    async def restore(self, since: str, until: str | None = None) -> Restored:
        """Undo the changes between two snapshots, or since one. A file edited after `until` is left alone."""
        return await finish(self._with_snapshots(lambda snapshots: snapshots.restore(since, until)))

    async def forget(self, tokens: Iterable[str]) -> None:
        """Drop snapshots and free their space. Unknown tokens are passed over, and the folder need not exist."""

        def work() -> None:
            from goalagent.workspace.snapshots import forget

            forget(self.root, {tokens} if isinstance(tokens, str) else set(tokens))

        await in_thread(work)

    def _with_snapshots(self, operation: Callable[["Snapshots"], T]) -> "asyncio.Future[T]":
        def work() -> T:
            from goalagent.workspace.snapshots import Snapshots, open_repository  # Loads dulwich.

            folder = self.folder()
            with open_repository(self.root) as repository:
                return operation(Snapshots(folder, repository))

        return in_thread(work)
