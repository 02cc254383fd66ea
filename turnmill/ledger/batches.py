"""Finding batches, and loading their rows."""

import secrets
from collections.abc import Collection, Iterator, Sequence
from typing import Literal

from msgspec import Struct, structs
from sqlalchemy import bindparam, delete, func, insert, select, update

from turnmill import codec
from turnmill.agents.definition import Definition
from turnmill.errors import TurnmillError
from turnmill.ledger import ids, notices
from turnmill.ledger.database import Database
from turnmill.ledger.driver import Frequent
from turnmill.ledger.tables import batches, blobs, rows
from turnmill.ledger.transaction import Locked, Now, Transaction, among, columns, decoded, within
from turnmill.ledger.work import Kind
from turnmill.ledger.workspaces import Blob
from turnmill.redaction import redact
from turnmill.rows import ColumnTypes

MAX_ROWS = 999_999_999
_PAGE = 1000
_DELETED = "The batch has been deleted."
VISIBLE = batches.c.state.not_in(["loading", "deleting"])


# The user's own limits a minute, on "requests", "input_tokens" and "output_tokens".
Ceilings = dict[str, float]


class RowCounts(Struct):
    """What a batch's rows were to the ledger when they came. The `redone` had results before."""

    new: int = 0
    changed: int = 0
    kept: int = 0
    unfinished: int = 0
    redone: int = 0

    def plus(self, other: "RowCounts | None") -> "RowCounts":
        pairs = zip(structs.astuple(self), structs.astuple(other or RowCounts()), strict=True)
        return RowCounts(*map(sum, pairs))

    def describe(self) -> str:
        return (
            f"Rows: {self.new:,} new, {self.changed:,} changed, {self.kept:,} kept, "
            f"{self.unfinished:,} unfinished{f', {self.redone:,} to redo' * bool(self.redone)}."
        )


class BatchOptions(Struct, omit_defaults=True):
    """How a batch is run. These may change while it runs, unlike its definition."""

    # A rehearsal holds every call to a tool that is not read-only.
    rehearsal: bool = False
    # A trial or an evaluation shares no rows, results or effects with other batches.
    trial: bool = False
    key: list[str] = []
    # None where there were no earlier rows to compare with.
    counts: RowCounts | None = None
    # Batches of this name before this one were given up with --new.
    afresh_since: int = 0
    # A digest of the prompt function's source.
    prompt_source: str | None = None
    # For its own edition of the agent, those whose results the user has chosen to keep.
    accepts: dict[str, set[str]] = {}
    # When the record of effects was lifted for it.
    lifted_at: float | None = None
    economy: bool = False
    # The span that last submitted it, which its rows' traces link to.
    traceparent: str | None = None
    ceilings: Ceilings | None = None
    # The file that the rows came from, which no export may replace.
    source: str | None = None
    # Changes with the definition's prices and addresses, so that workers read it again.
    revision: int = 0
    # What reservations are multiplied by. It grows if a reply ever costs more than its own.
    margin: float = 1
    # What each trial that its estimate ran has taken of its budget.
    side_runs: dict[int, int] = {}


class Pause(Struct):
    """`cause` is "person", "provider", "failures" or "worker"."""

    cause: str
    message: str

    def __post_init__(self) -> None:
        self.message = redact(self.message)


class StoredBatch(Struct):
    id: int
    name: str
    token: str
    agent: str
    origin: str
    queue: str
    first_step: Kind
    options: BatchOptions
    state: Literal["loading", "active", "ended", "paused", "cancelled", "deleting"]
    pause: Pause | None
    priority: int
    budget: int | None
    total: int
    admitted: int
    created_at: float

    @property
    def ceiling(self) -> int | None:
        """What its budget leaves for its own calls."""
        return None if self.budget is None else self.budget - sum(self.options.side_runs.values())

    @property
    def capped_as(self) -> str:
        """The agent whose monthly cap it is under. A trial's agent is named `KIND-AGENT`."""
        return self.agent.partition("-")[2] if self.options.trial else self.agent


class Input(Struct):
    key: int
    input: bytes
    opening: bytes
    identity: str | None = None
    prompt: str | None = None
    previous: int | None = None
    home: int | None = None
    kept_in: int | None = None
    remains: bytes | None = None


_COLUMNS = columns(batches, StoredBatch, options=BatchOptions, pause=Pause)
BATCHES = select(*_COLUMNS)
# Building a statement costs more than running it, and these run several times for every batch.
_IS_IT = batches.c.id == bindparam("batch")
_NAMED = BATCHES.where(batches.c.name == bindparam("name"))
_NAME = select(batches.c.name).where(VISIBLE, _IS_IT)
_GET = BATCHES.where(_IS_IT)
_LOCK = _GET.with_for_update()
_THESE = among(batches.c.id, "ids")
_LOCK_THE_FREE = Frequent(BATCHES.where(_THESE).with_for_update(skip_locked=True))
_COUNT = Frequent(select(func.count()).where(_THESE))
_DEFINITION = select(decoded(batches.c.definition, Definition)).where(_IS_IT)
_AMEND = update(batches).where(_IS_IT)
_CREATE = insert(batches).values(created_at=Now()).returning(*_COLUMNS)


