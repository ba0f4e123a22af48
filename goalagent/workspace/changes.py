"""What changed in a workspace, as values and as unified diffs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import Match, SequenceMatcher
from typing import Literal

_LINE = re.compile(r"[^\n]*\n|[^\n]+")


@dataclass(frozen=True, slots=True)
class Change:
    """A file that differs from a snapshot. `digest` stands for its present content and mode.

    `diff` is clipped, and empty for a hidden, binary or huge file, or when too many files changed.
    """

    path: str
    kind: Literal["added", "modified", "deleted"]
    protected: bool = False
    digest: str = ""
    diff: str = ""


@dataclass(frozen=True, slots=True)
class Restored:
    """What a restore did. Of `Workspace.restore`, restoring the snapshot `undo` undoes it.

    `skipped` are not as they were before: edited since, perhaps not the run's work, without a copy, or not writable.
    Of a run's restore, `earlier` names a folder with the versions that those had before, if there are any.
    """

    undo: str
    paths: tuple[str, ...]
    skipped: tuple[str, ...]
    earlier: str = ""


@dataclass(frozen=True, slots=True)
class PutBack:
    """The protected files that were `altered`, and those that are checks' `reports`. What was there is now in `kept`.

    `alarms` has a path for each time in the run that a protected file was found altered, whoever has undone that.
    """

    altered: Sequence[str] = ()
    reports: Sequence[str] = ()
    kept: str = ""
    alarms: Sequence[str] = ()


class _BoundedMatcher(SequenceMatcher[str]):
    """difflib can take minutes on a long file with many edits. Past a fixed effort, the diff gets coarser instead."""

    effort = 1_000_000

    def find_longest_match(self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None) -> Match:
        self.effort -= (ahi or alo) - alo
        return super().find_longest_match(alo, ahi, blo, bhi) if self.effort > 0 else Match(alo, blo, 0)


def unified_diff(path: str, before: bytes | None, after: bytes | None) -> str:
    """The difference between two versions of a text file, where `None` is no file."""
    old, new = (_LINE.findall((side or b"").decode(errors="backslashreplace")) for side in (before, after))
    end = "\t" * (" " in path) + "\n"  # Without the tab, `patch` takes a space for the end of the name.
    header = "--- /dev/null\n" if before is None else f"--- a/{path}{end}"
    header += "+++ /dev/null\n" if after is None else f"+++ b/{path}{end}"
    lines = _hunks(old, new)
    return header + "".join(line if line[-1] == "\n" else f"{line}\n\\ No newline at end of file\n" for line in lines)


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    for group in _BoundedMatcher(None, old, new).get_grouped_opcodes():
        yield f"@@ -{_span(group[0][1], group[-1][2])} +{_span(group[0][3], group[-1][4])} @@\n"
        for tag, old_start, old_end, new_start, new_end in group:
            yield from ((" " if tag == "equal" else "-") + line for line in old[old_start:old_end])
            if tag != "equal":
                yield from ("+" + line for line in new[new_start:new_end])


def _span(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + (end > start)},{end - start}"
