"""Labelled cases: reading them, checking them and putting them in an order that owes nothing to their labels."""

import json
import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import TypeAlias
from unicodedata import normalize

from goalagent.base.errors import InvalidValueError, TooLargeError
from goalagent.base.text import scrub
from goalagent.base.values import Json, check_count
from goalagent.benchmark.files import PathLike, Scratch, read_records
from goalagent.goal.state import check_condition
from goalagent.goal.verdicts import Evaluation, Outcome

_LABELS = tuple(outcome.value for outcome in (Outcome.COMPLETE, Outcome.CONTINUE, Outcome.BLOCKED))
_SCHEMA = """
CREATE TABLE cases (turn TEXT, source TEXT, id TEXT, place TEXT, grp TEXT, expected TEXT, question TEXT);
CREATE UNIQUE INDEX by_id ON cases (id, source);
CREATE INDEX by_turn ON cases (turn);
"""
_SELECT = "SELECT question, expected, id, source, grp FROM cases"


@dataclass(frozen=True, slots=True)
class Case:
    """A recorded run and its right verdict. Cases of one `group` are not independent."""

    condition: str
    evidence: Json
    expected: str | None
    id: str = ""
    source: str = ""
    group: str = ""

    @property
    def evaluation(self) -> Evaluation:
        """All that an evaluator is shown."""
        return Evaluation(self.condition, self.evidence)


def fingerprint(value: Json) -> str:
    return blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=12).hexdigest()


class Cases:
    """Checked cases, kept on disk. They come in a fixed shuffle of their groups, so any prefix is a fair sample."""

    def __init__(self) -> None:
        self._db = Scratch(_SCHEMA)

    def __len__(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM cases").fetchone()[0])

    def __iter__(self) -> Iterator[Case]:
        for question, *rest in self._db.execute(f"{_SELECT} ORDER BY turn"):
            condition, evidence = json.loads(question)
            yield Case(condition, evidence, *rest)

    def __repr__(self) -> str:
        return f"<{len(self):,} cases>"

    def require_labels(self) -> None:
        query = "SELECT place, count(*), min(rowid) FROM cases WHERE expected IS NULL"
        place, count, _ = self._db.execute(query).fetchone()
        if count:
            others = f" (nor have {count - 1:,} more)" if count > 1 else ""
            raise InvalidValueError(f"{place}: the case has no label{others}; set `expected` to complete or continue")

    def _add(self, place: str, record: Json, source: str, number: int) -> None:
        try:
            case = _read_case(record)
            question = json.dumps([case.condition, case.evidence])
        except (InvalidValueError, TooLargeError) as error:
            raise type(error)(f"{place}: {error}") from None
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidValueError(f"{place}: the evidence must be a plain JSON value: {error}") from None
        source, id = case.source or source, case.id or f"#{number}"
        # Copies of one case are no more independent than the cases of a group.
        group = case.group or fingerprint(json.loads(question))
        turn = fingerprint(group) + fingerprint(question)  # Files are often sorted by label, even within a group.
        try:
            row = (turn, source, id, scrub(place), group, case.expected, question)
            self._db.execute("INSERT INTO cases VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        except sqlite3.IntegrityError:
            (first,) = self._db.execute("SELECT place FROM cases WHERE id = ? AND source = ?", (id, source)).fetchone()
            raise InvalidValueError(f"{place}: the id {id!r:.100} is already used at {first}") from None

    def _keep(self, limit: int) -> None:
        self._db.execute(
            "DELETE FROM cases WHERE rowid NOT IN (SELECT rowid FROM cases ORDER BY turn LIMIT ?)", (limit,)
        )


CasesLike: TypeAlias = Cases | PathLike | Iterable[PathLike | Case | Mapping[str, Json]]


def load_cases(cases: CasesLike, *, limit: int | None = None) -> Cases:
    """Read files, folders of them, dicts or `Case`s. `limit` keeps a fixed sample, drawn group by group.

    Raises `InvalidValueError`, naming the file and line.
    """
    check_count(limit, "limit")
    if isinstance(cases, Cases) and limit is None:
        return cases
    loaded = Cases()
    paths: list[Path] = []
    given = [cases] if isinstance(cases, str | os.PathLike | Mapping | Case) else cases
    for number, each in enumerate(given, 1):
        if isinstance(each, str | os.PathLike):
            paths += case_files([each])
        else:
            loaded._add(f"case {number}", each, "cases", number)
    stems = Counter(path.stem for path in set(paths))
    for path in paths:
        source, number = scrub(path.stem if stems[path.stem] == 1 else str(path)), 0
        for number, (place, record) in enumerate(read_records(path), 1):
            loaded._add(place, record, source, number)
        if not number:
            raise InvalidValueError(f"{path} holds no cases")
    if not loaded:
        raise InvalidValueError("no cases were given")
    if limit:
        loaded._keep(limit)
    return loaded


def case_files(paths: Iterable[PathLike]) -> Iterator[Path]:
    """The paths, with each folder's JSON files in its place."""
    for path in map(Path, paths):
        found = sorted((*path.glob("[!.]*.jsonl"), *path.glob("[!.]*.json"))) if path.is_dir() else [path]
        if not found:
            raise InvalidValueError(f"the folder {path} holds no .jsonl or .json file")
        yield from found


def _read_case(record: Json) -> Case:
    if isinstance(record, Case):
        record = {name: getattr(record, name) for name in Case.__dataclass_fields__}
    if not isinstance(record, Mapping):
        raise InvalidValueError(f"a case is an object with condition, evidence and expected, not {record!r:.60}")
    if missing := [name for name in ("condition", "evidence") if name not in record]:
        raise InvalidValueError(f"the case has no `{missing[0]}`; its fields are {list(record)!r:.200}")
    names = (_name(record.get(field), field) for field in ("id", "source", "group"))
    return Case(check_condition(record["condition"]), record["evidence"], read_label(record.get("expected")), *names)


def read_label(value: Json) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str) or value.strip().lower() not in _LABELS:
        raise InvalidValueError(f"`expected` must be complete, continue or blocked, not {value!r:.60}")
    return value.strip().lower()


def _name(value: Json, field: str) -> str:
    if not isinstance(value, str | int | float | None):
        raise InvalidValueError(f"`{field}` must be text or a number, not {value!r:.60}")
    return "" if value is None else normalize("NFC", scrub(str(value).strip()))
