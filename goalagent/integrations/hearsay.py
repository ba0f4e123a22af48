"""Telling a tool's own findings from the words of a model that it asked."""

import re
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from typing import TypeAlias, TypeVar

from goalagent.agent.session import Session
from goalagent.base.values import Json, encode
from goalagent.models.messages import AssistantMessage

T = TypeVar("T")

_PHRASE_WORDS = 5
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|[nrt])")
_WORD = re.compile(r"\w+")


Listener: TypeAlias = list[AssistantMessage]
"""What models have said during one tool call."""

listeners: ContextVar[tuple[Listener, ...]] = ContextVar("goalagent_listeners", default=())
"""One for each tool call that this code runs inside."""


def tell(listening: Iterable[Listener], message: AssistantMessage) -> None:
    for listener in listening:
        listener.append(message)


async def run_tool(
    session: Session,
    name: str,
    arguments: Json,
    run: Callable[[], Awaitable[T]],
    read: Callable[[T], tuple[str, bool]],
    *,
    is_agent: bool = False,
) -> T:
    """`Session.run_tool`, where a result that passes on a model's words is recorded as a claim."""
    heard: Listener = []
    token = listeners.set((*listeners.get(), heard))
    try:
        return await session.run_tool(
            name, arguments, run, read, hearsay=lambda text: is_agent or _passes_on(text, heard)
        )
    finally:
        listeners.reset(token)


def _passes_on(result: str, heard: list[AssistantMessage]) -> bool:
    """Whether it has a phrase of a reply, or all of a shorter reply, or is at least half made of the replies' words.

    The last finds typed output, whose fields may have been picked out or put in another order.
    """
    if not heard:
        return False
    words = _words(result)
    replies = [_words(text) for each in heard for text in (each.text, *(encode(c.arguments) for c in each.calls))]
    said = {word for reply in replies for word in reply}
    if words and 2 * sum(word in said for word in words) >= len(words):
        return True
    for reply in filter(None, replies):
        length = min(len(reply), _PHRASE_WORDS)
        if not set(_phrases(reply, length)).isdisjoint(_phrases(words, length)):
            return True
    return False


def _words(text: str) -> list[str]:
    return _WORD.findall(_ESCAPE.sub(lambda found: chr(int(found[1] or "20", 16)), text).casefold())


def _phrases(words: list[str], length: int) -> Iterable[tuple[str, ...]]:
    return zip(*(words[start:] for start in range(length)), strict=False)
