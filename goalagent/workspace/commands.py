"""Running a shell command with a time limit and bounded output, so that nothing of it outlives it."""

import os
import re
import secrets
import selectors
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import takewhile

from goalagent.base.errors import InvalidValueError, TooLargeError
from goalagent.base.text import KEY_VARIABLES, holds_secret, keep_environment_secrets, one_line, scrub

MAX_OUTPUT_BYTES = 30_000
MAX_COMMAND_BYTES = 100_000

_IDENTITY = ("USER", "LOGNAME")  # A database's password is often the user's name.
_STORE_VARIABLES = frozenset({"GOALAGENT_STORE", "PGPASSWORD", "PGPASSFILE"})
_POLL_SECONDS = 0.05
_KEPT_BYTES = 2 * MAX_OUTPUT_BYTES  # More than is shown, so that a key which lies across a cut is still recognised.

# It reads the command's process group, then waits for a second line, or for the end of input that the runner's death
# brings. A process that left the group is found by the mark ($1) that it inherited in its environment.
_WATCHDOG = """
trap '' HUP INT TERM
read -r group && { read -r _; kill -s KILL -- "-$group"; }
for _ in 1 2 3 4 5; do
    marked=$(grep -lsF -- "$1" /proc/[0-9]*/environ)
    [ "$marked" ] || break
    for file in $marked; do file=${file#/proc/}; kill -s KILL "${file%/*}"; done
done
"""


@dataclass(frozen=True, slots=True)
class CommandResult:
    """`output` is stdout and stderr together, with any cut marked. `exit_code` is `None` after a time-out.

    An agent's stderr is kept apart, in `errors`.
    """

    exit_code: int | None
    output: str
    timed_out: bool = False
    errors: str = ""


class _Output:
    """The head and the tail of a stream."""

    def __init__(self) -> None:
        self._head = self._tail = b""
        self._size = 0

    def add(self, chunk: bytes) -> None:
        self._size += len(chunk)
        self._head += chunk[: _KEPT_BYTES - len(self._head)]
        self._tail = chunk if len(chunk) >= _KEPT_BYTES else (self._tail + chunk)[-_KEPT_BYTES:]

    def text(self) -> str:
        head, tail = (scrub(part.decode(errors="replace").replace("\0", "\ufffd")) for part in (self._head, self._tail))
        if self._size <= MAX_OUTPUT_BYTES:
            return head
        half = MAX_OUTPUT_BYTES // 2
        head, tail = head.encode()[:half].decode(errors="ignore"), tail.encode()[-half:].decode(errors="ignore")
        return f"{head}\n[... {self._size - MAX_OUTPUT_BYTES:,} bytes cut ...]\n{tail}"


def run_command(
    command: str,
    root: str,
    sandbox: list[str],
    timeout_seconds: float,
    stdin: str | None,
    stop: threading.Event,
    *,
    agent: bool = False,
) -> CommandResult:
    """Run a command until it exits, its time is up or `stop` is set; then end every process that it started.

    An `agent` is a program of the user's that calls models itself, so it keeps the provider keys.
    """
    mark, output, errors = f"GOALAGENT_COMMAND_{secrets.token_hex(8)}", _Output(), _Output()
    with ExitStack() as stack:
        source = subprocess.DEVNULL
        if stdin is not None:  # A file, since a pipe would block on a command that does not read it.
            file = stack.enter_context(tempfile.TemporaryFile())
            file.write(stdin.encode(errors="replace"))
            file.seek(0)
            source = file.fileno()
        watchdog = stack.enter_context(
            subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG, "goalagent-watchdog", mark],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": f"{os.defpath}:{os.environ.get('PATH', '')}", "LC_ALL": "C"},
                cwd="/",
                bufsize=0,
                start_new_session=True,
            )
        )
        process = stack.enter_context(
            subprocess.Popen(
                [*sandbox, _shell(), "-c", "--", command],
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if agent else subprocess.STDOUT,
                env=_environment(keys=agent) | {mark: "1", "PWD": root},
                cwd=root,
                start_new_session=True,
            )
        )
        assert watchdog.stdin and process.stdout
        pipes = {process.stdout.fileno(): output} | ({process.stderr.fileno(): errors} if process.stderr else {})
        try:
            watchdog.stdin.write(b"%d\n" % process.pid)
            _follow(pipes, time.monotonic() + timeout_seconds, process, stop)
        finally:
            code = process.poll()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            watchdog.communicate(b"\n")
        _follow(pipes, time.monotonic() + 1, None, threading.Event())
    # A death by signal is numbered as shells and bubblewrap number it.
    return CommandResult(code if code is None or code >= 0 else 128 - code, output.text(), code is None, errors.text())


