"""One run's changes to a workspace, told apart from those of the user, of its checks and of other runs.

A file tool's write is recorded as it is made. Any other call may write anywhere, so the run looks at the workspace
before and after it. What changes between calls is not the run's.
"""

import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from goalagent.base.errors import ToolError
from goalagent.base.home import home
from goalagent.workspace import calls
from goalagent.workspace.changes import Change, PutBack, Restored
from goalagent.workspace.edits import Author, Edit, Edits
from goalagent.workspace.files import explained
from goalagent.workspace.folder import Folder, in_a_line, shown
from goalagent.workspace.links import Links, is_bulk, still_hold
from goalagent.workspace.objects import NOT_COPIED, Entry, Files, Repository
from goalagent.workspace.scan import is_untracked
from goalagent.workspace.snapshots import (
    Snapshots,
    State,
    differing,
    folders_above,
    open_edits,
    open_repository,
    undo_key,
)

_SHARED = "changed while another run was at work here too, so this may not be this run's doing"
_OVERWRITTEN = "[The file has been changed again since, and not by the agent.]\n"
_STUCK = " (which failed: it is still altered)"
_IMPORT = secrets.token_hex(4)


@contextmanager
def open_authorship(folder: Folder, run: str) -> Iterator["Authorship"]:
    """For this thread alone. `run` is the token of the run's first snapshot."""
    with open_repository(folder.root) as repository, open_edits(repository) as edits:
        yield Authorship(folder, repository, edits, run)


