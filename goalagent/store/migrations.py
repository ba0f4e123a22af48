"""The tables, as the steps that built them. A released step never changes: add another."""

from goalagent.base.errors import StoreError
from goalagent.store.transaction import Tx

# {owned} makes a row go when its execution is deleted. {small} marks a table of short rows, kept in its key's order.
# Times are Unix seconds, and money is nanodollars.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        # continuation/: `record` is the Execution as JSON, and the other columns repeat what is searched.
        """CREATE TABLE executions (
            id TEXT PRIMARY KEY, parent_id TEXT, root_id TEXT NOT NULL, status TEXT NOT NULL, open INTEGER NOT NULL,
            wake_at DOUBLE PRECISION, created_at DOUBLE PRECISION NOT NULL, record TEXT NOT NULL)""",
        "CREATE INDEX executions_by_parent ON executions (parent_id, open)",
        "CREATE INDEX executions_by_root ON executions (root_id, open)",
        "CREATE INDEX executions_by_wake ON executions (wake_at) WHERE wake_at IS NOT NULL",
        # What changes at every step is kept apart from the record, so that a step rewrites one short row.
        # `open_descendants` is counted for roots only.
        """CREATE TABLE tallies (
            id TEXT PRIMARY KEY {owned}, fence BIGINT NOT NULL DEFAULT 0, holder TEXT, stop INTEGER NOT NULL DEFAULT 0,
            started_at DOUBLE PRECISION, beat_at DOUBLE PRECISION, expires_at DOUBLE PRECISION,
            turns BIGINT NOT NULL DEFAULT 0, input_tokens BIGINT NOT NULL DEFAULT 0,
            output_tokens BIGINT NOT NULL DEFAULT 0, reasoning_tokens BIGINT NOT NULL DEFAULT 0,
            cached_input_tokens BIGINT NOT NULL DEFAULT 0, cache_write_tokens BIGINT NOT NULL DEFAULT 0,
            cost BIGINT, open_descendants BIGINT NOT NULL DEFAULT 0) {small}""",
        "CREATE INDEX tallies_leased ON tallies (stop) WHERE holder IS NOT NULL",
        """CREATE TABLE history (
            id TEXT {owned}, revision BIGINT, entry TEXT NOT NULL, PRIMARY KEY (id, revision)) {small}""",
        "CREATE TABLE checkpoints (id TEXT PRIMARY KEY {owned}, value TEXT NOT NULL) {small}",
        """CREATE TABLE signals (
            id TEXT {owned}, signal_id TEXT, position BIGINT NOT NULL, key TEXT NOT NULL, payload TEXT NOT NULL,
            used INTEGER NOT NULL DEFAULT 0, PRIMARY KEY (id, signal_id)) {small}""",
        "CREATE INDEX signals_unused ON signals (id, key, position) WHERE used = 0",
        # orchestration/: an account is a pool, or the share of one that belongs to a child with a cap or reservation.
        """CREATE TABLE accounts (
            id TEXT PRIMARY KEY, owner TEXT {owned}, pool_id TEXT NOT NULL, scopes TEXT NOT NULL,
            max_tokens BIGINT, max_cost BIGINT,
            spent_tokens BIGINT NOT NULL DEFAULT 0, spent_cost BIGINT NOT NULL DEFAULT 0,
            held_tokens BIGINT NOT NULL DEFAULT 0, held_cost BIGINT NOT NULL DEFAULT 0,
            reserved_tokens BIGINT NOT NULL DEFAULT 0, reserved_cost BIGINT NOT NULL DEFAULT 0,
            open INTEGER NOT NULL DEFAULT 1) {small}""",
        "CREATE INDEX accounts_by_owner ON accounts (owner)",
        "CREATE INDEX accounts_by_pool ON accounts (pool_id, open)",
        """CREATE TABLE holds (
            spender TEXT, id TEXT, pool_id TEXT NOT NULL, record TEXT NOT NULL, PRIMARY KEY (spender, id)) {small}""",
        """CREATE TABLE spawns (
            parent_id TEXT, position BIGINT, id TEXT NOT NULL UNIQUE {owned}, record TEXT NOT NULL,
            PRIMARY KEY (parent_id, position))""",
        # agent/: every message, result and verdict, appended once.
        "CREATE TABLE journal (id TEXT {owned}, position BIGINT, entry TEXT NOT NULL, PRIMARY KEY (id, position))",
        """CREATE INDEX journal_verdicts ON journal (id, position) WHERE substr(entry, 1, 15) = '{{"t":"decided",'""",
        # runtime/: one row for each root goal, with the runner that is driving its tree.
        """CREATE TABLE runs (
            id TEXT PRIMARY KEY {owned}, created_at DOUBLE PRECISION NOT NULL, holder TEXT, expires_at DOUBLE PRECISION,
            elapsed DOUBLE PRECISION NOT NULL DEFAULT 0, settings TEXT NOT NULL)""",
        "CREATE INDEX runs_by_age ON runs (created_at)",
        # These stay empty in SQLite. `runtime/cluster_tables.py` and `store/postgres.py` explain them.
        """CREATE TABLE handovers (
            id TEXT PRIMARY KEY {owned}, queue TEXT NOT NULL, since DOUBLE PRECISION, deadline DOUBLE PRECISION)
            {small}""",
        "CREATE INDEX handovers_under_way ON handovers (queue) WHERE since IS NOT NULL",
        """CREATE TABLE takeovers (
            id TEXT PRIMARY KEY {owned}, position BIGINT NOT NULL, count INTEGER NOT NULL) {small}""",
        "CREATE TABLE receipts (connection TEXT PRIMARY KEY, receipt TEXT, at TIMESTAMPTZ NOT NULL) {small}",
    ),
)

VERSION_TABLE = "goalagent_version"


def not_ours(name: str) -> StoreError:
    return StoreError(f"{name} is not a goalagent store, and was left as it is; choose another")


def is_current(tx: Tx, tables: set[str], name: str) -> bool:
    """Whether a database with these tables needs no migration. Raises `StoreError` if it is not ours, or is newer."""
    return _version(tx, tables, name) == len(MIGRATIONS)


def migrate(tx: Tx, tables: set[str], name: str, *, small: str) -> None:
    version = _version(tx, tables, name)
    if VERSION_TABLE not in tables:
        tx.execute(f"CREATE TABLE {VERSION_TABLE} (version INTEGER NOT NULL)", ())
        tx.execute(f"INSERT INTO {VERSION_TABLE} VALUES (0)", ())
    for step in MIGRATIONS[version:]:
        for statement in step:
            tx.execute(statement.format(owned="REFERENCES executions (id) ON DELETE CASCADE", small=small), ())
    tx.execute(f"UPDATE {VERSION_TABLE} SET version = ?", (len(MIGRATIONS),))


def _version(tx: Tx, tables: set[str], name: str) -> int:
    if not tables:
        return 0
    row = tx.execute(f"SELECT version FROM {VERSION_TABLE}", ()).fetchone() if VERSION_TABLE in tables else None
    if row is None or not isinstance(version := row[0], int):
        raise not_ours(name)
    if version > len(MIGRATIONS):
        raise StoreError(
            f"{name} was written by a newer goalagent (format {version}; this one reads up to {len(MIGRATIONS)}); "
            "upgrade goalagent"
        )
    return version
