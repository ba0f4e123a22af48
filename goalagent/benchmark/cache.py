"""Replies that have been paid for, one file each, so that any number of runs can share them without a lock."""

import os
from hashlib import sha256
from pathlib import Path
from tempfile import NamedTemporaryFile

import msgspec

from goalagent.base.errors import StoreError
from goalagent.base.text import scrub
from goalagent.models.hosted import HostedModel
from goalagent.models.messages import Reply, Request
from goalagent.models.model import LanguageModel
from goalagent.models.scripted import ScriptedModel
from goalagent.models.specs import Reprofiled


class Answer(msgspec.Struct, frozen=True):
    """A model's reply or else, as `overflow`, its complaint that the prompt was too long."""

    reply: Reply | None
    seconds: float
    overflow: str = ""


def request_key(model: LanguageModel, request: Request) -> str | None:
    """What identifies a call, or `None` where the model's name says nothing of how it replies."""
    while isinstance(model, Reprofiled):
        model = model.model
    if isinstance(model, ScriptedModel):
        return None
    if isinstance(model, HostedModel):
        # Its repr has the server's address, and the body has its options, such as effort.
        return sha256(repr(model).encode() + model.body(request)).hexdigest()
    asked = (request.system, request.messages, request.tools, request.schema, request.max_tokens, request.effort)
    return sha256(msgspec.json.encode((model.name, getattr(model, "temperature", None), asked))).hexdigest()


class ReplyCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _path(self, key: str) -> Path:
        return self._folder / key[:2] / f"{key[2:]}.json"

    def get(self, key: str) -> Answer | None:
        try:
            return msgspec.json.decode(self._path(key).read_bytes(), type=Answer)
        except (OSError, ValueError, msgspec.MsgspecError):  # A damaged entry is bought again, and replaced.
            return None

    def make_room(self, key: str) -> None:
        """Raises `StoreError` before anything is paid for, if the reply could not be kept."""
        folder = self._path(key).parent
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(exist_ok=True)
        except OSError as error:
            raise self._unwritable(error.strerror) from error
        if not os.access(folder, os.W_OK):
            raise self._unwritable("it is read-only")

    def put(self, key: str, answer: Answer) -> None:
        path = self._path(key)
        try:
            with NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(scrub(msgspec.json.encode(answer).decode()).encode())
            os.replace(file.name, path)
        except OSError as error:
            raise self._unwritable(error.strerror) from error

    def _unwritable(self, cause: str | None) -> StoreError:
        return StoreError(f"the reply cache {self._folder} cannot be written: {cause}; choose another with --cache")
