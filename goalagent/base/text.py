"""Making text from models, tools and users safe to store and to show."""

import os
import re

from goalagent.base.values import MAX_REASON_BYTES

KEY_VARIABLES = (
    "OPENAI_API_KEY",
    "OPENAI_ADMIN_KEY",
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "OLLAMA_API_KEY",
    "HF_TOKEN",
)
"""Environment variables that hold provider keys."""

_SHORTEST_SECRET = 12  # Shorter values are placeholders such as "ollama", which would garble ordinary text.
_secrets: tuple[str, ...] = ()
_passwords: set[str] = set()
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FENCED = re.compile(r"```[\w-]*\s*(.*?)\s*```", re.DOTALL)


def keep_secret(*values: str | None) -> None:
    """Have `scrub` remove these values from now on."""
    global _secrets
    fresh = {value.strip() for value in values if value and len(value.strip()) >= _SHORTEST_SECRET}
    if not fresh.issubset(_secrets):
        _secrets = tuple(sorted(fresh.union(_secrets), key=len, reverse=True))


def keep_password(password: str) -> None:
    """`keep_secret`, for a value that is secret however short it is."""
    if password:
        _passwords.add(password)
        keep_secret(password)


def holds_secret(value: str) -> bool:
    """Whether an environment variable with this value would give a secret away."""
    return value in _passwords or any(secret in value for secret in _secrets)


def keep_environment_secrets() -> None:
    """Have `scrub` remove the provider keys that are now in the environment."""
    keep_secret(*map(os.environ.get, KEY_VARIABLES))


def scrub(text: str) -> str:
    """Return text that can be stored: valid Unicode, with no known key in it."""
    for secret in _secrets:
        text = text.replace(secret, "[redacted]")
    return text if text.isascii() else text.encode(errors="replace").decode()


def clip(text: str, limit: int) -> str:
    """Keep the head and the tail within `limit` characters, and mark the cut."""
    if len(text) <= limit:
        return text
    kept = max(0, limit - len(f"\n[... {len(text):,} characters cut ...]\n"))
    head = kept // 2
    return f"{text[:head]}\n[... {len(text) - kept:,} characters cut ...]\n{text[len(text) - (kept - head) :]}"


def as_reason(text: str) -> str:
    """Scrub text and trim it to the size of a reason."""
    encoded = scrub(text).encode()
    if len(encoded) <= MAX_REASON_BYTES:
        return encoded.decode()
    return encoded[: MAX_REASON_BYTES - 3].decode(errors="ignore") + "..."


def printable(text: str) -> str:
    """Spell out control characters, other than line ends and tabs, so that a terminal cannot act on them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, limit: int = 200) -> str:
    """Printable text on a single line of at most `limit` characters."""
    line = printable(" ".join(text[: limit * 20].split()))
    return line if len(line) <= limit else line[: limit - 1] + "…"


def unwrap_json(reply: str) -> str:
    """Take the JSON out of a reply that opens with a `<think>` block or is wrapped in a code fence."""
    text = reply.strip()
    if not text.startswith(("{", "[", '"', "```")):
        text = text.split("</think>", 1)[-1].strip()
    fenced = _FENCED.fullmatch(text)
    return fenced[1] if fenced else text
