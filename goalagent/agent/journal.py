"""A goal's journal: each message, result and verdict, appended once."""

from functools import partial

import msgspec

from goalagent.agent.conversation import Conversation
from goalagent.agent.entries import Decided, Entry
from goalagent.base.errors import StoreError
from goalagent.base.values import encode
from goalagent.store.transaction import Tx

_decoder: msgspec.json.Decoder[Entry] = msgspec.json.Decoder(Entry)
_IS_VERDICT = """substr(entry, 1, 15) = '{"t":"decided",'"""  # Word for word as in the index on it.


def _decode(text: str) -> Entry:
    try:
        return _decoder.decode(text)
    except msgspec.MsgspecError as error:
        raise StoreError(f"the store is damaged: a journal entry cannot be read: {error}") from None


def read(tx: Tx, id: str, start: int = 0, limit: int = 2**62) -> list[Entry]:
    query = "SELECT entry FROM journal WHERE id = ? AND position >= ? ORDER BY position LIMIT ?"
    return [_decode(row[0]) for row in tx.execute(query, (id, start, limit)).fetchall()]


def append(tx: Tx, id: str, entries: list[Entry]) -> None:
    """For a goal that is not running."""
    last = tx.execute("SELECT MAX(position) FROM journal WHERE id = ?", (id,)).fetchone()[0]
    for position, entry in enumerate(entries, 0 if last is None else last + 1):
        tx.execute("INSERT INTO journal VALUES (?, ?, ?)", (id, position, encode(entry)))


def verdicts(tx: Tx, id: str) -> list[Decided]:
    query = f"SELECT entry FROM journal WHERE id = ? AND {_IS_VERDICT} ORDER BY position"
    found = (_decode(row[0]) for row in tx.execute(query, (id,)).fetchall())
    return [entry for entry in found if isinstance(entry, Decided)]


def replay(tx: Tx, id: str, talk: Conversation | None = None) -> Conversation:
    """Bring a conversation, or a new one, up to date."""
    talk = talk or Conversation()
    for entry in read(tx, id, talk.length):
        talk.add(entry)
    return talk


class Journal:
    """An entry counts in `talk` at once, and is stored with the next commit that the goal makes anyway."""

    def __init__(self, id: str, talk: Conversation) -> None:
        self.id, self.talk = id, talk
        self.unsaved: list[tuple[str, int, str]] = []

    def add(self, entry: Entry) -> None:
        self.unsaved.append((self.id, self.talk.length, encode(entry)))
        self.talk.add(entry)

    def flush(self, tx: Tx) -> None:
        """Store what is unsaved. The caller has checked the lease."""
        if rows := self.unsaved[:]:
            for row in rows:
                # Two commits of one goal may overlap, as when its tools ask models of their own.
                tx.execute("INSERT INTO journal VALUES (?, ?, ?) ON CONFLICT DO NOTHING", row)
            tx.after_commit(partial(self._saved, rows[-1][1]))

    def _saved(self, position: int) -> None:
        self.unsaved = [row for row in self.unsaved if row[1] > position]
