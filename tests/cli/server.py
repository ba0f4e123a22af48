"""A scriptable Chat Completions server on loopback, for driving the command line with `--model openai-chat:NAME`.

    server.script(call("read_file", path="a.txt"), "It says hello.")    # the worker's turns; the last one repeats
    server.script(lambda request: "hi")                                 # or a function of the request
    server.judge(proven("hello"))                                       # the judge's replies, in the same way

A reply is a string, a `call`, a list of calls, a verdict, a `Refusal`, or `HANG`.
"""

import itertools
import json
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.models.provider import chat_usage, chunk, stream

MODEL = "openai-chat:scripted"
HANG = object()
"""No reply until the server stops. `server.hanging` is set meanwhile."""


@dataclass
class Call:
    name: str
    arguments: dict


@dataclass
class Refusal:
    status: int
    message: str = "refused"


def call(name, /, **arguments):
    return Call(name, arguments)


def proven(quote, *, about="world", requirement="the condition holds", reason="The evidence shows it."):
    criteria = [{"requirement": requirement, "about": about, "quote": quote, "met": True}]
    return {"criteria": criteria, "reason": reason, "outcome": "complete"}


def unproven(reason="Nothing shows it.", *, outcome="continue", requirement="the condition holds"):
    criteria = [{"requirement": requirement, "about": "world", "quote": "", "met": False}]
    return {"criteria": criteria, "reason": reason, "outcome": outcome}


class Request(dict):
    """A request's body."""

    @property
    def is_judge(self):
        return "response_format" in self and not self.get("tools")

    @property
    def text(self):
        return "\n".join(str(message.get("content") or "") for message in self["messages"])

    @property
    def tools(self):
        return [tool["function"]["name"] for tool in self.get("tools", ())]

    @property
    def turn(self):
        """How many replies this conversation has had."""
        return sum(message["role"] == "assistant" for message in self["messages"])


class Server(ThreadingHTTPServer):
    """Each reply reports `usage` as its input and output tokens. `word_seconds` slows streamed text down."""

    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.usage, self.word_seconds = [], (100, 20), 0
        self.hanging, self.stopping = threading.Event(), threading.Event()
        self.call_numbers = itertools.count(1)
        self._lock, self._replies = threading.Lock(), {False: ["Done."], True: [unproven()]}

    def script(self, *replies):
        self._replies[False] = list(replies)

    def judge(self, *replies):
        self._replies[True] = list(replies)

    def reply_to(self, request):
        with self._lock:
            self.requests.append(request)
            replies = self._replies[request.is_judge]
            reply = replies.pop(0) if len(replies) > 1 else replies[0]
        return reply(request) if callable(reply) else reply

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self):
        server = self.server
        reply = server.reply_to(Request(json.loads(self.rfile.read(int(self.headers["content-length"])))))
        if reply is HANG:
            server.hanging.set()
            server.stopping.wait()
            return
        refused = isinstance(reply, Refusal)
        try:
            self.send_response(reply.status if refused else 200)
            self.send_header("content-type", "application/json" if refused else "text/event-stream")
            self.end_headers()
            if refused:
                self.wfile.write(json.dumps({"error": {"message": reply.message}}).encode())
                return
            for event in (*self._chunks(reply), chat_usage(*server.usage), "[DONE]"):
                self.wfile.write(stream(event).body.encode())
                time.sleep(server.word_seconds)
        except ConnectionError:
            pass  # The run was stopped.

    def _chunks(self, reply):
        if isinstance(reply, dict):
            return [chunk(content=json.dumps(reply)), chunk("stop")]
        if isinstance(reply, str):
            first, *rest = reply.split(" ")
            return [chunk(content=first), *(chunk(content=f" {word}") for word in rest), chunk("stop")]
        calls = [
            {
                "index": index,
                "id": f"call_{next(self.server.call_numbers)}",
                "function": {"name": each.name, "arguments": json.dumps(each.arguments)},
            }
            for index, each in enumerate(reply if isinstance(reply, list) else [reply])
        ]
        return [chunk(tool_calls=calls), chunk("tool_calls")]

    def log_message(self, *_):
        pass
