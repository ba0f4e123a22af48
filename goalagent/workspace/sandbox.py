"""Preparing a workspace for a command, and confining the command with bubblewrap."""

import glob
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from goalagent.base.errors import TooLargeError
from goalagent.workspace.folder import Folder
from goalagent.workspace.scan import CACHE_MARKERS, CACHES

MAX_MOUNTS = 2_000

_WRITABLE = (
    *("/tmp", "/var/tmp", "~/.cache", "~/.npm", "~/.cargo/registry", "~/.cargo/git", "~/go/pkg"),
    *("~/.m2/repository", "~/.gradle/caches"),
)
_GPUS = ("/dev/nvidia*", "/dev/dri", "/dev/kfd")


def bubblewrap() -> str | None:
    """The bubblewrap program, if there is one and this machine lets it work."""
    program = shutil.which("bwrap")
    return program if program and _works(program) else None


@cache
def _works(program: str) -> bool:
    try:
        trial = [*_base(program), "/bin/sh", "-c", ":"]
        return subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, timeout=30).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


def _base(program: str) -> list[str]:
    # With processes of its own, a command cannot see the runner's environment in /proc.
    arguments = [program, "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--unshare-pid"]
    if os.geteuid() == 0:  # Root keeps its rights over files, but may not undo the mounts.
        arguments += ["--cap-drop", "ALL"]
        arguments += [word for right in ("DAC_OVERRIDE", "FOWNER", "CHOWN") for word in ("--cap-add", f"CAP_{right}")]
    return arguments


class Survey:
    """Where a workspace's repositories, hidden paths and Python caches are. Ignored folders are searched too."""

    def __init__(self, folder: Folder) -> None:
        self.repositories: list[str] = []
        self.hidden: list[str] = []
        self.bytecode: list[str] = []
        named = {name for pattern in folder.hide for name in pattern.split("/")}
        pending = [""]
        while pending:
            current = pending.pop()
            try:
                with os.scandir(folder.prefix + current) as listing:
                    entries = list(listing)
            except OSError:
                continue
            # Installed packages ship certificates and test keys, which they need and which are no one's secret.
            installed = current and not CACHE_MARKERS.isdisjoint([entry.name for entry in entries])
            files = [entry.name for entry in entries if not _is_folder(entry)]
            self.hidden += [current + name for name in folder.hidden_files(current, files)]
            if ".git" in files:
                self.repositories.append(current + ".git")
            for entry in filter(_is_folder, entries):
                path = current + entry.name
                if entry.name == ".git":
                    self.repositories.append(path)
                if folder.hides(path, True):
                    self.hidden.append(path)
                elif entry.name == "__pycache__":
                    self.bytecode.append(path)
                elif entry.is_dir(follow_symlinks=False) and (
                    entry.name in named or not (entry.name in CACHES or (installed and entry.name.lower() == "lib"))
                ):
                    pending.append(path + "/")


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that leads round in a circle, or through a file.
        return False


def drop_stale_bytecode(folder: Folder, survey: Survey) -> None:
    """Remove each `.pyc` older than its source. Python would trust it after a same-size edit within one second.

    That of a protected source always goes, since it could stand in for the source and nothing else guards it.
    """
    for path in survey.bytecode:
        with suppress(OSError), folder.parent(path + "/") as (caches, _):
            for name in os.listdir(caches):
                with suppress(OSError):
                    source = f"{name.partition('.')[0]}.py"
                    old = os.stat(f"../{source}", dir_fd=caches).st_ctime_ns >= os.stat(name, dir_fd=caches).st_mtime_ns
                    if name.endswith(".pyc") and (old or folder.protects(path.removesuffix("__pycache__") + source)):
                        os.unlink(name, dir_fd=caches)


def confine(program: str, folder: Folder, survey: Survey, *, writable: bool, sees_hidden: bool) -> list[str]:
    """The words to put before a command."""
    spare = (*_WRITABLE, tempfile.gettempdir(), os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    with suppress(OSError):
        os.mkdir(os.path.expanduser("~/.cache"), 0o700)
    places = {os.path.realpath(os.path.expanduser(path)) for path in spare}
    # A read-only workspace stays so throughout, even if it holds a cache folder.
    mounts = {path: "--bind" for path in places if os.path.isdir(path) and not path.startswith(folder.prefix)}
    mounts[folder.root] = "--bind" if writable else "--ro-bind"
    repositories = [folder.prefix + path for path in survey.repositories]
    repositories += [str(above / ".git") for above in Path(folder.root).parents]
    mounts |= {os.path.realpath(path): "--ro-bind" for path in repositories if os.path.exists(path)}

    # These are known by their place, so a command could expose one by renaming a folder above it.
    placed = {folder.root, *folder.own}
    masked = set(folder.own)
    if not sees_hidden:
        masked.add(os.path.realpath(os.path.expanduser("~/.ssh")))
        for path in survey.hidden:
            masked.add(real := os.path.realpath(folder.prefix + path))
            if real != folder.prefix + path or not folder.hides(f"\0/{os.path.basename(path)}", os.path.isdir(real)):
                placed.add(real)
    masked = {path for path in masked if os.path.exists(path) and path != folder.root}
    mounts |= dict.fromkeys(masked, "mask")
    for above in {str(above) for path in placed for above in Path(path).parents}:
        if above not in mounts and _enclosing(above, mounts) == "--bind":
            mounts[above] = "--bind"  # A mount point cannot be renamed.
    if len(mounts) > MAX_MOUNTS:
        raise TooLargeError(
            f"the workspace has {len(masked):,} hidden paths, and the sandbox can mask about {MAX_MOUNTS:,}: "
            "hide the folders that hold them instead"
        )

    arguments, sealing = _base(program), []
    for path in sorted(mounts):  # A folder sorts before what it holds.
        if mounts[path] != "mask":
            if path == folder.root or _enclosing(path, mounts) != "mask":
                arguments += [f"{mounts[path]}-try", path, path]
        elif os.path.isdir(path):
            arguments += ["--tmpfs", path]
            sealing += ["--remount-ro", path]
        else:
            arguments += ["--ro-bind", "/dev/null", path]  # Devices cannot be opened there: reading is denied.
    for device in (found for pattern in _GPUS for found in glob.glob(pattern)):
        arguments += ["--dev-bind", device, device]
    return [*arguments, *sealing, "--chdir", folder.root, "--"]


def _enclosing(path: str, mounts: dict[str, str]) -> str | None:
    return next((mounts[above] for above in map(str, Path(path).parents) if above in mounts), None)
