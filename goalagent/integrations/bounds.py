"""The most input tokens that someone else's request can come to."""

import re
from collections import deque
from dataclasses import dataclass

import msgspec

from goalagent.base.values import Json, encode
from goalagent.models.model import Profile

_IMAGE_TOKENS = 50_000  # The dearest known is gpt-4o-mini's largest image, at 48,169.
_IMAGES = ("image", "image_url", "input_image", "image-url", "computer_screenshot")
_UNSEEN = ("document", "document-url", "file", "input_file", "item_reference", "video-url", "audio-url")
# A quote inside a JSON string is escaped, so only real fields match.
_MEDIA = re.compile(rb'"(?:type|kind)":"(?:%s)"' % "|".join(_IMAGES + _UNSEEN).encode())
_RUN_BY_THE_PROVIDER = re.compile(r"(web|file|tool)_(search|fetch)|code_|mcp|image_generation|advisor")
_ARGUMENTS = ("input", "args")
_STORED = ("conversation", "prompt", "container", "mcp_servers", "web_search_options")
_TOOL_PROMPT_TOKENS = 2000  # What a provider adds for one of its own client-side tools, such as `bash`.
_REMEMBERED = 8


def size_bound(value: Json, profile: Profile) -> int:
    """No tokenizer makes more tokens than bytes of text. A file may fill the window, whatever its bytes."""
    encoded = msgspec.json.encode(value, enc_hook=str)
    if not _MEDIA.search(encoded):
        return len(encoded)
    size, unseen, parts = 0, False, [msgspec.json.decode(encoded)]
    while parts:
        part = parts.pop()
        kind = part.get("type") or part.get("kind") if isinstance(part, dict) else None
        if isinstance(part, dict):  # A tool call's arguments are text, whatever their `type` says.
            part |= {name: encode(part[name]) for name in _ARGUMENTS if isinstance(part.get(name), dict)}
        if kind in _IMAGES:
            size += _IMAGE_TOKENS
        elif kind in _UNSEEN:
            unseen = True
        elif isinstance(part, dict | list):
            parts += [*part, *part.values()] if isinstance(part, dict) else part
            size += 2
        else:
            size += len(msgspec.json.encode(part)) + 1
    return max(size, profile.context_window) if unseen else size


@dataclass(frozen=True, slots=True)
class Asked:
    """A request's conversation, and all else in it apart from its output cap.

    `items` is a JSON array, as it was sent: only what is new in it has to be decoded.
    """

    items: bytes
    setting: dict[str, Json]

    def after(self, before: "Asked") -> Json:
        """The items that this adds to `before`, or `None` if it does not begin with them."""
        end = len(before.items) - 1
        if self.setting != before.setting or not self.items.startswith(memoryview(before.items)[:end]):
            return None
        rest = self.items[end:]
        return msgspec.json.decode(b"[" + rest.removeprefix(b",")) if rest.startswith((b",", b"]")) else None


class Sizes:
    """What the provider reported for the latest requests. One that extends them is that size plus what is new."""

    def __init__(self) -> None:
        self._reported: deque[tuple[Asked, str | None, int]] = deque(maxlen=_REMEMBERED)

    def note(self, asked: Asked, response_id: str | None, tokens: int) -> None:
        self._reported.appendleft((asked, response_id, tokens))

    def bound(self, asked: Asked, profile: Profile) -> int:
        setting, reported = asked.setting, tuple(self._reported)
        kinds = [str(tool.get("type", "function")) for tool in setting.get("tools") or () if isinstance(tool, dict)]
        least = 0
        if any(map(setting.get, _STORED)) or any(map(_RUN_BY_THE_PROVIDER.match, kinds)):
            least = profile.context_window
        if previous := setting.get("previous_response_id"):
            earlier = next((tokens for _, id, tokens in reported if id == previous), profile.context_window)
            return max(least, earlier + size_bound((msgspec.json.decode(asked.items), setting), profile))
        for before, _, tokens in reported:
            if (added := asked.after(before)) is not None:
                return max(least, tokens + size_bound(added, profile))
        prompts = _TOOL_PROMPT_TOKENS * sum(kind not in ("function", "custom") for kind in kinds)
        return max(least, prompts + size_bound((msgspec.json.decode(asked.items), setting), profile))
