"""What starts next: new rows, and steps whose time has come."""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct
from sqlalchemy import bindparam, select, update

from turnmill.ledger import batches, ids
from turnmill.ledger.batches import StoredBatch
from turnmill.ledger.change import Change
from turnmill.ledger.tables import batches as batch_table
from turnmill.ledger.tables import rows as row_table
from turnmill.ledger.tables import runs, steps
from turnmill.ledger.tallies import Tally, totals
from turnmill.ledger.timing import redelivery_seconds
from turnmill.ledger.transaction import Now, Transaction, among, columns, within
from turnmill.ledger.work import Ring

_LONGEST_SILENCE = 300.0

_ACTIVE = batches.BATCHES.where(
    batch_table.c.state == "active", among(batch_table.c.agent, "agents")
)
# A row with a home is answered by another batch's run.
_NEXT = (
    select(row_table.c.key)
    .where(row_table.c.key > bindparam("after"), row_table.c.key <= bindparam("last"))
    .where(row_table.c.home.is_(None))
    .order_by(row_table.c.key)
    .limit(bindparam("most"))
)
_STARTED = select(runs.c.id).where(among(runs.c.id, "ids"))
_DUE = (
    select(*columns(steps, Ring), steps.c.rings)
    .where(
        steps.c.due_at <= Now(),
        among(steps.c.batch_id, "batches"),
        among(steps.c.tool_queue, "tool_queues"),
        (steps.c.state == "waiting")
        | ((steps.c.state == "ready") & among(steps.c.tool_queue, "idle")),
    )
    .limit(bindparam("most"))
    .with_for_update(skip_locked=True)
)


class _Rung(Struct):
    id: str
    due_at: float
    rings: int
    state: str = "ready"
    reason: None = None
    note: None = None


class _Deferred(Struct):
    id: str
    due_at: float


def active(tx: Transaction, agents: Collection[str]) -> list[tuple[StoredBatch, Tally]]:
    """The batches of these agents that have work to do, oldest first, with their totals."""
    found = sorted(tx.load(StoredBatch, _ACTIVE, agents=agents), key=lambda batch: batch.id)
    sums = totals(tx, (batch.id for batch in found))
    return [(batch, sums[batch.id]) for batch in found]


def unfinished(tx: Transaction, queues: Collection[str]) -> int:
    """How many batches of these queues may yet need a worker, without a retry."""
    c = batch_table.c
    query = select(c.id, c.total).where(c.state.in_(["active", "paused"]), among(c.queue, "queues"))
    sizes: dict[int, int] = dict(tx.all(query, queues=queues))
    return sum(tally.ended < sizes[id] for id, tally in totals(tx, sizes).items())


def close_if_done(tx: Transaction, batch_id: int) -> None:
    """Spare workers from looking at a batch again, until it is extended or retried."""
    batch = batches.get(tx, batch_id, lock=True)
    if batch.state == "active" and totals(tx, [batch.id])[batch.id].ended == batch.total:
        batches.amend(tx, batch.id, state="ended")


def admit(tx: Transaction, worker: str, batch_id: int, window: int, most: int) -> list[Ring]:
    """Start up to `most` of the next rows, while fewer than `window` are running."""
    batch = batches.get(tx, batch_id, lock=True)
    room = min(most, window - totals(tx, [batch.id])[batch.id].running)
    if batch.state != "active" or room <= 0 or batch.admitted == batch.total:
        return []
    bounds = {
        "after": ids.row_key(batch.id, batch.admitted),
        "last": ids.row_key(batch.id, batch.total),
    }
    numbers = [*map(ids.row_number, tx.scalars(_NEXT, most=room, **bounds))]
    batches.amend(tx, batch.id, admitted=numbers[-1] if len(numbers) == room else batch.total)
    return start_rows(tx, worker, batch, numbers)


def start_rows(tx: Transaction, worker: str, batch: StoredBatch, rows: Iterable[int]) -> list[Ring]:
    """Start rows, but for those that a pilot has started out of turn. Lock the batch first."""
    wanted = [ids.root_run(batch.id, row) for row in rows]
    started = set(tx.scalars(_STARTED, ids=wanted))
    change = Change(tx, (), worker)
    for run in wanted:
        if run not in started:
            change.start_run(run, batch.first_step)
    return change.write()


def tool_queues(tx: Transaction, batch_ids: Collection[int]) -> list[tuple[int, str]]:
    """The tools' own queues that each batch has steps for."""
    own = among(steps.c.batch_id, "batches"), steps.c.tool_queue != ""
    query = select(steps.c.batch_id, steps.c.tool_queue).where(*own).distinct()
    return [(batch, queue) for batch, queue in tx.all(query, batches=batch_ids)]


def take_due(
    tx: Transaction,
    batch_ids: Collection[int],
    tool_queues: Collection[str],
    idle: Collection[str],
    most: int,
) -> list[Ring]:
    """Make ready the steps whose wait is over, and pick the ready ones to ring for again.

    A lost message looks like a queued one, so ready steps are rung again only in `idle` tool
    queues, which are empty, and each time after twice as long.
    """
    due = tx.all(_DUE, batches=batch_ids, tool_queues=tool_queues, idle=idle, most=most)
    rung = [_Rung(step.id, tx.now + _patience(step.rings), step.rings + 1) for step in due]
    tx.write("update", steps, rung)
    return [Ring(*step[:-1]) for step in due]


def _patience(rings: int) -> float:
    return min(redelivery_seconds() * (1 << min(rings, 10)), _LONGEST_SILENCE)


def defer_redelivery(tx: Transaction, seconds: Mapping[str, float]) -> None:
    """Say that messages have arrived, and their tasks are waiting for their turn to claim."""
    waiting = select(steps.c.id).where(among(steps.c.id, "ids"), steps.c.state == "ready")
    found = tx.scalars(waiting.with_for_update(skip_locked=True), ids=seconds)
    tx.write("update", steps, [_Deferred(id, tx.now + seconds[id]) for id in found])


def ring_soon(tx: Transaction, batch: int) -> None:
    """Make a batch's ready steps due, when their messages may have been taken and dropped."""
    ready = select(steps.c.id).where(within(steps.c.id, ids.batch_range(batch)))
    ready = ready.where(steps.c.state == "ready").with_for_update(skip_locked=True)
    due = update(steps).where(steps.c.id.in_(ready))
    tx.execute(due.values(state="waiting", reason="due", due_at=0, rings=0))


def release_affordable(tx: Transaction, money: Mapping[int, int | None]) -> None:
    """Make due the steps that were waiting for no more money than their batch now has.

    None is no ceiling.
    """
    short = select(steps.c.id, steps.c.batch_id, steps.c.reserved).where(steps.c.reason == "budget")
    found = tx.all(short.where(among(steps.c.batch_id, "batches")), batches=money)
    affordable = [id for id, of, needs in found if (left := money[of]) is None or needs <= left]
    if affordable:
        chosen = select(steps.c.id).where(among(steps.c.id, "ids"), steps.c.reason == "budget")
        due = update(steps).where(steps.c.id.in_(chosen.with_for_update(skip_locked=True)))
        tx.execute(due.values(reason="due", due_at=0), ids=affordable)
