"""Finding a row's earlier self, its *twin*, by its identity.

An identity is a digest that a *scheme* makes of a row: of its key, or else of its batch's name and
its content. A batch is indexed under a scheme when that is first needed, so a key can be adopted
late. Only rows that were run are indexed, so a night on which little changed adds little.
"""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct
from sqlalchemy import Executable, bindparam, func, select

from turnmill import codec
from turnmill.ledger import batches, id_sql, ids
from turnmill.ledger.batches import StoredBatch
from turnmill.ledger.tables import aliases, effects, indexed, latest, rows, runs, used_keys
from turnmill.ledger.tables import batches as batch_table
from turnmill.ledger.transaction import Transaction, among, columns, within

# Starts the schemes by which calls, and not rows, are indexed.
ONCE = "once "

_homes = rows.alias("homes")
_HOME = _homes.c.key == id_sql.HOME
_ITS_RUN = runs.c.id == id_sql.root_in(_homes.c.key)
_HOW_IT_RAN = runs.c["state", "ended_at", "cost", "tool_errors"]
_TWINS = (
    select(latest.c.identity, _homes.c.key, _homes.c.input, _homes.c.opening, *_HOW_IT_RAN)
    .add_columns(_homes.c.remains)
    .join_from(latest, rows, rows.c.key == latest.c.row_key)
    .join(_homes, _HOME)
    .outerjoin(runs, _ITS_RUN)
    .where(among(latest.c.identity, "identities"))
)
_STORED = (
    select(rows.c.key, rows.c.input, rows.c.opening, _homes.c.key, _homes.c.identity, runs.c.state)
    .join_from(rows, _homes, _HOME)
    .outerjoin(runs, _ITS_RUN)
    .where(among(rows.c.key, "keys"))
    .order_by(rows.c.key)
)
_HOMES = (
    select(rows.c.key, _homes.c.key, _homes.c.identity)
    .join_from(rows, _homes, _HOME)
    .where(among(rows.c.key, "keys"))
)


class Twin(Struct):
    """The row that last ran under an identity. Its run's `state` is None if it has not started."""

    identity: str
    key: int
    input: bytes
    opening: bytes
    state: str | None
    ended_at: float | None
    cost: int | None
    tool_errors: int | None
    remains: bytes | None


class StoredRow(Struct):
    """`identity` and `state` are those of its `home`, which may be the row itself."""

    key: int
    input: bytes
    opening: bytes
    home: int
    identity: str | None
    state: str | None


class Latest(Struct):
    identity: str
    row_key: int


class UsedKey(Struct):
    agent: str
    titles: list[str]
    space: str
    used_at: float


class _StoredKey(Struct):
    agent: str
    titles: bytes
    space: str
    used_at: float


class _Indexed(Struct):
    scheme: str
    batch_id: int
    rows: int
    native: bool


class _Alias(Struct):
    identity: str
    older: str


def subject(key: int, identity: str | None) -> str:
    """A row's name in the record of effects."""
    return identity or ids.root_of_key(key)


def used(tx: Transaction, agent: str) -> list[UsedKey]:
    """The keys that an agent has had, latest first. They outlive their batches, as effects do."""
    query = select(*columns(used_keys, UsedKey, titles=list[str])).where(used_keys.c.agent == agent)
    return tx.load(UsedKey, query.order_by(used_keys.c.used_at.desc()))


def note_use(tx: Transaction, agent: str, titles: Sequence[str], space: str) -> None:
    tx.write("replace", used_keys, [_StoredKey(agent, codec.dumps(titles), space, tx.now)])


def twins(tx: Transaction, identities: Collection[str]) -> dict[str, Twin]:
    return {twin.identity: twin for twin in tx.load(Twin, _TWINS, identities=identities)}


def homes(tx: Transaction, keys: Collection[int]) -> dict[int, tuple[int, str]]:
    """For each row that still exists, the key and the subject of the row that answers it."""
    found = tx.all(_HOMES, keys=keys)
    return {key: (home, subject(home, identity)) for key, home, identity in found}


def unerased(tx: Transaction, keys: Collection[int]) -> list[int]:
    query = select(rows.c.key).join_from(rows, _homes, _HOME).where(among(rows.c.key, "keys"))
    whole = rows.c.remains.is_(None), _homes.c.remains.is_(None)
    return tx.scalars(query.where(*whole).order_by(rows.c.key), keys=keys)


def stored(tx: Transaction, batch: int, numbers: Sequence[int]) -> list[StoredRow]:
    return tx.load(StoredRow, _STORED, keys=[ids.row_key(batch, number) for number in numbers])


def started(tx: Transaction, batch: int) -> list[int]:
    """The numbers of the rows that have a run, which in a pilot are few."""
    roots = within(runs.c.id, ids.batch_range(batch)), runs.c.member == ""
    return sorted(map(ids.row_number, tx.scalars(select(runs.c.row_key).where(*roots))))


def piloted(tx: Transaction, batch: int) -> list[Twin]:
    """The few rows that a rehearsal has paid for. Those stored with no identity have ""."""
    query = select(func.coalesce(rows.c.identity, ""), rows.c.key, rows.c.input, rows.c.opening)
    query = query.add_columns(*_HOW_IT_RAN, rows.c.remains)
    query = query.join_from(runs, rows, rows.c.key == runs.c.row_key)
    roots = within(runs.c.id, ids.batch_range(batch)), runs.c.member == ""
    return tx.load(Twin, query.where(*roots, rows.c.home.is_(None), runs.c.state != "cancelled"))