def _follow(
    pipes: dict[int, _Output], deadline: float, process: subprocess.Popen[bytes] | None, stop: threading.Event
) -> None:
    """Collect output until the process exits, or with no process, until the pipes close."""
    with selectors.DefaultSelector() as selector:
        for pipe in pipes:
            selector.register(pipe, selectors.EVENT_READ)
        closed = False
        while time.monotonic() < deadline and not stop.is_set() and (process.poll() is None if process else not closed):
            if closed and process:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
                continue
            for ready, _ in selector.select(_POLL_SECONDS):
                if chunk := os.read(ready.fd, 1 << 16):
                    pipes[ready.fd].add(chunk)
                else:
                    selector.unregister(ready.fd)
            closed = not selector.get_map()


def _shell() -> str:
    return shutil.which("bash") or "/bin/sh"  # Models and users write bash.


def _environment(*, keys: bool = False) -> dict[str, str]:
    keep_environment_secrets()
    store = os.environ.get("GOALAGENT_STORE", "")
    return {
        name: value
        for name, value in os.environ.items()
        if name not in _STORE_VARIABLES
        and not ("://" in store and store in value)
        and (keys or name in _IDENTITY or (name not in KEY_VARIABLES and not holds_secret(value)))
    }


def check_command(command: str) -> None:
    if not isinstance(command, str) or not command.strip() or re.search("[\0\ud800-\udc7f\udd00-\udfff]", command):
        raise InvalidValueError(f"a command must be plain text that is not blank, not {command!r:.80}")
    if (size := len(os.fsencode(command))) > MAX_COMMAND_BYTES:
        raise TooLargeError(f"the command is {size:,} bytes; the limit is {MAX_COMMAND_BYTES:,}: put it in a file")


def require_program(command: str, root: str) -> None:
    """Raise `InvalidValueError` for a command that cannot parse, or that starts with a program that is not there."""
    check_command(command)

    def ask_shell(*arguments: str) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(
            [_shell(), *arguments], cwd=root, env=_environment(), stdin=subprocess.DEVNULL, capture_output=True
        )

    if (parsed := ask_shell("-n", "-c", "--", command)).returncode:
        problem = one_line(parsed.stderr.decode(errors="replace").partition("\n")[0].rpartition(": ")[2])
        raise InvalidValueError(f"the check `{one_line(command)}` is not valid shell: {problem}")
    for program in _first_programs(command):
        path = os.path.expanduser(program)
        if "/" in path and os.path.join(root, path).startswith(root.rstrip("/") + "/"):
            continue  # The agent may yet create it.
        if ask_shell("-c", 'command -v -- "$0"', path).returncode:
            hint = f"write ./{program}" if os.path.isfile(os.path.join(root, path)) else "install it or fix the name"
            where = "does not exist" if "/" in path else "is not on the PATH"
            raise InvalidValueError(f"the check `{one_line(command)}` needs {program}, which {where}: {hint}")


def _first_programs(command: str) -> list[str]:
    """The programs of the first pipeline, after any `cd`. A later one may be installed by what runs before it."""
    lexer = shlex.shlex(command.strip().partition("\n")[0], posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        # Quotes are gone from the words, so the reading stops before any that could be taken for an operator.
        words = list(lexer) if not re.search(r"""["'\\][|&;]+(["']|\s|$)""", command) else [next(lexer, "")]
    except ValueError:
        return []
    if "||" in words or words[1:2] in (["("], ["()"]):
        return []
    while words[:1] == ["cd"] and words[2:3] == ["&&"]:
        del words[:3]
    programs, at_start = [], True
    for word in takewhile(lambda word: not re.search(r"^(&&|&|;)$|[`()]|\$\{|^PATH=", word), words):
        if word in ("|", "|&"):
            at_start = True
        elif at_start and not re.match(r"\w+\+?=", word):
            at_start = False
            if word in ("[[", "case"):
                break
            if re.fullmatch(r"(?!\d+$)[\w./~+-]+", word):
                programs.append(word)
    return programs
