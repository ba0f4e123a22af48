"""Starting llama.cpp and talking to it.

It runs in a child process because it takes over SIGINT and SIGTERM, and aborts on some bad files. There it can harm
nothing, and it ends with its parent however that ends.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import IO

from goalagent.base.errors import describe
from goalagent.base.text import KEY_VARIABLES, one_line
from goalagent.base.values import Json
from goalagent.models.model import Fault, ModelError


class Engine:
    """One loaded model. Hold `lock` to use it. Its methods block, and raise `ModelError`."""

    def __init__(self, path: Path, context_window: int, threads: int) -> None:
        self.lock = threading.Lock()
        self._compiled: dict[str, bool] = {}
        self._key = secrets.token_hex(32)
        self._settings = {"path": str(path), "context_window": context_window, "threads": threads, "key": self._key}
        self._start()
        facts = self.call("/props")
        self.context_window: int = facts["default_generation_settings"]["n_ctx"]
        self.end_token = self.tokenize(facts["eos_token"], special=True)[-1]

    def _start(self) -> None:
        environment = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
        # By default an idle OpenMP thread spins for milliseconds, which on a busy machine starves the one it awaits.
        environment.setdefault("GOMP_SPINCOUNT", "2000")
        with tempfile.TemporaryFile() as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("local_server.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the parent to act on.
            )
            self.stop = weakref.finalize(self, _end, self._process, os.getpid())
            assert self._process.stdin and self._process.stdout
            try:
                os.write(self._process.stdin.fileno(), json.dumps(self._settings).encode() + b"\n")
                self._address = self._process.stdout.readline().decode().strip().removeprefix("http://")
                if not self._address:
                    raise ModelError(f"llama.cpp cannot run it: {_cause(log, self._process.wait())}")
            except BaseException:
                self.stop()
                raise

    def revive(self) -> None:
        """Start the process again if it has ended."""
        if self._process.poll() is not None:
            self.stop()
            self._start()

    def call(self, route: str, body: Json = None) -> Json:
        with self._exchange(route, body) as response:
            return json.load(response)

    def tokenize(self, text: str, *, special: bool, first: bool = False) -> list[int]:
        """`special` reads the names of special tokens as those tokens; `first` adds any that a prompt starts with."""
        body = {"content": text, "parse_special": special, "add_special": first}
        return list(self.call("/tokenize", body)["tokens"])

    def compiles(self, rule: str) -> bool:
        """Whether the engine can follow a grammar rule.

        Given a grammar that it cannot compile, llama.cpp reports nothing and generates freely. So the rule is tried
        behind a character that no model would choose by itself.
        """
        if rule not in self._compiled:
            grammar = f'%llguidance {{}}\nstart: "~" rule\nrule: {rule}'
            body = {"prompt": "1, 2, 3,", "grammar": grammar, "n_predict": 1, "temperature": 0}
            self._compiled[rule] = self.call("/completion", body)["content"].startswith("~")
        return self._compiled[rule]

    def complete(self, body: dict[str, Json]) -> Generator[Json, None, None]:
        """The events of one completion; the last has `stop` set. Closing the iterator ends the work."""
        with self._exchange("/completion", body | {"stream": True, "return_progress": True}) as response:
            for line in response:
                if line.startswith(b"data: "):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise _refusal(event, billed=True)
                    yield event
                    if event["stop"]:
                        return
            raise ConnectionError("the reply broke off")

    @contextmanager
    def _exchange(self, route: str, body: Json) -> Iterator[HTTPResponse]:
        try:
            with closing(HTTPConnection(self._address)) as connection:
                payload = None if body is None else json.dumps(body)
                connection.request("POST" if payload else "GET", route, payload, {"X-Api-Key": self._key})
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise _refusal(json.load(response), billed=False)
                    yield response
        except (OSError, HTTPException) as error:
            self.stop()
            raise ModelError(
                f"the local model's process ended, perhaps for lack of memory ({describe(error)})",
                Fault.TRANSIENT,
                billed=bool(body and body.get("stream")),
            ) from error


def _refusal(body: Json, *, billed: bool) -> ModelError:
    return ModelError(f"llama.cpp refused the request: {one_line(body['error']['message'], 300)}", billed=billed)


def _cause(log: IO[bytes], status: int) -> str:
    log.seek(0)
    text = log.read(100_000).decode(errors="replace").strip()
    # Its first error is the cause, and the rest are callers giving up.
    first = next((line.partition(" E ")[2] for line in text.splitlines() if " E " in line), None)
    return one_line(first or text.rpartition("\n")[2], 300) or f"exit status {status}"


def _end(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:  # A fork must not end its parent's model.
        with suppress(OSError), process:
            process.kill()
