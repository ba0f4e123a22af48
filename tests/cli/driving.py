"""Running `goalagent`: in this process, in a new one, or at a terminal."""

import json
import os
import pty
import re
import select
import shlex
import signal
import subprocess
import sys
import termios
import time
from dataclasses import dataclass

from click.testing import CliRunner

from goalagent.cli import main
from tests.cli.server import call, proven

PROGRAM = [sys.executable, "-m", "goalagent"]
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def offered(self, purpose):
        """The arguments of the command that was offered for this purpose."""
        return shlex.split(re.search(rf"^{purpose}: +goalagent (.*)$", self.err + self.out, re.MULTILINE)[1])

    def assert_refused(self, *words):
        assert (self.status, self.out, self.err.count("\n")) == (2, "", 1), self
        assert all(word in self.err for word in words), self.err


class Cli:
    def __init__(self):
        self._processes = []

    def __call__(self, *arguments, input=None):
        result = CliRunner().invoke(main, list(map(str, arguments)), input=input, catch_exceptions=False)
        return Result(result.exit_code, result.stdout_bytes.decode(), result.stderr)

    def start(self, *arguments, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        process = subprocess.Popen([*PROGRAM, *arguments], preexec_fn=_default_signals, **options)
        self._processes.append(process)
        return process

    def at_terminal(self, *arguments, columns=80):
        master, slave = pty.openpty()
        termios.tcsetwinsize(slave, (30, columns))
        env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        process = self.start(*arguments, **streams, env=env | {"TERM": "xterm"}, start_new_session=True)
        os.close(slave)
        return Terminal(process, master)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            with process:
                process.kill()


def _default_signals():
    """The tests may themselves run in the background or under nohup, where these are ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def finish(process):
    out, err = process.communicate(timeout=60)
    return Result(process.returncode, *((each or b"").decode(errors="replace") for each in (out, err)))


class Terminal:
    def __init__(self, process, master):
        self.process, self.master, self.raw, self._seen = process, master, b"", 0

    @property
    def text(self):
        return _ESCAPES.sub("", self.raw.decode(errors="replace")).replace("\r\n", "\n").replace("\r", "\n")

    def _read(self):
        try:
            data = os.read(self.master, 1 << 16) if select.select([self.master], [], [], 0.05)[0] else None
        except OSError:
            data = b""
        self.raw += data or b""
        return data != b""

    def expect(self, text):
        deadline = time.monotonic() + 60
        while text not in self.text[self._seen :]:
            assert self._read() and time.monotonic() < deadline, self.text
        self._seen = self.text.index(text, self._seen) + len(text)

    def answer(self, prompt, keys):
        self.expect(prompt)
        os.write(self.master, keys.encode() + b"\n")

    def finish(self):
        while self._read():
            pass
        os.close(self.master)
        return self.process.wait(60)


def reads_and_proves(server, answer="It says hello."):
    server.script(
        lambda request: answer if request["messages"][-1]["role"] == "tool" else call("read_file", path="a.txt")
    )
    server.judge(proven("hello world", requirement="a.txt greets"))
