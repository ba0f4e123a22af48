"""The rules on a workspace's paths, and file access that no link can lead out of it.

Paths here are relative to the root, with slashes; the root itself is "".
"""

import errno
import json
import os
import re
import secrets
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from goalagent.base.errors import InvalidValueError, ToolError
from goalagent.base.home import home
from goalagent.workspace.globs import Globs

TEMPORARY = ".goalagent-tmp-"
"""How the name of a half-written file starts."""

IGNORE_CASE = sys.platform == "darwin"

_SECRET_FILE = re.compile(
    r"\.env(?!.*[._-](example|sample|template|dist)$)([._~-].*)?|\.envrc|\.netrc|\.pgpass"
    r"|id_(rsa|dsa|ecdsa|ed25519)([_-][^.]*)?|.*+(?<=\.(env|pem|key|p12|pfx|ppk))(?<!example....)(?<!sample....)",
    re.IGNORECASE,
)


class Folder:
    """A workspace's root with its protected and hidden paths. `state` names goalagent's own files, such as a store."""

    def __init__(self, root: str, protect: tuple[str, ...], hide: tuple[str, ...], state: tuple[str, ...]) -> None:
        require_folder(root)
        self.root = root
        self.prefix = root.rstrip("/") + "/"
        self.protect, self.hide = protect, hide
        self.own = [os.path.realpath(home())]
        self.own += [path + suffix for path in state for suffix in ("", "-wal", "-shm", "-journal")]
        if root in self.own:
            raise InvalidValueError(f"{root} holds goalagent's own state: choose another workspace or GOALAGENT_HOME")
        self.own_inside = {path.removeprefix(self.prefix) for path in self.own if path.startswith(self.prefix)}
        self._protected = Globs(protect, ignore_case=IGNORE_CASE)
        if not any(glob.startswith("!") for glob in hide):  # One folder is far cheaper to mask than all that it holds.
            hide = tuple(glob.removesuffix("**") if glob.endswith("/**") and glob != "/**" else glob for glob in hide)
        own = ("/" + re.sub(r"([*?[\\])", r"\\\1", path) for path in self.own_inside)
        self._hidden = Globs((".ssh/", ".gnupg/", ".aws/", *hide, *own), ignore_case=IGNORE_CASE)

    def protects(self, path: str, is_folder: bool = False) -> bool:
        return self._protected.covers(path, is_folder)

    def hides(self, path: str, is_folder: bool = False) -> bool:
        if self._hidden.covers(path, is_folder):
            return True
        # Only files: a folder called .env is a virtualenv.
        return not is_folder and is_secret(path, self._hidden)

    def hidden_files(self, prefix: str, names: list[str]) -> set[str]:
        """The same for many files of one folder, at a fraction of the cost."""
        secrets = (name for name in filter(_SECRET_FILE.fullmatch, names) if is_secret(prefix + name, self._hidden))
        return {*self._hidden.fitting(prefix, names), *secrets}

    def resolve(self, given: str, *, write: bool = False) -> str:
        """The real path that a model means, or a `ToolError` if either that or the name given is out of bounds."""
        try:
            full = os.path.join(self.root, given)
            if not os.path.lexists(full):
                full = os.path.join(self.root, os.path.expanduser(given.strip()))
            real = os.path.realpath(full)
        except ValueError:
            raise ToolError(f"{given!r:.200} is not a valid path.") from None
        if not f"{real}/".startswith(self.prefix):
            raise ToolError(f"{given:.200} is outside the workspace. Give a path relative to {self.root}.")
        is_folder = os.path.isdir(real)
        for each in (real, os.path.normpath(full)):
            path = each[len(self.prefix) :] if each.startswith(self.prefix) else ""
            if path and self.hides(path, is_folder):
                raise ToolError(f"{given} is hidden: it cannot be read or written.")
            if write and ".git" in path.lower().split("/"):
                raise ToolError(f"{given} is inside .git, which cannot be written.")
            if write and path and self.protects(path, is_folder):
                raise ToolError(f"{given} is protected: reach the goal without changing it.")
        return real[len(self.prefix) :]

    @contextmanager
    def parent(self, path: str, *, create: bool = False) -> Iterator[tuple[int, str]]:
        """The open folder that holds `path`, and the name within it.

        No link is followed on the way, so a command that swaps one in after `resolve` gains nothing.
        """
        *folders, name = path.split("/")
        current = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for folder in folders:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(folder, dir_fd=current)
                above, current = current, os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=current)
                os.close(above)
            yield current, name or "."
        finally:
            os.close(current)

    def holds(self, path: str) -> int:
        """The mode of the file or link at this path, or 0 if there is none."""
        with suppress(OSError), self.parent(path) as (parent, name):
            mode = os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode
            return mode if stat.S_ISREG(mode) or stat.S_ISLNK(mode) else 0
        return 0

    def open(self, path: str) -> BinaryIO:
        """Open a regular file for reading. Raises `OSError` for anything else, and never waits on a pipe."""
        with self.parent(path) as (parent, name):
            return open(open_regular(parent, name)[0], "rb")

    def write(self, path: str, content: bytes, mode: int | None, ready: Callable[[int], None] | None = None) -> None:
        """Replace a file in one step. With a link's `mode`, `content` is its target; with none, the file is new.

        `ready` is called with the new file's mode, just before it takes the old one's place.
        """
        temporary = TEMPORARY + secrets.token_hex(8)
        with self.parent(path, create=True) as (parent, name):
            try:
                if mode is not None and stat.S_ISLNK(mode):
                    os.symlink(content, temporary, dir_fd=parent)
                else:
                    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                    with open(os.open(temporary, flags, 0o666 if mode is None else 0o600, dir_fd=parent), "wb") as file:
                        file.write(content)
                        file.flush()
                        with suppress(OSError):  # Only root may give a file away.
                            old = os.stat(name, dir_fd=parent, follow_symlinks=False)
                            os.fchown(file.fileno(), old.st_uid, old.st_gid)
                        if mode is not None:
                            os.fchmod(file.fileno(), stat.S_IMODE(mode))
                        # The kernel's own stamp lags the clock, and could date this write before a sibling's start.
                        os.utime(file.fileno(), ns=(time.time_ns(),) * 2)
                        os.fsync(file.fileno())
                if ready:
                    ready(os.stat(temporary, dir_fd=parent, follow_symlinks=False).st_mode)
                os.rename(temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(temporary, dir_fd=parent)


def open_regular(parent: int, name: str) -> tuple[int, int]:
    """The descriptor and size of a regular file in an open folder."""
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
    found = os.fstat(descriptor)
    if stat.S_ISREG(found.st_mode):
        return descriptor, found.st_size
    os.close(descriptor)
    if stat.S_ISDIR(found.st_mode):
        raise IsADirectoryError(errno.EISDIR, "It is a folder")
    raise OSError(errno.EINVAL, "It is not a regular file")


def is_settled(changed_ns: int, now_ns: int) -> bool:
    """Whether the next change will show. Times move in steps, and on old disks in whole seconds."""
    return changed_ns < now_ns - (50_000_000 if changed_ns % 1_000_000 else 2_000_000_000)


def is_secret(path: str, hide: Globs) -> bool:
    """Whether a file is hidden by default: it has the name of a secret, and no pattern speaks of it."""
    return bool(_SECRET_FILE.fullmatch(path, path.rfind("/") + 1)) and hide.decide(path, False) is None


def require_folder(root: str) -> None:
    if not os.path.isdir(root):
        problem = "is not a folder" if os.path.exists(root) else "does not exist"
        raise InvalidValueError(f"the workspace {root} {problem}")


@contextmanager
def locked(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Exclude every other thread and process that locks this folder. It needs no lock file, and dies with its owner."""
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if the process forked meanwhile.
        os.close(descriptor)


def in_a_line(path: str) -> str:
    """A path that cannot break the line that it is in."""
    return shown(path) if shown(path).isprintable() else json.dumps(shown(path))[1:-1]


def shown(path: str) -> str:
    """A path as valid Unicode: bytes of a name that are not UTF-8 are spelled out."""
    return path if path.isascii() else os.fsencode(path).decode(errors="backslashreplace")
