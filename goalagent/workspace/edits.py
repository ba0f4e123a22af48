"""Who changed which file of a workspace: a SQLite file beside its snapshots, used under their lock.

- `edits`: each run's changes to each file, oldest first.
- `watchers`: the runs that compare the workspace with their last look at it, and how far each has read `events`.
- `seen`: how that last look differed from the run's first snapshot.
- `surveys`: the folders too large to copy, as that look found them.
- `events`: what other runs must know of. A write whose author is certain or, with no path, the end of a call.
- `reports`: the protected files that a run's checks wrote before the agent had done anything.
- `alarms`: each change to a protected file that a run has met, even one that has been undone since.
"""

import json
import os
import sqlite3
from collections.abc import Iterable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Literal, NamedTuple

from dulwich.objects import ObjectID

from goalagent.workspace.links import Witnesses
from goalagent.workspace.objects import LISTED, NOT_COPIED, Entry

_SCHEMA = """
BEGIN;
CREATE TABLE IF NOT EXISTS edits (run, path, place, old, new, author, hidden, PRIMARY KEY (run, path, place));
CREATE INDEX IF NOT EXISTS edits_by_content ON edits (path, new);
CREATE TABLE IF NOT EXISTS watchers (run PRIMARY KEY, position, process);
CREATE TABLE IF NOT EXISTS seen (run, path, new, PRIMARY KEY (run, path));
CREATE TABLE IF NOT EXISTS surveys (run, path, new, witnesses, PRIMARY KEY (run, path));
CREATE TABLE IF NOT EXISTS events (position INTEGER PRIMARY KEY AUTOINCREMENT, run, path, old, new);
CREATE TABLE IF NOT EXISTS reports (run, path, PRIMARY KEY (run, path));
CREATE TABLE IF NOT EXISTS alarms (run, path);
COMMIT;
"""


class Author(StrEnum):
    AGENT = "agent"
    SHARED = "shared"
    """The agent's call, or another run's that was under way too."""
    CHECK = "check"
    OUTPUT = "output"
    """A check, in a file that is the checks' own, such as a report."""
    UNKNOWN = "unknown"


class Edit(NamedTuple):
    """`None` is no file. The content of a `hidden` edit is never shown."""

    old: Entry | None
    new: Entry | None
    author: Author = Author.AGENT
    hidden: bool = False


