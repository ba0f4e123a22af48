"""Transcripts in the forms that Claude Code and Codex write."""

import itertools
import json

_ids = itertools.count()


class Claude:
    def __init__(self, path):
        self.path = path

    def write(self, line):
        with self.path.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def line(self, role, content, **more):
        self.write({"type": role, "uuid": f"u{next(_ids)}", "message": {"role": role, "content": content}} | more)

    def user(self, text):
        self.line("user", text)

    def says(self, text):
        self.line("assistant", [{"type": "text", "text": text}])

    def calls(self, name, arguments, result, **more):
        id = f"toolu_{next(_ids)}"
        self.line("assistant", [{"type": "tool_use", "id": id, "name": name, "input": arguments}], **more)
        self.line("user", [{"type": "tool_result", "tool_use_id": id, "content": result}], **more)

    def runs(self, command, result):
        self.calls("Bash", {"command": command}, result)

    def edits(self, path):
        self.calls("Edit", {"file_path": path, "old_string": "a", "new_string": "b"}, "updated")

    def hears_hook(self, text):
        self.user(f"Stop hook feedback:\n{text}")


class Codex(Claude):
    def item(self, **payload):
        self.write({"timestamp": "2027-01-01T00:00:00Z", "type": "response_item", "payload": payload})

    def user(self, text):
        self.item(type="message", role="user", content=[{"type": "input_text", "text": text}])
        self.write({"type": "event_msg", "payload": {"type": "user_message", "message": text}})

    def says(self, text):
        self.item(type="message", role="assistant", content=[{"type": "output_text", "text": text}])

    def runs(self, command, result):
        id, arguments = f"call_{next(_ids)}", json.dumps({"command": ["bash", "-lc", command]})
        self.item(type="function_call", call_id=id, name="shell", arguments=arguments)
        self.item(type="function_call_output", call_id=id, output=[{"type": "input_text", "text": result}])

    def edits(self, path):
        id, patch = f"call_{next(_ids)}", f"*** Begin Patch\n*** Update File: {path}\n*** End Patch"
        self.item(type="custom_tool_call", call_id=id, name="apply_patch", input=patch)
        self.item(type="custom_tool_call_output", call_id=id, output="updated")

    def hears_hook(self, text):
        self.user(f'<hook_prompt hook_run_id="1">{text}</hook_prompt>')