def named(tx: Transaction, name: str) -> StoredBatch | None:
    return next(iter(tx.load(StoredBatch, _NAMED, name=name)), None)


def listed(tx: Transaction, limit: int | None = None) -> list[StoredBatch]:
    """Newest first."""
    return tx.load(StoredBatch, BATCHES.where(VISIBLE).order_by(batches.c.id.desc()).limit(limit))


def of_agent(tx: Transaction, agent: str) -> list[StoredBatch]:
    return tx.load(StoredBatch, BATCHES.where(VISIBLE, batches.c.agent == agent))


def older_copies(tx: Transaction, batch: StoredBatch) -> list[StoredBatch]:
    """The batches that had this one's name before it, oldest first."""
    copies = VISIBLE, batches.c.name.startswith(f"{batch.name}~", autoescape=True)
    found = tx.load(StoredBatch, BATCHES.where(*copies).order_by(batches.c.id))
    # SQLite's LIKE takes no notice of case.
    return [copy for copy in found if copy.name.startswith(batch.name)]


def name_of(tx: Transaction, id: int) -> str | None:
    """None if it has been deleted."""
    name: str | None = tx.scalar(_NAME, batch=id)
    return name


def get(tx: Transaction, id: int, *, lock: bool = False, deleted: bool = False) -> StoredBatch:
    """A `deleted` batch lasts for as long as others keep its runs."""
    found = tx.load(StoredBatch, _LOCK if lock else _GET, batch=id)
    if not found or (found[0].state == "deleting" and not deleted):
        raise TurnmillError(_DELETED)
    return found[0]


def lock_if_free(tx: Transaction, batch_ids: Collection[int]) -> list[StoredBatch]:
    """Those of them that have not been deleted, oldest first. Raises Locked."""
    found = tx.load(StoredBatch, _LOCK_THE_FREE, ids=batch_ids)
    if len(found) < len(batch_ids) and len(found) < tx.scalar(_COUNT, ids=batch_ids):
        raise Locked
    return sorted((each for each in found if each.state != "deleting"), key=lambda each: each.id)


def definition(tx: Transaction, id: int) -> Definition:
    found: Definition | None = tx.scalar(_DEFINITION, batch=id)
    if found is None:
        raise TurnmillError(_DELETED)
    return found


def input_columns(tx: Transaction, id: int) -> list[str]:
    stored = tx.scalar(select(batches.c["columns"]).where(batches.c.id == id))
    return codec.decode(stored, list[str])


def column_types(tx: Transaction, id: int) -> ColumnTypes:
    stored = tx.scalar(select(batches.c.column_types).where(batches.c.id == id))
    return codec.decode(stored, ColumnTypes) if stored else ColumnTypes()


def amend(tx: Transaction, id: int, **values: object) -> None:
    stored = {k: codec.dumps(v) if isinstance(v, Struct | list) else v for k, v in values.items()}
    tx.execute(_AMEND, batch=id, **stored)
    if "state" in values:
        notices.watch(tx, id)


def create(
    tx: Transaction, name: str, definition: Definition, first_step: Kind, origin: str
) -> StoredBatch:
    """Make a batch that no worker and no listing sees until its state is set to active."""
    (new,) = tx.load(
        StoredBatch,
        _CREATE,
        name=name,
        token=secrets.token_hex(16),
        agent=definition.name,
        origin=origin,
        queue=definition.queue,
        definition=codec.dumps(definition),
        first_step=first_step,
        options=codec.dumps(BatchOptions()),
        columns=codec.dumps([]),
        state="loading",
        priority=1,
    )
    return new


def add_rows(tx: Transaction, inputs: Sequence[Input], attachments: Sequence[Blob]) -> None:
    """Rows past a batch's `total` are not yet part of it."""
    tx.write("insert", rows, inputs)
    tx.write("ensure", blobs, attachments)


def drop_rows_after(tx: Transaction, id: int, row: int) -> None:
    tx.execute(
        delete(rows).where(within(rows.c.key, (ids.row_key(id, row), ids.row_key(id + 1, 0))))
    )


def stored_rows(database: Database, batch: StoredBatch) -> Iterator[Input]:
    for start in range(0, batch.total, _PAGE):
        last = min(start + _PAGE, batch.total)
        bounds = ids.row_key(batch.id, start), ids.row_key(batch.id, last + 1)
        query = select(*columns(rows, Input)).where(within(rows.c.key, bounds))
        with database.reading() as tx:
            page = tx.load(Input, query.order_by(rows.c.key))
        yield from page