def unindexed(
    tx: Transaction, scheme: str, agent: str, origin: str | None
) -> list[tuple[StoredBatch, bool]]:
    """Batches with rows that a scheme lacks, oldest first, and whether the scheme is theirs."""
    c, mark = batch_table.c, indexed.c
    query = batches.BATCHES.add_columns(mark.native).where(
        c.agent == agent, batches.VISIBLE, func.coalesce(mark.rows, 0) < c.total
    )
    query = query.outerjoin(indexed, (mark.scheme == scheme) & (mark.batch_id == c.id))
    query = query if origin is None else query.where(c.origin == origin)
    found = [(StoredBatch(*row[:-1]), bool(row[-1])) for row in tx.all(query.order_by(c.id))]
    return [(batch, native) for batch, native in found if not batch.options.trial]


def mark(tx: Transaction, scheme: str, batch: int, rows: int, *, native: bool) -> None:
    """Say how many of a batch's rows are indexed. A `native` batch stores their identities."""
    tx.write("replace", indexed, [_Indexed(scheme, batch, rows, native)])


def marks(tx: Transaction, scheme: str) -> dict[int, int]:
    query = select(indexed.c.batch_id, indexed.c.rows).where(indexed.c.scheme == scheme)
    return dict(tx.all(query))


def is_native(tx: Transaction, scheme: str, batch: int) -> bool:
    named = indexed.c.scheme == scheme, indexed.c.batch_id == batch
    return bool(tx.scalar(select(indexed.c.native).where(*named)))


def has_result_before(tx: Transaction, batch: int, moment: float) -> bool:
    answered = select(rows.c.key).join_from(rows, _homes, _HOME).join(runs, _ITS_RUN)
    old = within(rows.c.key, ids.key_range(batch)), runs.c.ended_at < moment
    return tx.scalar(answered.where(*old).limit(1)) is not None


def is_overtaken(tx: Transaction, batch: StoredBatch) -> bool:
    """Whether newer batches have made it wrong simply to go on with this one."""
    if batch.options.rehearsal and batch.options.key:
        # What it took for new or unfinished may since have been run.
        newer = (each for each in batches.of_agent(tx, batch.agent) if each.id > batch.id)
        return any(not (each.options.trial or each.options.rehearsal) for each in newer)
    lost = within(runs.c.row_key, ids.key_range(batch.id)), runs.c.error_kind.is_not(None)
    query = select(runs.c.id).where(*lost, runs.c.error_kind == "superseded")
    return tx.scalar(query.limit(1)) is not None


def own_entries(tx: Transaction, batch: int, first: int, last: int) -> list[Latest]:
    """The rows of a native batch, between two numbers, that it did not simply keep."""
    between = rows.c.key.between(ids.row_key(batch, first), ids.row_key(batch, last))
    runs_here = rows.c.home.is_(None) | rows.c.previous.is_not(None)
    query = select(rows.c.identity, rows.c.key).where(rows.c.identity.is_not(None))
    return tx.load(Latest, query.where(between, runs_here))


def enter(tx: Transaction, entries: Sequence[Latest]) -> None:
    tx.write("replace", latest, sorted(entries, key=lambda entry: entry.identity))


def adopt(tx: Transaction, names: Collection[tuple[str, str]], busy: Collection[str] = ()) -> None:
    """Give each identity the effects of an older subject: those so far and, if `busy`, to come."""
    names = [(identity, older) for identity, older in names if identity != older]
    if not names:
        return
    olders = {older for _, older in names}
    acted = select(effects.c.subject).where(among(effects.c.subject, "subjects"))
    inherited: dict[str, list[str]] = {s: [s] for s in {*tx.scalars(acted, subjects=olders), *busy}}
    theirs = select(aliases).where(among(aliases.c.identity, "subjects"))
    for older, oldest in tx.all(theirs, subjects=olders):
        inherited.setdefault(older, []).append(oldest)
    new = {(identity, name) for identity, older in names for name in inherited.get(older, ())}
    tx.write("ensure", aliases, [_Alias(*pair) for pair in sorted(new) if pair[0] != pair[1]])


def adopters(tx: Transaction, subjects: Collection[str]) -> Mapping[str, set[str]]:
    """The identities that have each subject's effects."""
    found: dict[str, set[str]] = {subject: {subject} for subject in subjects}
    query = select(aliases).where(among(aliases.c.older, "subjects"))
    for identity, older in tx.all(query, subjects=subjects):
        found[older].add(identity)
    return found


def _siblings() -> Executable:
    c, mine, theirs = batch_table.c, indexed.alias(), indexed.alias()
    schemes = select(mine.c.scheme).where(
        mine.c.batch_id == bindparam("id"), ~mine.c.scheme.startswith(ONCE)
    )
    shares = select(theirs).where(theirs.c.batch_id == c.id, theirs.c.scheme.in_(schemes)).exists()
    unfinished = c.agent == bindparam("agent"), (c.state == "active") | (c.state == "paused")
    return batches.BATCHES.where(*unfinished, c.id != bindparam("id"), shares).order_by(c.id)


_SIBLINGS = _siblings()
_IS_INDEXED = select(indexed.c.batch_id).where(indexed.c.batch_id == bindparam("id")).limit(1)


def siblings(tx: Transaction, batch: StoredBatch) -> list[StoredBatch]:
    """The other unfinished batches that may have rows in common with this one, oldest first."""
    if not tx.all(_IS_INDEXED, id=batch.id):
        return []
    return tx.load(StoredBatch, _SIBLINGS, id=batch.id, agent=batch.agent)
