"""Keeping a prompt inside a local Ollama's window, past which it drops the oldest messages and says nothing."""

import os
import re

from goalagent.base.errors import InvalidValueError
from goalagent.base.usage import Usage
from goalagent.models.messages import Request, ToolResult, UserMessage
from goalagent.models.model import Fault, ModelError, Profile

PORT = 11434
_DEFAULT_WINDOW = 4096  # The smallest that Ollama picks by itself. Its compatible API can neither tell nor set it.
_BYTES_PER_TOKEN = 4
_EDGE = 16
_AT_LEAST_A_TOKEN = re.compile(r"[^\W\d]+|\d{1,3}")
_ADVICE = "set OLLAMA_CONTEXT_LENGTH to the same, larger number for the Ollama server and for goalagent"


def is_local(model: str, host: str) -> bool:
    """Ollama's cloud has large windows, and rejects a prompt that is too long."""
    return host != "ollama.com" and not model.endswith((":cloud", "-cloud"))


def profile(model: str, host: str) -> Profile:
    if not is_local(model, host):
        return Profile()
    window = os.environ.get("OLLAMA_CONTEXT_LENGTH", "").strip() or "0"
    if not window.isdecimal():
        raise InvalidValueError(f"OLLAMA_CONTEXT_LENGTH must be a whole number of tokens, not {window!r:.50}")
    return Profile(int(window) or _DEFAULT_WINDOW)


class Watch:
    """Checks one call before and after it, from the size that was reported for the conversation's last call."""

    def __init__(self, name: str, window: int, request: Request, body: bytes) -> None:
        self._name, self._window, self._request, self._body = name, window, request, body
        self._memo = {} if request.memo is None else request.memo
        last: tuple[int, int, int] = self._memo.get((Watch, name), (0, 0, 0))
        self._sent, self._tokens, self._count = last if last[0] <= len(body) else (0, 0, 0)

    def check_fit(self) -> None:
        """Refuse a prompt that is likely over the window."""
        density = max(1 / _BYTES_PER_TOKEN, self._tokens / max(1, self._sent))
        estimate = self._tokens + int((len(self._body) - self._sent) * density)
        if estimate > self._window:
            raise ModelError(
                f"the prompt has about {estimate:,} tokens, and the window of {self._name} is taken to be "
                f"{self._window:,}: {_ADVICE}",
                Fault.CONTEXT,
            )

    def check_read(self, usage: Usage | None) -> None:
        """Refuse a reply whose token count shows that the model saw less than was sent."""
        # Ollama never drops the system prompt, so a count below even that is not a count of the whole prompt.
        if usage is None or usage.input_tokens < _fewest_tokens(self._request.system):
            return
        read = usage.input_tokens
        could_be_cut = len(self._body) > min(self._window, _DEFAULT_WINDOW)
        # The model's own turns are not counted, as a chat template may leave their reasoning out.
        new = self._request.messages[self._count :]
        texts = [m.text for m in new if isinstance(m, UserMessage)]
        texts += [m.content for m in new if isinstance(m, ToolResult)]
        too_few = read < self._tokens + sum(map(_fewest_tokens, texts))
        if could_be_cut and (too_few or self._window - _EDGE <= read <= self._window):
            raise ModelError(
                f"{self._name} cut the prompt, and read only {read:,} tokens of it: {_ADVICE}",
                Fault.CONTEXT,
                billed=True,
                usage=usage,
            )
        self._memo[Watch, self._name] = len(self._body), read, len(self._request.messages)


def _fewest_tokens(text: str) -> int:
    """Tokenizers rarely join words, or more than three digits. A fifth is allowed for where they do."""
    return len(_AT_LEAST_A_TOKEN.findall(text)) * 4 // 5
