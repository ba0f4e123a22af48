"""A language model that runs on this machine."""

import asyncio
import os
import re
import threading
import uuid
import weakref
from collections.abc import Callable
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from goalagent.base.calls import in_thread
from goalagent.base.errors import InvalidValueError, MissingExtraError
from goalagent.base.usage import Usage
from goalagent.base.values import Json, check_count
from goalagent.models.local_engine import Engine
from goalagent.models.local_format import chat, grammar, read_reply, spoken
from goalagent.models.messages import AssistantMessage, Reply, Request, Stop
from goalagent.models.model import Fault, ModelError, Profile

_EXTRA = ("xllamacpp", "huggingface_hub", "gguf", "safetensors", "ml_dtypes")
_MOST_CHARACTERS_PER_TOKEN = 32  # Far above any real text's average; past it, a prompt is not worth tokenising.
# A worker and a judge that name the same model share one copy of it.
_engines: "weakref.WeakValueDictionary[tuple[Path, int, int], Engine]" = weakref.WeakValueDictionary()


class LocalModel:
    """An open-weights model run by llama.cpp, with replies held to a grammar so that they always parse.

    `name` is a Hugging Face repository, a folder or a GGUF file; `:Q8_0` or the like after the first two picks a
    quantisation. The model is downloaded if need be and loaded here, so that a bad name fails at once, with
    `InvalidValueError`. `context_window` is lowered to what the model was trained for.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        context_window: int = 8192,
        threads: int | None = None,
        temperature: float = 0,
    ) -> None:
        name = os.fspath(name)
        if not name.strip():
            raise InvalidValueError("a local model needs a name: a Hugging Face repository, a folder or a GGUF file")
        check_count(context_window, "context_window", least=512)
        check_count(threads, "threads")
        if not 0 <= temperature <= 2:
            raise InvalidValueError(f"temperature must be from 0 to 2, not {temperature!r}")
        if not all(map(find_spec, _EXTRA)):
            raise MissingExtraError("a local model", "local")
        from goalagent.models.local_files import find_model

        self.name = f"local:{name}"
        self.temperature = temperature
        key = (find_model(name), context_window, threads or _default_threads())
        try:
            self._engine = _engines[key] = _engines.get(key) or Engine(*key)
        except ModelError as error:
            raise InvalidValueError(f"cannot load {self.name}: {error}") from error
        window = min(context_window, self._engine.context_window)
        self.profile = Profile(
            window, framing_tokens=512, max_output_tokens=window // 4, compact=True, schema_with_tools=True
        )

    async def generate(self, request: Request) -> Reply:
        """Reply to one request. Callers take turns, and one that is cancelled stops the model's work."""
        loop, cancelled = asyncio.get_running_loop(), threading.Event()

        def show(text: str) -> None:
            if request.on_text and not cancelled.is_set():
                request.on_text(text)

        try:
            return await in_thread(
                self._take_turn, request, lambda text: loop.call_soon_threadsafe(show, text), cancelled
            )
        finally:
            cancelled.set()

    def _take_turn(self, request: Request, show: Callable[[str], object], cancelled: threading.Event) -> Reply:
        with self._engine.lock:
            _check(cancelled)
            self._engine.revive()
            return self._reply(request, show, cancelled)

    def _reply(self, request: Request, show: Callable[[str], object], cancelled: threading.Event) -> Reply:
        turns, window = chat(request), self.profile.context_window
        size = sum(len(turn["content"]) for turn in turns)
        if size > window * _MOST_CHARACTERS_PER_TOKEN:
            raise ModelError(f"the prompt is {size:,} characters; {self.name} holds {window:,} tokens", Fault.CONTEXT)
        tokens = self._tokenize(turns)
        room = window - len(tokens) - 1
        if room < 1:
            raise ModelError(f"the prompt is {len(tokens):,} tokens; {self.name} holds {window:,}", Fault.CONTEXT)
        cap = min(request.max_tokens, self.profile.max_output_tokens or window)
        body = {
            "prompt": tokens,
            "n_predict": min(cap, room),
            "grammar": grammar(request, cap, self._engine.end_token, self._engine.compiles),
            "temperature": self.temperature,
            "cache_prompt": True,
        }
        text, shown = "", 0
        with closing(self._engine.complete(body)) as events:
            for event in events:
                _check(cancelled)
                text += event["content"]
                said = spoken(text, request, whole=event["stop"])
                if len(said) > shown:
                    show(said[shown:])
                    shown = len(said)
        usage = Usage(len(tokens), event["tokens_predicted"], cached_input_tokens=event["timings"]["cache_n"])
        if event["stop_type"] == "eos":
            try:
                message = read_reply(text, request)
            except ValueError as error:
                raise ModelError(f"{self.name} broke off a tool call: {error}", billed=True, usage=usage) from error
            return Reply(message, Stop.TOOL_CALLS if message.calls else Stop.END, usage)
        if room < cap:
            raise ModelError(
                f"the prompt is {len(tokens):,} tokens, and the reply filled the rest of the {window:,} "
                f"that {self.name} holds",
                Fault.CONTEXT,
                billed=True,
                usage=usage,
            )
        return Reply(AssistantMessage(said), Stop.LENGTH, usage)

    def _tokenize(self, turns: list[dict[str, str]]) -> list[int]:
        """The prompt, by the model's own chat template. Only the template can make a special token."""
        tokenize = self._engine.tokenize
        marker, set_aside = uuid.uuid4().hex, {}
        for number, turn in enumerate(turns):
            plain = tokenize(turn["content"], special=False)
            if plain != tokenize(turn["content"], special=True):
                turn["content"] = f"{marker}{number}."
                set_aside[turn["content"]] = plain
        body: Json = {"messages": turns, "chat_template_kwargs": {"enable_thinking": False}}
        pieces = re.split(rf"({marker}\d+\.)", self._engine.call("/apply-template", body)["prompt"])
        return [
            token
            for number, piece in enumerate(pieces)
            for token in set_aside.get(piece) or tokenize(piece, special=True, first=number == 0)
        ]


def _check(cancelled: threading.Event) -> None:
    if cancelled.is_set():
        raise ModelError("the call was cancelled")  # Nobody is waiting for it: this only unwinds the thread.


def _default_threads() -> int:
    import psutil

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Memory bandwidth is the limit, so a large machine gains nothing from hyperthreads or from all its cores.
    return min(allowed, max(psutil.cpu_count(logical=False) or 1, 4), 16)
