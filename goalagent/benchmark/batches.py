"""Judging through a provider's batch API: the requests out, and the replies back in."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from goalagent.base.errors import EvaluationError, InvalidValueError
from goalagent.base.text import as_reason, keep_environment_secrets, one_line, scrub
from goalagent.base.usage import NO_USAGE
from goalagent.base.values import Json
from goalagent.benchmark.cases import Case, Cases, CasesLike, fingerprint, load_cases
from goalagent.benchmark.files import PathLike, Scratch, read_records
from goalagent.benchmark.judges import judge_name, pure_judge, without_key
from goalagent.benchmark.results import Results
from goalagent.benchmark.spending import Prices, check_prices, price_of
from goalagent.goal.judge import Hearing, Judge
from goalagent.models.batch import batch_line, parse_batch_line
from goalagent.models.messages import AssistantMessage, Reply
from goalagent.models.model import ModelError, Price, Profile

_MOST_NAMED = 10
_NEVER_RAN = ("expired", "canceled", "batch_expired", "batch_cancelled")
# A later line replaces an earlier one of a lower rank, as when failed requests were sent again.
_SKIPPED, _FAILED, _ANSWERED = range(3)


def export_requests(
    cases: CasesLike, judge: str, *, prompt: str | None = None, plain: bool = False, limit: int | None = None
) -> Iterator[dict[str, Json]]:
    """The lines of a batch file that asks the hosted model `judge` what a live run would. Needs no key or labels."""
    keep_environment_secrets()
    model = without_key(judge)
    asker = pure_judge(model.profile, prompt, plain)
    lines = Scratch("CREATE TABLE lines (id TEXT UNIQUE, line TEXT)")
    for id, _, hearing in _hearings(load_cases(cases, limit=limit), asker):
        lines.execute("INSERT INTO lines VALUES (?, ?)", (id, json.dumps(batch_line(model, id, hearing.request))))
    return (json.loads(line) for (line,) in lines.execute("SELECT line FROM lines ORDER BY id"))


def _hearings(cases: Cases, asker: Judge) -> Iterator[tuple[str, Case, Hearing]]:
    """An id digests what the judge is shown, so it tells nothing more, and fits no reply to other evidence."""
    seen = Scratch("CREATE TABLE seen (digest TEXT PRIMARY KEY, copies INTEGER) WITHOUT ROWID")
    for case in cases:
        hearing = asker.hear(case.evaluation)
        request = hearing.request
        digest = fingerprint([[getattr(message, "text", "") for message in request.messages], request.schema])
        (copies,) = seen.execute("SELECT copies FROM seen WHERE digest = ?", (digest,)).fetchone() or (0,)
        seen.execute("REPLACE INTO seen VALUES (?, ?)", (digest, copies + 1))
        yield f"case-{digest}-{copies + 1}" if copies else f"case-{digest}", case, hearing


def score_replies(
    cases: CasesLike,
    replies: PathLike | Iterable[PathLike],
    *,
    judge: str | None = None,
    prompt: str | None = None,
    plain: bool = False,
    limit: int | None = None,
    price: Prices = None,
    name: str | None = None,
) -> Results:
    """Verify a batch's output, or `{"custom_id", "text"}` lines, as a live run would. Give the options of the export.

    A request that failed has no verdict. A case with no reply is unjudged, and `notes` names it, and any unknown id.
    Raises `InvalidValueError` for a bad line, two replies to one case, or no usable reply at all.
    """
    keep_environment_secrets()
    loaded = load_cases(cases, limit=limit)
    loaded.require_labels()
    model = without_key(judge) if judge else None
    check_prices(price, model.name if model else None)
    if not model and not isinstance(price, Price | None):
        raise InvalidValueError("a price for a named model needs the judge to be named too")
    asker = pure_judge(model.profile if model else Profile(), prompt, plain)
    paths = [replies] if isinstance(replies, str | os.PathLike) else list(replies)
    inbox = _Inbox(paths)
    results = Results(as_reason(name or judge_name(model.name if model else "batch", prompt, plain)), len(loaded))
    rate, answered = price_of(price, model.name if model else ""), 0
    missing: list[str] = []
    for id, case, hearing in _hearings(loaded, asker):
        reply = inbox.take(id)
        if reply is None:
            if len(missing) < _MOST_NAMED:
                missing.append(f"{id} ({one_line(case.id, 60)})")
        elif isinstance(reply, ModelError):
            results.record(case, str(reply), NO_USAGE)
        else:
            answered += 1
            usage = reply.usage and replace(reply.usage, cost=rate.cost(reply.usage) if rate else None)
            try:
                results.record(case, hearing.verdict(reply), usage)
            except EvaluationError as error:
                results.record(case, str(error), usage)
    unknown = inbox.untaken()
    if not answered:
        cause = next((f"every request failed: {row.reason}" for row in results), None) or (
            f"these ids are unknown: {unknown}. Give the cases, --judge, --prompt and --plain of the export"
            if unknown
            else "no request was run"
        )
        raise InvalidValueError(f"no reply can be scored; {cause}")
    if missing:
        results.stopped = "error"
        results.notes.append(f"replies are missing for {_listed(missing, results.unjudged)}")
    if unknown:
        results.notes.append(f"replies with unknown ids were ignored: {unknown}")
    return results


class _Inbox:
    def __init__(self, paths: list[PathLike]) -> None:
        self._db = Scratch("CREATE TABLE replies (id TEXT UNIQUE, rank INTEGER, place TEXT, line TEXT)")
        duplicates, count = [], 0
        for path in paths:
            for place, line in read_records(path):
                try:
                    id, reply = _read_line(line)
                except InvalidValueError as error:
                    raise InvalidValueError(f"{place}: {error}") from None
                rank = _ANSWERED if isinstance(reply, Reply) else _SKIPPED if _never_ran(line) else _FAILED
                known = self._db.execute("SELECT rank, place FROM replies WHERE id = ?", (id,)).fetchone()
                if known is None or known[0] < rank:
                    self._db.execute(
                        "REPLACE INTO replies VALUES (?, ?, ?, ?)", (id, rank, scrub(place), json.dumps(line))
                    )
                elif rank == _ANSWERED and (count := count + 1) <= _MOST_NAMED:
                    duplicates.append(f"{one_line(id, 80)} ({known[1]} and {place})")
        if duplicates:
            raise InvalidValueError(f"keep one reply for each of these duplicate ids: {_listed(duplicates, count)}")

    def take(self, id: str) -> Reply | ModelError | None:
        found = self._db.execute("SELECT rank, line FROM replies WHERE id = ?", (id,)).fetchone()
        self._db.execute("DELETE FROM replies WHERE id = ?", (id,))
        return _read_line(json.loads(found[1]))[1] if found and found[0] != _SKIPPED else None

    def untaken(self) -> str:
        (count,) = self._db.execute("SELECT count(*) FROM replies").fetchone()
        rows = islice(self._db.execute("SELECT id FROM replies ORDER BY id"), _MOST_NAMED)
        return _listed([one_line(id, 80) for (id,) in rows], count)


def _read_line(line: Json) -> tuple[str, Reply | ModelError]:
    if isinstance(line, dict) and isinstance(line.get("custom_id"), str) and "text" in line:
        text = line["text"] if isinstance(line["text"], str) else json.dumps(line["text"])
        return scrub(line["custom_id"].strip()), Reply(AssistantMessage(text))
    id, reply = parse_batch_line(line)
    return scrub(id.strip()), reply


def _never_ran(line: dict[str, Json]) -> bool:
    parts = (part for part in (line.get("result"), line.get("error")) if isinstance(part, dict))
    return any(part.get("type") in _NEVER_RAN or part.get("code") in _NEVER_RAN for part in parts)


def _listed(named: list[str], count: int) -> str:
    return ", ".join(named) + (f" and {count - len(named):,} more" if count > len(named) else "")