class Edits:
    def __init__(self, folder: Path) -> None:
        self._db = sqlite3.connect(folder / "edits.db")
        self._db.executescript(_SCHEMA)

    def commit(self) -> None:
        self._db.commit()

    def close(self) -> None:
        self._db.close()

    def of(self, run: str, path: str | None = None) -> dict[str, list[Edit]]:
        """A run's edits by path: all, or those of one path."""
        where, given = ("", ()) if path is None else ("AND path = ?", (os.fsencode(path),))
        query = f"SELECT path, old, new, author, hidden FROM edits WHERE run = ? {where} ORDER BY path, place"
        found: dict[str, list[Edit]] = {}
        for name, old, new, author, hidden in self._db.execute(query, (run, *given)):
            found.setdefault(os.fsdecode(name), []).append(Edit(_entry(old), _entry(new), Author(author), bool(hidden)))
        return found

    def add(self, run: str, path: str, edit: Edit) -> None:
        """One author's edits in a row become one, and those that have been undone are dropped."""
        edits = self.of(run, path).get(path, [])
        if edits and edits[-1].new != edit.old:
            edits = edits[: next((place for place, each in enumerate(edits) if each.old == edit.old), None)]
        if edits and (edits[-1].new, edits[-1].author) == (edit.old, edit.author):
            last = edits.pop()
            edit = edit._replace(old=last.old, hidden=last.hidden or edit.hidden)
        self.replace(run, path, edits if edit.old == edit.new else [*edits, edit])

    def replace(self, run: str, path: str, edits: Iterable[Edit]) -> None:
        key = run, os.fsencode(path)
        self._db.execute("DELETE FROM edits WHERE run = ? AND path = ?", key)
        rows = ((*key, place, _text(e.old), _text(e.new), e.author.value, e.hidden) for place, e in enumerate(edits))
        self._db.executemany("INSERT INTO edits VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def announce(self, run: str, path: str = "", old: Entry | None = None, new: Entry | None = None) -> None:
        self._db.execute(
            "INSERT INTO events (run, path, old, new) SELECT ?, ?, ?, ? "
            "WHERE EXISTS (SELECT 1 FROM watchers WHERE run != ?)",
            (run, os.fsencode(path), _text(old), _text(new), run),
        )

    def news(self, run: str) -> dict[str, list[Edit]]:
        """The events of other runs since this one last asked, by path. From now on it is a watcher."""
        (last,) = self._db.execute("SELECT coalesce(max(position), 0) FROM events").fetchone()
        self._db.execute("INSERT OR IGNORE INTO watchers VALUES (?, ?, '')", (run, last))
        found: dict[str, list[Edit]] = {}
        for path, old, new in self._db.execute(
            "SELECT path, old, new FROM events "
            "WHERE run != ? AND position > (SELECT position FROM watchers WHERE run = ?) ORDER BY position",
            (run, run),
        ):
            found.setdefault(os.fsdecode(path), []).append(Edit(_entry(old), _entry(new)))
        self._db.execute("UPDATE watchers SET position = ? WHERE run = ? AND position < ?", (last, run, last))
        return found

    def is_work_of_another(self, run: str, path: str, new: Entry | None) -> bool:
        query = "SELECT 1 FROM edits WHERE run != ? AND path = ? AND new = ? AND author IN ('agent', 'shared', 'check')"
        return bool(self._db.execute(query, (run, os.fsencode(path), _text(new))).fetchone())

    def caller(self, run: str) -> str | None:
        """The process that made a watcher's latest call of a tool, or "". `None` for a run that is no watcher."""
        row = self._db.execute("SELECT process FROM watchers WHERE run = ?", (run,)).fetchone()
        return row[0] if row else None

    def set_caller(self, run: str, process: str) -> None:
        self._db.execute("UPDATE watchers SET process = ? WHERE run = ? AND process != ?", (process, run, process))

    def seen(self, run: str) -> dict[str, Entry | None]:
        rows = self._db.execute("SELECT path, new FROM seen WHERE run = ?", (run,))
        return {os.fsdecode(path): _entry(new) for path, new in rows}

    def see(self, run: str, files: Mapping[str, Entry | None]) -> None:
        rows = ((run, os.fsencode(path), _text(entry)) for path, entry in files.items())
        self._db.executemany("INSERT OR REPLACE INTO seen VALUES (?, ?, ?)", rows)

    def surveys(self, run: str) -> dict[str, tuple[Entry | None, Witnesses]]:
        rows = self._db.execute("SELECT path, new, witnesses FROM surveys WHERE run = ?", (run,))
        return {os.fsdecode(path): (_entry(new), json.loads(witnesses)) for path, new, witnesses in rows}

    def set_survey(self, run: str, path: str, entry: Entry | None, witnesses: Witnesses) -> None:
        row = run, os.fsencode(path), _text(entry), json.dumps(witnesses)
        self._db.execute("INSERT OR REPLACE INTO surveys VALUES (?, ?, ?, ?)", row)

    def bulk(self) -> tuple[set[Entry], set[tuple[str, Entry, Entry | None]]]:
        """Of all runs: the bulk that they have in view, and each change that they made to some."""
        modes = f"('{NOT_COPIED:o}', '{LISTED:o}')"
        seen = self._db.execute(f"SELECT new FROM seen JOIN watchers USING (run) WHERE substr(new, 41) IN {modes}")
        edits = self._db.execute(f"SELECT path, old, new FROM edits WHERE substr(old, 41) IN {modes}")
        changes = {(os.fsdecode(path), entry, _entry(new)) for path, old, new in edits if (entry := _entry(old))}
        return {entry for (text,) in seen if (entry := _entry(text))}, changes

    def note(self, table: Literal["reports", "alarms"], run: str, path: str) -> None:
        self._db.execute(f"INSERT OR IGNORE INTO {table} VALUES (?, ?)", (run, os.fsencode(path)))

    def noted(self, table: Literal["reports", "alarms"], run: str) -> list[str]:
        rows = self._db.execute(f"SELECT path FROM {table} WHERE run = ? ORDER BY rowid", (run,))
        return [os.fsdecode(path) for (path,) in rows]

    def stop_watching(self, run: str) -> None:
        for table in ("watchers", "seen", "surveys"):
            self._db.execute(f"DELETE FROM {table} WHERE run = ?", (run,))
        self._db.execute("DELETE FROM events WHERE position <= (SELECT coalesce(min(position), 1e18) FROM watchers)")

    def forget(self, run: str) -> None:
        self.stop_watching(run)
        for table in ("edits", "reports", "alarms"):
            self._db.execute(f"DELETE FROM {table} WHERE run = ?", (run,))

    def contents(self) -> set[ObjectID]:
        """All the content that is referred to."""
        rows = self._db.execute(
            "SELECT old FROM edits UNION SELECT new FROM edits UNION SELECT new FROM seen "
            "UNION SELECT old FROM events UNION SELECT new FROM events UNION SELECT new FROM surveys"
        )
        return {entry[1] for (text,) in rows if (entry := _entry(text))}


def _text(entry: Entry | None) -> str:
    return f"{entry[1].decode()}{entry[0]:o}" if entry else ""


def _entry(text: str) -> Entry | None:
    return (int(text[40:], 8), ObjectID(text[:40].encode())) if text else None
