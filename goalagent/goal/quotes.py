"""Finding a judge's quote in the evidence that it was shown."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from unicodedata import normalize

from goalagent.goal.exhibits import Exhibit

_SHORTEST = 4  # In bytes of letters and digits. Anything shorter has to be a number or a whole line.
_TELLING = 20  # In characters. A fragment this long means the same wherever it stands.
_WALL = "\uffff"  # Stands in for a cut marker, and is in no quote.
_UNSPACED = "\u0590"  # The scripts from here on join words to each other, or to their prefixes.
_CUT = r"\[\.\.\. [\d,]+ \w+ (?:cut|left out|omitted) \.\.\.\]"
_CUT_MARKER = re.compile(_CUT)
_ELLIPSIS = re.compile(rf"{_CUT}|\[(?:\.\.\.|…)\]|\.{{3,}}|…")
_ESCAPE = re.compile(r"\\+(u[0-9a-fA-F]{4}|[nrt])?")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_TYPOGRAPHY = str.maketrans("‘’“”\u2010\u2011", "''\"\"--")
_NOT_ALNUM = re.compile(r"[\W_]+")


def _unescape(match: re.Match[str]) -> str:
    code = match[1]
    return "" if code is None else chr(int(code[1:], 16)) if code[0] == "u" else "\n"


def _plain(text: str) -> str:
    """Without JSON escaping, however often it was applied, and without what a reader does not see."""
    if "\\" in text:
        text = _ESCAPE.sub(_unescape, text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    return text if text.isascii() else normalize("NFC", text).translate(_TYPOGRAPHY)


def _squeeze(text: str) -> str:
    return "".join(_plain(text).split())


def _joins(pair: str) -> bool:
    return len(pair) == 2 and pair.isalnum() and max(pair) < _UNSPACED


def _is_substantial(fragment: str) -> bool:
    core = _NOT_ALNUM.sub("", fragment[:200])
    return len(core.encode()) >= _SHORTEST or (len(core) > 1 and core.isdigit())


def _is_mark(quote: str) -> bool:
    """Such as `***`, `<<` or `P.S.`: more than one character, and at least half of them not letters or digits."""
    return len(quote) > 1 and 2 * len(_NOT_ALNUM.sub("", quote)) <= len(quote) and not _ELLIPSIS.fullmatch(quote)


class _Text:
    """Text to search. Matches ignore whitespace, but "0 failed" is not in "10 failed", nor "valid" in "invalid"."""

    def __init__(self, text: str) -> None:
        self.raw = _CUT_MARKER.sub(_WALL, text) if "[..." in text else text

    @cached_property
    def _words(self) -> list[str]:
        return _plain(self.raw).split()

    @cached_property
    def _squeezed(self) -> str:
        return "".join(self._words)

    @cached_property
    def _gaps(self) -> set[int]:
        return set(accumulate(map(len, self._words)))

    def has_verbatim(self, quote: str) -> bool:
        start = self.raw.find(quote)
        if start < 0:
            return False
        return not any(_joins(self.raw[at - 1 : at + 1]) for at in (start, start + len(quote)))

    def has_line(self, squeezed: str) -> bool:
        if squeezed == self._squeezed:
            return True
        return (
            squeezed in self._squeezed
            and bool(_NOT_ALNUM.sub("", squeezed))
            and any(squeezed == "".join(line.split()) for line in _plain(self.raw).splitlines())
        )

    def end_of(self, squeezed: str, start: int = 0) -> int:
        """Where the first match from `start` on ends, or -1."""
        may_trail_off = len(squeezed) >= _TELLING and not squeezed[-1].isdigit()
        while (start := self._squeezed.find(squeezed, start)) >= 0:
            end = start + len(squeezed)
            if self._is_edge(start) and (may_trail_off or self._is_edge(end)):
                return end
            start += 1
        return -1

    def has_in_order(self, fragments: Iterable[str]) -> bool:
        at = 0
        return all((at := self.end_of(fragment, at)) >= 0 for fragment in fragments)

    def has(self, fragments: Sequence[str]) -> bool:
        # Scraps between ellipses could be made to spell anything, so each has to mean something alone.
        worded = [each for each in fragments if _NOT_ALNUM.sub("", each)] or fragments
        return self.has_in_order(fragments) and all(_is_substantial(each) or self.has_line(each) for each in worded)

    def _is_edge(self, at: int) -> bool:
        return not _joins(self._squeezed[at - 1 : at + 1]) or at in self._gaps


class Quotable:
    """Exhibits in which to look for quotes. The first that holds a quote is its source.

    `marks_count` accepts a quote of punctuation alone, which is all there is to quote of a separator or a bullet.
    """

    def __init__(self, exhibits: Iterable[Exhibit], *, marks_count: bool = False) -> None:
        self._marks_count = marks_count
        self._texts = [(exhibit, _Text(exhibit.body)) for exhibit in exhibits]

    def find(self, quote: str) -> Exhibit | None:
        found = self._find(quote)
        # An error often repeats the name or the arguments of its call, and those are the agent's own words.
        if (
            found
            and found.call
            and found.call.get("is_error")
            and _squeeze(quote) in _squeeze(found.label + found.arguments)
        ):
            return Quotable(each for each, _ in self._texts if not (each.call and each.call.get("is_error"))).find(
                quote
            )
        return found

    def _find(self, quote: str) -> Exhibit | None:
        quote = quote.replace(_WALL, "").strip()
        if not self._texts or not quote:
            return None
        if _is_substantial(quote) or (self._marks_count and _is_mark(quote)):
            for exhibit, text in self._texts:
                if text.has_verbatim(quote):
                    return exhibit
        if found := self._holding([_squeeze(quote)]):
            return found
        if len(quote) > 2 and quote[0] + quote[-1] in ('""', "''", "``", "“”"):
            quote = quote[1:-1]
        fragments = [each for each in map(_squeeze, _ELLIPSIS.split(quote)) if each]
        return self._holding(fragments) or self._after_arguments(fragments) or self._scattered(fragments)

    def _holding(self, fragments: Sequence[str]) -> Exhibit | None:
        if not fragments or not all(fragments):
            return None
        return next((exhibit for exhibit, text in self._texts if text.has(fragments)), None)

    def _after_arguments(self, fragments: Sequence[str]) -> Exhibit | None:
        """A call's arguments, then its own result. The result is the proof; the arguments say which call is meant."""
        if len(fragments) < 2:
            return None
        for exhibit, text in self._texts:
            if text.has(fragments[-1:]) and _Text(f"{exhibit.label} {exhibit.arguments}").has_in_order(fragments[:-1]):
                return exhibit
        return None

    def _scattered(self, fragments: Sequence[str]) -> Exhibit | None:
        """Long fragments from several exhibits are as good as several quotes."""
        if len(fragments) < 2 or any(len(each) < _TELLING for each in fragments):
            return None
        found = [self._holding([each]) for each in fragments]
        return found[-1] if all(found) else None
