"""Reading and keeping more JSON records than memory holds."""

import json
import os
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO, TypeAlias

from goalagent.base.errors import InvalidValueError, TooLargeError
from goalagent.base.values import Json

PathLike: TypeAlias = str | os.PathLike[str]

MAX_RECORD_CHARS = 64_000_000
_CHUNK_CHARS = 1 << 18
_LONGEST_TOKEN = 16  # An error this near the end of the buffer may only mean that a literal or an escape was cut.
_GAP = re.compile(r"[\s\ufeff]*")  # Files that were joined have a byte order mark at each seam.
_UNDECODED = re.compile("[\udc80-\udcff\0]")
_decoder = json.JSONDecoder()


class Scratch(sqlite3.Connection):
    """A private database that spills to a temporary file, and is gone with its last reference."""

    def __init__(self, schema: str) -> None:
        super().__init__("", check_same_thread=False)
        self.executescript(f"PRAGMA journal_mode = OFF; {schema}")

    def __del__(self) -> None:
        self.close()


@contextmanager
def naming(path: PathLike, verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidValueError(f"cannot {verb} {os.fspath(path)}: {error.strerror}") from None


def write_lines(path: PathLike, lines: Iterable[str]) -> None:
    with naming(path, "write"), open(path, "w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)


def read_records(path: PathLike, *, open_arrays: bool = True) -> Iterator[tuple[str, Json]]:
    """Each JSON value in a file, after its `file:line`. With `open_arrays`, an array stands for its items."""
    with naming(path, "read"), open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        cursor = _Cursor(os.fspath(path), file)
        while ahead := cursor.peek():
            if ahead != "[" or not open_arrays:
                yield cursor.place, cursor.value()
                continue
            cursor.advance(1)
            while cursor.peek() != "]":
                yield cursor.place, cursor.value()
                if cursor.peek() == ",":
                    cursor.advance(1)
                elif cursor.peek() != "]":
                    raise InvalidValueError(f"{cursor.place}: not valid JSON: the array needs a ',' or its ']' here")
            cursor.advance(1)


class _Cursor:
    def __init__(self, name: str, file: TextIO) -> None:
        self._name, self._file = name, file
        self._text, self._at, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._name}:{self._line}"

    def _line_of(self, position: int) -> int:
        return self._line + self._text.count("\n", self._at, position)

    def advance(self, characters: int) -> None:
        self._line = self._line_of(self._at + characters)
        self._at += characters

    def _read_more(self) -> bool:
        left = self._text[self._at :]
        if len(left) >= MAX_RECORD_CHARS:
            raise TooLargeError(f"{self.place}: a record is over the limit of {MAX_RECORD_CHARS:,} characters")
        more = self._file.read(min(max(_CHUNK_CHARS, len(left)), MAX_RECORD_CHARS - len(left)))
        self._text, self._at = left + more, 0
        if ("\0" in more or not more.isascii()) and (bad := _UNDECODED.search(self._text)):
            raise InvalidValueError(f"{self._name}:{self._line_of(bad.start())}: not UTF-8; save the file as UTF-8")
        return bool(more)

    def peek(self) -> str:
        """Skip blanks, and return the next character, or nothing at the end of the file."""
        while True:
            gap = _GAP.match(self._text, self._at)
            assert gap is not None
            self.advance(gap.end() - self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def value(self) -> Json:
        while True:
            try:
                value, end = _decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                line = self._line_of(error.pos)
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_TOKEN
                if cut and self._read_more():
                    continue
                later = f" on line {line}" if line != self._line else ""
                raise InvalidValueError(
                    f"{self.place}: not valid JSON: {error.msg.removesuffix(' at')}{later}"
                ) from None
            except (RecursionError, ValueError):
                raise InvalidValueError(f"{self.place}: the JSON is nested too deeply, or has a huge number") from None
            self.advance(end - self._at)
            return value
