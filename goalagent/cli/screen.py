"""Writing to a terminal or a log. Every piece of text is made printable here, and none is read as markup."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TextIO, TypeAlias

from rich.console import Console
from rich.segment import Segments
from rich.text import Text

from goalagent.base.text import printable

Part: TypeAlias = str | tuple[str, str]
"""Text, or text and its style."""

_IN_ASCII = str.maketrans(
    {"✓": "+", "✗": "x", "·": "-", "…": "~", "│": "|", "├": "|", "└": "`", "─": "-", "━": "#", "→": ">"}
)


@dataclass(frozen=True, slots=True)
class Line:
    """Further lines of `text` hang under the first, clear of the `lead`. Without `wrap`, it can be copied whole."""

    lead: Text
    text: Text
    wrap: bool = True
    hanging: Text | None = None
    """What leads the further lines, if not blanks."""


def styled(*parts: Part) -> Text:
    pairs = [(part, "") if isinstance(part, str) else part for part in parts]
    return Text.assemble(*((printable(text), style) for text, style in pairs))


def line(*parts: Part, lead: Part = "", wrap: bool = True, hanging: Part | None = None) -> Line:
    return Line(styled(lead), styled(*parts), wrap, None if hanging is None else styled(hanging))


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


class Screen:
    """Standard output or error. If nobody reads it any more, what is written is dropped and the work goes on."""

    def __init__(self, stream: TextIO | None) -> None:
        self.stream = stream
        self.is_terminal = bool(stream and stream.isatty())
        self.console = _Console(file=stream, force_terminal=self.is_terminal, markup=False, highlight=False)

    def fit(self, text: Text) -> Text:
        """Without the symbols that this stream's encoding lacks."""
        if self.console.encoding.startswith("utf"):
            return text
        return Text(text.plain.translate(_IN_ASCII), spans=text.spans)

    def say(self, lines: Iterable[Line]) -> None:
        rows = [self.fit(row) for each in lines for row in self._rows(each)]
        if not self.is_terminal:
            self.write("".join(f"{row.plain}\n" for row in rows))
        elif rows:
            with suppress(OSError):
                self.console.print(Segments(Text("\n").join(rows).render(self.console, end="\n")), crop=False)

    def _rows(self, line: Line) -> Iterator[Text]:
        hanging = line.hanging or Text(" " * line.lead.cell_len)
        if self.is_terminal and line.wrap:
            rows = line.text.wrap(self.console, max(20, self.console.width - hanging.cell_len))
        else:
            rows = line.text.split(allow_blank=True)
        for number, row in enumerate(rows):
            yield Text.assemble(hanging if number else line.lead, row)

    def write(self, text: str | bytes) -> None:
        """Text that is printable already, or bytes for a file."""
        if self.stream is None:
            return
        try:
            if isinstance(text, bytes):
                self.stream.buffer.write(text)
            else:
                self.stream.write(text)
            self.stream.flush()
        except OSError as error:
            # What stays in the buffer would fail again as Python exits.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())
            if not isinstance(error, BrokenPipeError) and not self.is_terminal and self.stream is sys.stdout:
                raise  # A result that could not be saved, as on a full disk, is no success.


def print_json(value: object) -> None:
    Screen(sys.stdout).write(json.dumps(value) + "\n")


def print_lines(lines: Iterable[Line]) -> None:
    Screen(sys.stdout).say(lines)
