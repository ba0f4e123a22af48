"""Has an installed goalagent take a goal to proven completion, through both real SDKs against a loopback server."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.resources import files
from pathlib import Path

VERDICT = {
    "criteria": [{"requirement": "the greeting is there", "about": "world", "quote": "hello, world", "met": True}],
    "reason": "the check printed it",
    "outcome": "complete",
}


class Provider(BaseHTTPRequestHandler):
    """The worker speaks Chat Completions, and the judge Anthropic Messages."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.endswith("/messages"):
            reply = {
                "type": "message",
                "content": [{"type": "text", "text": json.dumps(VERDICT)}],
                "stop_reason": "end_turn",
                "usage": {"input_tokens": 900, "output_tokens": 50},
            }
        else:
            write = {"name": "write_file", "arguments": json.dumps({"path": "hello.txt", "content": "hello, world\n"})}
            done = request["messages"][-1]["role"] == "tool"
            message = {"content": "Written."} if done else {"tool_calls": [{"id": "1", "function": write}]}
            reply = {
                "choices": [{"message": message, "finish_reason": "stop"}],
                "usage": {"prompt_tokens": 700, "completion_tokens": 20},
            }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


server = HTTPServer(("127.0.0.1", 0), Provider)
threading.Thread(target=server.serve_forever, daemon=True).start()
url = f"http://127.0.0.1:{server.server_port}"

with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as workspace:
    addresses = {"OPENAI_BASE_URL": url, "ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "none"}
    environment = {"PATH": os.environ["PATH"], "GOALAGENT_HOME": home, **addresses}
    options = ["--model", "openai-chat:test", "--judge", "anthropic:claude-sonnet-5-6", "--check", "cat hello.txt"]
    command = [Path(sys.executable).with_name("goalagent"), "run", "hello.txt greets the world", *options, "--json"]
    ran = subprocess.run(command, cwd=workspace, env=environment, capture_output=True, text=True, timeout=120)

assert ran.returncode == 0 and json.loads(ran.stdout)["status"] == "completed", ran.stderr
assert files("goalagent").joinpath("py.typed").is_file()
assert sys.prefix in str(files("goalagent"))
