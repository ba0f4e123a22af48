"""The scripted model behind three providers' APIs, on loopback. It searches a request and never parses it."""

import json
import multiprocessing
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from evals.speed.workload import ANSWER, MARK, MODELS, fetched, verdict

_TURNS = re.compile(r"up to number (\d+)\.")
_STREAMS = re.compile(r'"stream": ?true')
Call = tuple[str, dict]


def _move(body: str) -> str | Call:
    if '"criteria"' in body:
        return json.dumps(verdict(body))
    done = fetched(body)
    if done >= int(_TURNS.search(body)[1]):
        return ANSWER if body.count(MARK) == done else "Some of the history was not sent."
    # The command line has no tools but its own.
    return ("fetch", {"number": done + 1}) if '"fetch"' in body else ("read_file", {"path": f"{done + 1}.txt"})


def _responses(move: str | Call, id: str, tokens: int) -> tuple[dict, list]:
    if isinstance(move, str):
        content = [{"type": "output_text", "text": move, "annotations": []}]
        item = {"type": "message", "id": f"msg_{id}", "role": "assistant", "content": content}
    else:
        call = {"call_id": f"call_{id}", "name": move[0], "arguments": json.dumps(move[1])}
        item = {"type": "function_call", "id": f"fc_{id}"} | call
    usage = {
        "input_tokens": tokens,
        "output_tokens": 20,
        "total_tokens": tokens + 20,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    head = {"id": f"resp_{id}", "object": "response", "created_at": 1, "model": MODELS["responses"]}
    whole = head | {"status": "completed", "output": [item | {"status": "completed"}], "usage": usage}
    return whole, [
        {"type": "response.created", "response": head | {"status": "in_progress", "output": []}},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": whole},
    ]


def _messages(move: str | Call, id: str, tokens: int) -> tuple[dict, list]:
    if isinstance(move, str):
        block, stop = {"type": "text", "text": move}, "end_turn"
        empty, delta = {"text": ""}, {"type": "text_delta", "text": move}
    else:
        block, stop = {"type": "tool_use", "id": f"toolu_{id}", "name": move[0], "input": move[1]}, "tool_use"
        empty, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(move[1])}
    usage = {"input_tokens": tokens, "output_tokens": 20}
    head = {"id": f"msg_{id}", "type": "message", "role": "assistant", "model": MODELS["messages"], "usage": usage}
    return head | {"content": [block], "stop_reason": stop}, [
        {"type": "message_start", "message": head | {"content": []}},
        {"type": "content_block_start", "index": 0, "content_block": block | empty},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 20}},
        {"type": "message_stop"},
    ]


def _chat(move: str | Call, id: str, tokens: int) -> tuple[dict, list]:
    if isinstance(move, str):
        message, stop = {"content": move}, "stop"
    else:
        call = {"index": 0, "id": f"call_{id}", "function": {"name": move[0], "arguments": json.dumps(move[1])}}
        message, stop = {"tool_calls": [call]}, "tool_calls"
    usage = {"usage": {"prompt_tokens": tokens, "completion_tokens": 20}}
    whole, event = ({"choices": [{field: message, "finish_reason": stop}]} | usage for field in ("message", "delta"))
    return whole, [event]


_APIS = {"responses": _responses, "messages": _messages, "completions": _chat}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"])).decode()
        reply = _APIS[self.path.partition("?")[0].rpartition("/")[2]]
        whole, events = reply(_move(body), uuid.uuid4().hex[:24], len(body) // 4)
        if _STREAMS.search(body):
            kind = "text/event-stream"
            text = "".join(f"event: {each.get('type', 'message')}\ndata: {json.dumps(each)}\n\n" for each in events)
        else:
            kind, text = "application/json", json.dumps(whole)
        self.send_response(200)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_) -> None:
        pass


def _serve(pipe) -> None:
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    pipe.send(f"http://127.0.0.1:{server.server_port}")
    server.serve_forever()


@contextmanager
def loopback() -> Iterator[str]:
    """The address of a server in a process of its own, so that it shares no interpreter lock with its client."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.terminate()
        process.join()
