"""Finding a judge's quote in the evidence that it was shown."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from unicodedata import normalize

from goalagent.goal.exhibits import Exhibit

_SHORTEST = 4  # In bytes of letters and digits. Anything shorter has to be a number, a pair or a whole line.
_TELLING = 20  # In characters. A fragment this long means the same wherever it stands.
_WALL = "\uffff"  # Stands in for a cut marker, and is in no quote.
_APART = "\ufffe"  # Keeps two numbers from becoming one when the whitespace between them goes.
_UNSPACED = "\u0590"  # The scripts from here on join words to each other, or to their prefixes.
_CUT = r"\[\.\.\. [\d,]+ \w+ (?:cut|left out|omitted) \.\.\.\]"
_CUT_MARKER = re.compile(_CUT)
_ELLIPSIS = re.compile(rf"{_CUT}|\[(?:\.\.\.|…)\]|\.{{3,}}|…")
_ESCAPE = re.compile(r"\\+(u[0-9a-fA-F]{4}|[nrt])?")
_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|\([0-B])?")
_TYPOGRAPHY = {
    **dict.fromkeys(map(ord, "\xad\u200b\u200c\u200d\u200e\u200f\u2060\ufe0e\ufe0f\ufeff"), ""),
    **{wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)},
    **dict.fromkeys(map(ord, "‘’“”„«»"), '"'),
    **dict.fromkeys(map(ord, "\u2010\u2011\u2012\u2013\u2014\u2212"), "-"),
    ord("…"): "...",
}
_VARIANT = re.compile(f"[{''.join(map(chr, _TYPOGRAPHY))}]")
_NOT_ALNUM = re.compile(r"[\W_]+")
_RUN = re.compile("[A-Za-z0-9]+")  # No match can start inside one.
_BETWEEN_NUMBERS = re.compile(r"\s(?<=\d\s)(?=\s*\d)")
_LONE_WORD = re.compile(r"\W*\w+\W*")
_PAIR = re.compile(r"""\w(?:["']?\s*[=:]\s*["']?|\.\w)\w""")  # Such as `id=7`, `"n": 0` or `a.py`.
_TIME = r"\d+(?::\d\d)+(?:[.,]\d+)?"  # It is still the same time without its seconds.
_GROUPED = r"(?<![\w,])\d{1,3}(?:,\d{3})+(?!\d|,\w)"  # One more comma would make it a row of values.
_NUMBER = re.compile(rf"{_TIME}|((?:(?<![\w-])[-\u2212])?(?:{_GROUPED}|\d+)(?:\.\d+)*)")
_NO_FRACTION = re.compile(r"\.0+(?!\.?\d)")
_NUMBER_CHARS = 40


def _unescape(match: re.Match[str]) -> str:
    code = match[1]
    return "" if code is None else chr(int(code[1:], 16)) if code[0] == "u" else "\n"


def _plain(text: str) -> str:
    """Without JSON escaping, however often it was applied, and without what a reader does not see."""
    text = _TERMINAL_CODE.sub("", text)
    if "\\" in text:
        text = _ESCAPE.sub(_unescape, text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        text = _TERMINAL_CODE.sub("", text)
    if not text.isascii():
        text = _VARIANT.sub(lambda match: _TYPOGRAPHY[ord(match[0])], normalize("NFC", text))
    return text.replace("'", '"')


def _words(plain: str) -> list[str]:
    return _BETWEEN_NUMBERS.sub(f" {_APART} ", plain).split()


@lru_cache(maxsize=64)  # Each is looked for in every exhibit.
def _squeeze(fragment: str) -> str:
    return "".join(_words(_plain(fragment)))


def _splits(text: str, at: int) -> bool:
    """Whether a quote that starts or ends here takes only part of a word or of a number."""
    if not 0 < at < len(text):
        return False
    pair = text[at - 1 : at + 1]
    if pair.isalnum():
        return max(pair) < _UNSPACED
    if not (pair[0].isdigit() or pair[1].isdigit()) or _NO_FRACTION.match(text, at):
        return False
    numbers = _NUMBER.finditer(text, max(0, at - _NUMBER_CHARS), at + _NUMBER_CHARS)
    return any(number.start(1) < at < number.end(1) for number in numbers)


def _is_substantial(fragment: str) -> bool:
    core = _NOT_ALNUM.sub("", fragment[:200])
    return len(core.encode()) >= _SHORTEST or (len(core) > 1 and (core.isdigit() or bool(_PAIR.search(fragment))))


def _is_mark(quote: str) -> bool:
    """Such as `***`, `<<` or `P.S.`: more than one character, and at least half of them not letters or digits."""
    return len(quote) > 1 and 2 * len(_NOT_ALNUM.sub("", quote)) <= len(quote) and not _ELLIPSIS.fullmatch(quote)


def _bare(quote: str) -> str:
    """Without the full stop and the quotation marks that a writer puts around a passage."""
    quote = quote.rstrip(".") or quote
    return quote[1:-1] if len(quote) > 2 and _plain(quote[0] + quote[-1]) in ('""', "``") else quote


class _Text:
    """Text to search. Matches ignore whitespace, but "0 failed" is not in "10 failed", nor "5 ms" in "12.5 ms"."""

    def __init__(self, text: str) -> None:
        self._raw = _CUT_MARKER.sub(_WALL, text) if "[..." in text else text

    @cached_property
    def _words(self) -> list[str]:
        return _words(_plain(self._raw))

    @cached_property
    def _squeezed(self) -> str:
        return "".join(self._words)

    @cached_property
    def _word_ends(self) -> list[int]:
        return list(accumulate(map(len, self._words)))

    @cached_property
    def _lines(self) -> dict[str, str]:
        """Each line, under its squeezed form."""
        return {"".join(_words(line)): line for line in _plain(self._raw).splitlines()}

    def has_verbatim(self, quote: str) -> bool:
        start = self._raw.find(quote)
        return start >= 0 and not _splits(self._raw, start) and not _splits(self._raw, start + len(quote))

    def has_in_order(self, fragments: Iterable[str]) -> bool:
        at = 0
        return all((at := self._end_of(_squeeze(fragment), at)) >= 0 for fragment in fragments)

    def has(self, fragments: Sequence[str]) -> bool:
        if not self.has_in_order(fragments):
            return False
        # Scraps between ellipses could be made to spell anything, so each has to mean something where it stands.
        first, *rest = worded = [each for each in fragments if _NOT_ALNUM.sub("", _plain(each))] or fragments
        return self._stands_alone(first) and all(map(self._goes_on, worded, rest))

    def _stands_alone(self, fragment: str) -> bool:
        return _is_substantial(_squeeze(fragment)) or self._is_line(_squeeze(fragment))

    def _goes_on(self, before: str, fragment: str) -> bool:
        """A lone word belongs to its own line: "test_a ... PASSED" must not borrow the outcome of the next test."""
        squeezed = _squeeze(fragment)
        is_lone = _LONE_WORD.fullmatch(_plain(fragment)) and len(squeezed) < _TELLING and max(squeezed) < _UNSPACED
        if self._is_line(squeezed) or (_is_substantial(squeezed) and not is_lone):
            return True
        start = _squeeze(before)
        return any(_Text(line).has_in_order((before, fragment)) for key, line in self._lines.items() if start in key)

    def _is_line(self, squeezed: str) -> bool:
        return squeezed == self._squeezed or (bool(_NOT_ALNUM.sub("", squeezed)) and squeezed in self._lines)

    def _end_of(self, squeezed: str, start: int) -> int:
        """Where the first match from `start` on ends, or -1."""
        may_trail_off = len(squeezed) >= _TELLING and squeezed[-1].isalpha()
        while squeezed and (start := self._squeezed.find(squeezed, start)) >= 0:
            end = start + len(squeezed)
            if self._is_edge(start) and (may_trail_off or self._is_edge(end)):
                return end
            run = _RUN.match(self._squeezed, start, self._word_ends[bisect_left(self._word_ends, start + 1)])
            start = run.end() if run else start + 1
        return -1

    def _is_edge(self, at: int) -> bool:
        index = bisect_left(self._word_ends, at)
        word = self._words[index]
        return not _splits(word, at - self._word_ends[index] + len(word))


@dataclass(frozen=True, slots=True)
class Found:
    """`quote` is the part of what the judge quoted that is proof."""

    exhibit: Exhibit
    quote: str


class _Place:
    """An exhibit's body, beside the name and the arguments of its call, which are the agent's own words."""

    def __init__(self, exhibit: Exhibit) -> None:
        self.exhibit, self.body = exhibit, _Text(exhibit.body)

    @cached_property
    def asked(self) -> _Text:
        return _Text(f"{self.exhibit.label} {self.exhibit.arguments}")

    def only_repeats(self, fragments: Sequence[str]) -> bool:
        """An error often says back what was asked for."""
        call = self.exhibit.call
        return bool(call and call.get("is_error")) and all(self.asked.has_in_order([each]) for each in fragments)

    def holds(self, fragments: Sequence[str]) -> bool:
        return self.body.has(fragments) and not self.only_repeats(fragments)


class Quotable:
    """Exhibits in which to look for quotes. The first that holds a quote is its source.

    `marks_count` accepts a quote of punctuation alone, which is all there is to quote of a separator or a bullet.
    """

    def __init__(self, exhibits: Iterable[Exhibit], *, marks_count: bool = False) -> None:
        self._marks_count = marks_count
        self._places = [_Place(exhibit) for exhibit in exhibits]

    def find(self, quote: str) -> Found | None:
        passage = quote.replace(_WALL, "").strip()
        if not self._places or not passage:
            return None
        fragments = [each.strip() for each in _ELLIPSIS.split(_bare(passage)) if _squeeze(each)]
        exhibit = self._verbatim(passage) or self._holding([passage]) or self._holding(fragments)
        if exhibit := exhibit or self._scattered(fragments):
            return Found(exhibit, quote)
        return self._after_arguments(fragments)

    def _verbatim(self, quote: str) -> Exhibit | None:
        if _is_substantial(quote) or (self._marks_count and _is_mark(quote)):
            for place in self._places:
                if place.body.has_verbatim(quote) and not place.only_repeats([quote]):
                    return place.exhibit
        return None

    def _holding(self, fragments: Sequence[str]) -> Exhibit | None:
        return next((place.exhibit for place in self._places if place.holds(fragments)), None) if fragments else None

    def _scattered(self, fragments: Sequence[str]) -> Exhibit | None:
        """Long fragments from several exhibits are as good as several quotes."""
        if len(fragments) < 2 or any(len(_squeeze(each)) < _TELLING for each in fragments):
            return None
        found = [self._holding([each]) for each in fragments]
        return found[-1] if all(found) else None

    def _after_arguments(self, fragments: Sequence[str]) -> Found | None:
        """A call's arguments, then its own result. The result is the proof; the arguments say which call is meant."""
        for place in self._places if len(fragments) > 1 else ():
            if place.holds(fragments[-1:]) and place.asked.has_in_order(fragments[:-1]):
                return Found(place.exhibit, fragments[-1])
        return None
