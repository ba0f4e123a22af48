"""Keeping a prompt inside a local Ollama's window, past which it drops the oldest messages and says nothing."""

import os

from goalagent.base.errors import InvalidValueError
from goalagent.base.usage import Usage
from goalagent.models.messages import Request
from goalagent.models.model import Fault, ModelError, Profile

PORT = 11434
_DEFAULT_WINDOW = 4096  # The smallest that Ollama picks by itself. Its compatible API can neither tell nor set it.
_BYTES_PER_TOKEN = 4
_EDGE = 16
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
        last: tuple[int, int] = self._memo.get((Watch, name), (0, 0))
        self._sent, self._tokens = last if last[0] <= len(body) else (0, 0)

    def check_fit(self) -> None:
        """Refuse a prompt that is likely over the window."""
        estimate = self._tokens + (len(self._body) - self._sent) // _BYTES_PER_TOKEN
        if estimate > self._window:
            raise ModelError(
                f"the prompt has about {estimate:,} tokens, and the window of {self._name} is taken to be "
                f"{self._window:,}: {_ADVICE}",
                Fault.CONTEXT,
            )

    def check_read(self, usage: Usage | None) -> None:
        """Refuse a reply whose token count shows that the model saw less than was sent."""
        # Ollama never drops the system prompt, so a count below even that is not a count of the whole prompt.
        if usage is None or usage.input_tokens < _fewest_tokens(self._request.system.encode(errors="replace")):
            return
        read = usage.input_tokens
        could_be_cut = len(self._body) > min(self._window, _DEFAULT_WINDOW)
        too_few = read < self._tokens + _fewest_tokens(self._body[self._sent :])
        if could_be_cut and (too_few or self._window - _EDGE <= read <= self._window):
            raise ModelError(
                f"{self._name} cut the prompt, and read only {read:,} tokens of it: {_ADVICE}",
                Fault.CONTEXT,
                billed=True,
                usage=usage,
            )
        self._memo[Watch, self._name] = len(self._body), read


def _fewest_tokens(text: bytes) -> int:
    """A word is at least a token. A fifth is allowed for what a chat template leaves out."""
    return len(text.split()) * 4 // 5
