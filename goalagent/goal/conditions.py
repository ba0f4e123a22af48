"""What code can tell about a condition: the items that it lists, and whether it looks back."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from goalagent.goal.verdicts import Criterion

_ITEM = re.compile(r"[ \t]*(?:[-*+•]|\d{1,3}[.)]|\(\d{1,3}\))[ \t]+(?:\[[ xX]\][ \t]+)?(.*\w.*)")
_INLINE = re.compile(r"(?:^|\s)\(?(\d{1,2})\)\s")
_TAG = re.compile(r"\s*(?:\[(?:item )?(\d{1,4})\]|(?:item )?\(?(\d{1,4})[.):](?!\d))", re.IGNORECASE)
_WORD = re.compile(r"[^\W_]+")
_STEM = 6
_PAST = re.compile(
    r"\b(?:earlier(?! than)|so far|(?:previous|prior|last) (?:goal|task|turn|conversation|answer|attempt|time)"
    r"|(?:did|have) you|you (?:previously|already|just|did|found|made|ran|wrote|saw))\b",
    re.IGNORECASE,
)


def looks_back(condition: str) -> bool:
    """Whether the condition's own words refer to what was done before this goal."""
    return _PAST.search(condition) is not None


@lru_cache(maxsize=256)
def list_items(condition: str) -> tuple[str, ...]:
    """The items of a Markdown list outside code fences, or of "(1) ... (2) ..." in running text."""
    items: list[tuple[int, str]] = []
    fenced = False
    for line in condition.lstrip("\ufeff").splitlines():
        if line.lstrip().startswith(("```", "~~~")) and line.count("```") < 2:
            fenced = not fenced
        elif not fenced and (match := _ITEM.fullmatch(line)):
            depth = len(line) - len(line.lstrip())
            if items and items[-1][0] < depth and items[-1][1].endswith(":"):
                items.pop()  # It only heads the items below it.
            items.append((depth, match[1].strip()))
    if len(items) > 1:
        return tuple(text for _, text in items)
    pieces = _INLINE.split(condition)
    numbers = [int(number) for number in pieces[1::2]]
    if len(numbers) > 1 and numbers == list(range(1, len(numbers) + 1)):
        return tuple(piece.strip() for piece in pieces[2::2])
    return ()


def unaccounted(items: Sequence[str], criteria: Iterable[Criterion]) -> list[str]:
    """The items that have no criterion of their own.

    A criterion stands for one item: the one whose number it starts with, or else the one closest to it in words.
    """
    if not items:
        return []
    words = [_stems(item) for item in items]
    distinct = {}
    for criterion in criteria:
        tag = _TAG.match(criterion.requirement)
        number = int(tag[1] or tag[2]) - 1 if tag else -1
        said = _stems(criterion.requirement[tag.end() if tag else 0 :])
        if 0 <= number < len(items) and (said not in words or said == words[number]):
            distinct[said, number] = [number]
        else:  # A number on the very words of another item is a repeat of that item.
            scores = [len(said & each) / (len(said | each) or 1) for each in words]
            best = max(scores)
            distinct[said, -1] = [index for index, score in enumerate(scores) if score == best > 0]
    missing = dict(enumerate(items))
    for candidates in sorted(distinct.values(), key=len):
        missing.pop(next((index for index in candidates if index in missing), -1), None)
    # An item that is listed twice is one requirement.
    covered = {item for index, item in enumerate(items) if index not in missing}
    return [item for item in missing.values() if item not in covered]


def _stems(text: str) -> frozenset[str]:
    return frozenset(word[:_STEM] if word.isalpha() else word for word in _WORD.findall(text.casefold()))