class Authorship:
    def __init__(self, folder: Folder, repository: Repository, edits: Edits, run: str) -> None:
        self._folder, self._repository, self._edits, self._run = folder, repository, edits, run
        self._snapshots, self._links = Snapshots(folder, repository), Links(repository)

    def write(self, path: str, content: bytes, mode: int | None) -> None:
        """`Folder.write`, once what it replaces is safe."""
        if self._calls():
            self._look()
        old = self._snapshots.entry(path)
        if old and old[0] == NOT_COPIED:
            raise ToolError(f"{shown(path)} is too large to keep a copy of, so it cannot be replaced.")
        # A command's change to this file may be on record by its identity, and this one must join on to that.
        last = self._edits.of(self._run, path).get(path, [Edit(None, None)])[-1]
        joins = last.author is Author.AGENT and is_bulk(last.new) and self._links.intact(path, last.old)
        if joins and last.new == self._entries([path]).get(path):
            old = last.new

        def record(mode: int) -> None:
            new = mode, self._repository.add(content, ())
            self._edits.add(self._run, path, Edit(old, new))
            self._wrote(path, old, new)
            self._set_apart(path)
            self._repository.flush()
            self._edits.commit()

        with explained("write", shown(path)):
            self._folder.write(path, content, mode, record)

    def _set_apart(self, file: str) -> None:
        """Surveys now leave this file out. So must the record of a folder around it, or that would seem changed."""
        for path in folders_above(file):
            edits = self._edits.of(self._run, path).get(path, [])
            entries = [entry for each in edits for entry in (each.old, each.new)]
            if edits and (listings := self._links.without(path, entries, file)) and listings != entries:
                pairs = zip(edits, listings[::2], listings[1::2], strict=True)
                self._edits.replace(self._run, path, [e._replace(old=a, new=b) for e, a, b in pairs if a != b])
                if self._edits.seen(self._run).get(path) == entries[-1]:
                    self._edits.see(self._run, {path: listings[-1]})

    def begin_call(self, is_check: bool) -> calls.Heartbeat:
        if not self._has_company(is_check):
            now = self._look()
            if not is_check or self._by(Author.AGENT, Author.SHARED):  # Until then, a check runs only the user's code.
                self._link(now)
        if not is_check:
            self._edits.set_caller(self._run, _process())
        self._edits.commit()
        return calls.Heartbeat(self._repository.path, self._run, is_check)

    def end_call(self, heartbeat: calls.Heartbeat) -> None:
        if not self._has_company(heartbeat.is_check, heartbeat.file):
            self._look()
        self._close([heartbeat.file])

    def _has_company(self, is_check: bool, file: Path | None = None) -> bool:
        """Whether the run has other calls under way, all alive and of this kind. The last to end looks for them all."""
        others = [call for call in self._calls() if call.file != file]
        return bool(others) and all(call.until is None and call.is_check == is_check for call in others)

    def rest(self) -> PutBack:
        """Until the run's next call, nothing that changes is its doing."""
        put_back = self.put_back() if self._folder.protect or self._calls() else PutBack()
        self._close([call.file for call in self._calls()])
        self._edits.stop_watching(self._run)
        self._release()
        return put_back

    def changes(self) -> list[Change]:
        """The agent's changes that still stand."""
        now = self._look() if self._calls() else None
        made = self._by(Author.AGENT, Author.SHARED)
        if now is None:
            now = self._entries(made)
        made = {path: edits for path, edits in made.items() if now.get(path) != edits[0].old}
        changes = []
        for (path, edits), change in zip(made.items(), self._snapshots.described(made), strict=True):
            if any(each.author is Author.SHARED for each in edits):
                change = replace(change, diff=f"[The file {_SHARED}.]\n{change.diff}")
            elif now.get(path) != edits[-1].new:
                change = replace(change, diff=_OVERWRITTEN + change.diff)
            changes.append(change)
        return changes

    def diff(self) -> str:
        if self._calls():
            self._look()
        return "".join(
            self._snapshots.patch(path, each) if each.author is Author.AGENT else f"File {in_a_line(path)} {_SHARED}\n"
            for path, edits in self._by(Author.AGENT, Author.SHARED).items()
            for each in edits
        )

    def put_back(self) -> PutBack:
        """Undo what the run's calls did to protected files."""
        now, made = self._look(), self._edits.of(self._run)
        checking = any(call.is_check for call in self._calls())
        made = {path: known for path, edits in made.items() if (known := _since_unknown(edits))}
        due = {
            path: edits
            for path, edits in made.items()
            # A check of another goal may be about to read its report.
            if self._folder.protects(path) and not (checking and edits[-1].author is Author.OUTPUT)
        }
        alarms = [shown(path) for path in self._edits.noted("alarms", self._run)]
        if not due:
            return PutBack(alarms=alarms)
        # A file or link may now stand where a folder was, or a folder where a file was.
        above = {folder for path in due for folder in folders_above(path)}
        wanted = {
            path: edits[0].old
            for path, edits in made.items()
            if path in due or path in above or not due.keys().isdisjoint(folders_above(path))
        }
        (replaced := home() / "replaced").mkdir(exist_ok=True)
        kept = tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=replaced)
        self._links.keep(self._folder, present := {path: now[path] for path in wanted if path in now})
        self._snapshots.copy_out(present, kept)
        done = self._revert(wanted, now)
        self._links.copy_out({path: present[path] for path in done if path in present}, {}, kept)
        for path, reached in done.items():
            if reached == wanted[path]:
                self._edits.replace(self._run, path, [])
        reports = {path for path, edits in due.items() if all(each.author is Author.OUTPUT for each in edits)}
        stuck = {path for path in due if done.get(path, now.get(path)) != wanted[path]}
        altered = [shown(path) + _STUCK * (path in stuck) for path in due if path not in reports]
        return PutBack(altered, sorted(map(shown, reports)), kept, alarms)

    def restore(self, undo: bool) -> Restored | None:
        """Undo the agent's changes or, with `undo`, the last restore, if there is one."""
        if self._calls():
            self._look()
        undoing = undo_key(self._run)
        made = self._edits.of(undoing if undo else self._run)
        if undo and not made:
            return None
        made = {path: edits for path, edits in made.items() if any(e.author is not Author.OUTPUT for e in edits)}
        now = self._entries(made)
        first = {path: next(e.old for e in edits if e.author is not Author.OUTPUT) for path, edits in made.items()}
        wanted = {path: old for path, edits in made.items() if (old := _undone(edits, now.get(path))) != now.get(path)}
        last, done = self._edits.of(undoing), {}
        if wanted:
            self._keep_for_undo({path: [Edit(now.get(path), old)] for path, old in wanted.items()})
            done = self._revert(wanted, now)
            # Asking twice must not bury the restore that can be undone.
            self._keep_for_undo({path: [Edit(now.get(path), reached)] for path, reached in done.items()} or last)
        now = {path: entry for path in made if (entry := done.get(path, now.get(path)))}
        skipped = [path for path in made if now.get(path) != first[path]]
        shutil.rmtree(earlier := self._repository.path / "earlier" / self._run, ignore_errors=True)
        versions = {path: old for path in skipped if (old := first[path])}
        self._snapshots.copy_out(versions, str(earlier))
        self._links.copy_out(versions, now, str(earlier))
        self._release()
        paths = tuple(map(shown, sorted(done)))
        return Restored("", paths, tuple(map(shown, skipped)), str(earlier) if earlier.exists() else "")

    def _keep_for_undo(self, made: Mapping[str, list[Edit]]) -> None:
        self._edits.forget(undo_key(self._run))
        for path, edits in made.items():
            self._edits.replace(undo_key(self._run), path, edits)
        self._edits.commit()

    def _revert(self, wanted: Mapping[str, Entry | None], now: Files) -> dict[str, Entry | None]:
        """What has become of each path that this changed. Only bulk can be other than as wanted."""
        start, folder, links = self._snapshots.load(self._run), self._folder, self._links
        bulk = {path: old for path, old in wanted.items() if is_bulk(old) or is_bulk(now.get(path))}
        plain = {path: old for path, old in wanted.items() if path not in bulk}
        copied = {path: entry for path in wanted if (entry := now.get(path)) and not is_bulk(entry)}
        links.keep(folder, {path: now[path] for path in bulk if path in now})
        for path, old in bulk.items():
            if links.clear(folder, path, now.get(path), old) and (path in copied or not is_bulk(old)):
                plain[path] = None if is_bulk(old) else old
        with self._snapshots.keeping_private(start):
            done = {path: plain[path] for path in self._snapshots.revert(plain, copied, start) if path not in bulk}
            for path, old in bulk.items():
                links.bring_back(folder, path, now.get(path), old)
        if back := {path: old for path, old in bulk.items() if old}:
            untouched = {*start.files, *start.uncopied}.difference(self._edits.of(self._run))
            links.separate(folder, back, now, untouched)
        reached = self._entries(bulk)
        done |= {path: reached.get(path) for path in bulk if reached.get(path) != now.get(path)}
        for path, entry in done.items():
            self._wrote(path, now.get(path), entry)
        return done

    def _link(self, now: Files) -> None:
        bulk, seen = {path: entry for path, entry in now.items() if is_bulk(entry)}, self._edits.seen(self._run)
        self._edits.see(self._run, {path: entry for path, entry in bulk.items() if seen.get(path) != entry})
        if self._links.keep(self._folder, bulk):
            self._release()  # Or a long run would hold every version of a file that it keeps replacing.

    def _release(self) -> None:
        self._edits.commit()
        self._links.release(self._folder.root, *self._edits.bulk())

    def _entries(self, paths: Collection[str]) -> Files:
        if not paths:
            return {}
        start, made = self._snapshots.load(self._run), self._edits.of(self._run)
        known, uncopied = self._sorted_out(start, made, self._edits.seen(self._run))
        surveyed = self._surveyed(set(start.uncopied).intersection(paths), start, known)
        # What a file tool replaced is bulk again once it is back.
        bulk = {path: entry for path, entry in surveyed.items() if path in uncopied or entry == made[path][0].old}
        return bulk | self._snapshots.entries(set(paths) - uncopied - bulk.keys(), _left_uncopied(made))

    def _sorted_out(
        self, start: State, made: Mapping[str, list[Edit]], since: Mapping[str, Entry | None]
    ) -> tuple[set[str], set[str]]:
        """The paths that the run has met since its start, and the bulk of its start that no file tool has replaced."""
        entries = ((path, entry) for path, edits in made.items() for each in edits for entry in (each.old, each.new))
        written = {path for path, entry in entries if entry and not is_bulk(entry)}
        uncopied = set(start.uncopied) - written
        return (since.keys() | made.keys()) - uncopied, uncopied

    def _surveyed(self, paths: Iterable[str], start: State, known: set[str]) -> Files:
        files, surveys = {}, self._edits.surveys(self._run)
        for path in paths:
            entry, witnesses = surveys.get(path, (None, {}))
            if not still_hold(self._folder, witnesses):
                entry, witnesses = self._links.survey(self._folder, path, lambda p: p in start.files or p in known)
                if witnesses and self._edits.caller(self._run) is not None:
                    self._edits.set_survey(self._run, path, entry, witnesses)
            if entry:
                files[path] = entry
        return files

    def _wrote(self, path: str, old: Entry | None, new: Entry | None) -> None:
        self._edits.see(self._run, {path: new})
        self._edits.announce(self._run, path, old, new)

    def _by(self, *authors: Author) -> dict[str, list[Edit]]:
        made = self._edits.of(self._run).items()
        return {path: theirs for path, edits in made if (theirs := [e for e in edits if e.author in authors])}

    def _calls(self) -> list[calls.Call]:
        return calls.under_way(self._repository.path, self._run)

    def _close(self, files: Collection[Path]) -> None:
        if files:
            self._edits.announce(self._run)
        self._edits.commit()
        for file in files:
            file.unlink(missing_ok=True)

    def _look(self) -> Files:
        """The files as they are. What has changed since the last look goes to the calls that were under way."""
        run, start = self._run, self._snapshots.load(self._run)
        made, since = self._edits.of(run), self._edits.seen(run)
        seen = start.files | {path: entry for path, entry in since.items() if entry}
        for path in [path for path, entry in since.items() if entry is None]:
            seen.pop(path, None)
        caller, news = self._edits.caller(run), self._edits.news(run)
        known, uncopied = self._sorted_out(start, made, since)
        now = self._snapshots.now(start, known, _left_uncopied(made)).files
        now.update(self._surveyed([path for path in uncopied if path not in now], start, known))
        paths = differing(seen, now)
        under_way = calls.under_way(self._repository.path)
        own, others = [c for c in under_way if c.run == run], [c for c in under_way if c.run != run]
        began = min((call.since for call in own), default=0)
        crowded = "" in news or any(call.until is None or call.until > began for call in others)
        untouched = all(each.author is Author.OUTPUT for edits in made.values() for each in edits)
        reports = set(self._edits.noted("reports", run))

        def of_protected_between_calls(path: str) -> Author | None:
            if caller == _process():  # A tool may have left a process behind.
                return Author.AGENT
            # No goal is to be proven by another run's tampering.
            busy = any(call.until is None and not call.is_check for call in others)
            suspect = caller is not None and (busy or self._edits.is_work_of_another(run, path, now.get(path)))
            return Author.SHARED if suspect else None

        def author(path: str, old: Entry | None) -> Author | None:
            protected = self._folder.protects(path)
            if not own:
                return of_protected_between_calls(path) if protected else None
            # When a file was deleted is only a guess, and to put one back loses nothing.
            if not (suspects := own if protected and path not in now else self._alive_for(path, own)):
                return Author.UNKNOWN
            if path in reports:  # The agent may run what the checks run. It is put back before they next do.
                return Author.OUTPUT
            if not all(call.is_check for call in suspects):
                return Author.SHARED if crowded else Author.AGENT
            is_first = untouched and not caller and not crowded
            if protected and is_first and path in now and (old is None or is_untracked(self._folder.root, path)):
                self._edits.note("reports", run, path)
                return Author.OUTPUT
            is_report = any(each.author is Author.OUTPUT for each in made.get(path, ()))
            if old is None or is_report or (untouched and not protected):
                return Author.OUTPUT
            return Author.UNKNOWN if crowded and not protected else Author.CHECK

        hidden = self._snapshots.withheld(paths, seen, now, (each for edits in made.values() for each in edits))
        for path in paths:
            old = seen.get(path)
            # Whatever the writes of other runs do not explain.
            for other in (*news.get(path, ()), Edit(now.get(path), None)):
                if old != other.old and (who := author(path, old)):
                    self._edits.add(run, path, Edit(old, other.old, who, path in hidden))
                    if who not in (Author.OUTPUT, Author.UNKNOWN) and self._folder.protects(path):
                        self._edits.note("alarms", run, path)
                elif old != other.old and path in made and self._folder.protects(path):
                    self._edits.replace(run, path, [])  # The user has edited it since, and that stands.
                old = other.new
        self._edits.see(run, {path: now.get(path) for path in paths})
        self._close([call.file for call in own if call.until])
        return now

    def _alive_for(self, path: str, own: list[calls.Call]) -> list[calls.Call]:
        """The calls that were alive when a file last changed. For one that is gone, its folder tells."""
        changed = 0.0
        if any(call.until for call in own):
            for each in (path, *folders_above(path), ""):
                with suppress(OSError):
                    changed = os.lstat(self._folder.prefix + each).st_ctime
                    break
        return [call for call in own if call.until is None or changed <= call.until]


def _left_uncopied(made: Mapping[str, list[Edit]]) -> set[Entry]:
    return {entry for edits in made.values() if (entry := edits[-1].new) and entry[0] == NOT_COPIED}


def _since_unknown(edits: list[Edit]) -> list[Edit]:
    return list(takewhile(lambda each: each.author is not Author.UNKNOWN, reversed(edits)))[::-1]


def _undone(edits: list[Edit], now: Entry | None) -> Entry | None:
    """A file with as many of the agent's edits undone as can be, without undoing anyone else's."""
    reached = now
    for edit in reversed(edits):
        if edit.new != reached or edit.author in (Author.SHARED, Author.UNKNOWN):
            break
        reached = edit.old
        if edit.author is Author.AGENT:  # A check's edit, such as a formatter's, goes only with the one under it.
            now = reached
    return now


def _process() -> str:
    return f"{os.getpid()}-{_IMPORT}"
