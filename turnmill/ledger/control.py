"""Pausing, resuming, cancelling and deleting a batch."""

from collections import defaultdict
from typing import Any

from sqlalchemy import Column, delete, select

from turnmill.errors import TurnmillError
from turnmill.ledger import batches, ids, leases, schedule, tables, waves
from turnmill.ledger.batches import Pause
from turnmill.ledger.change import Change
from turnmill.ledger.database import Database
from turnmill.ledger.tables import steps
from turnmill.ledger.transaction import Transaction, within
from turnmill.ledger.work import End

_DELETE_AT_ONCE = 20_000


def pause(tx: Transaction, id: int, why: Pause) -> None:
    """No step of a paused batch can be claimed. Those that are running finish."""
    if batches.get(tx, id, lock=True).state in ("active", "ended"):
        batches.amend(tx, id, state="paused", pause=why)


def resume(tx: Transaction, id: int) -> None:
    batch = batches.get(tx, id, lock=True)
    if batch.state == "cancelled":
        raise TurnmillError(
            f"Batch {batch.name} was cancelled. To take it up again: turnmill retry {batch.name}"
        )
    if batch.state == "paused":
        batches.amend(tx, id, state="active", pause=None)
        schedule.ring_soon(tx, id)


def cancel(tx: Transaction, id: int) -> None:
    """End every open run. A step that is running still records its result and its cost."""
    batches.get(tx, id, lock=True)
    batches.amend(tx, id, state="cancelled", pause=None)
    live = select(steps.c.id).where(within(steps.c.id, ids.batch_range(id)))
    # Every open run has a live step, and no run gains a step or a child while its root is locked.
    Change(tx, {ids.root_of(step) for step in tx.scalars(live)})
    step_ids = tx.scalars(live)
    change = Change(tx, map(ids.run_of, step_ids))
    locked = change.lock_steps(step_ids).values()
    leases.abandon(change, (s for s in locked if s.state != "running" and s.kind != "child"))
    children = defaultdict(list)
    for step in locked:
        if step.kind == "child":
            children[ids.run_of(step.id)].append(ids.place_of(step.id))
    # Parents first, so that the end of a child opens no turn.
    for run in sorted(change.runs.values(), key=lambda run: len(run.id)):
        if run.state == "open":
            change.end(run, End(None, "cancelled", "The batch was cancelled.", children[run.id]))
    change.write()
    for wave in waves.of_batch(tx, id):
        waves.write_off(tx, wave)


def remove(database: Database, id: int) -> None:
    """Delete a batch in short transactions. If that is cut short, `sweep` finishes it."""
    database.write(_doom, id)
    sweep(database)


def _doom(tx: Transaction, id: int) -> None:
    batch = batches.get(tx, id, lock=True)
    cancel(tx, id)
    tx.execute(delete(steps).where(within(steps.c.id, ids.batch_range(id))))
    batches.amend(tx, id, state="deleting", name=f"~{batch.token}")


def sweep(database: Database) -> None:
    with database.reading() as tx:
        doomed = tx.scalars(select(tables.batches.c.id).where(tables.batches.c.state == "deleting"))
    for id in doomed:
        by_id, by_key = ids.batch_range(id), (ids.row_key(id, 0), ids.row_key(id + 1, 0))
        for table in tables.metadata.sorted_tables:
            for name, bounds in (("run_id", by_id), ("step_id", by_id), ("key", by_key)):
                if name in table.c:
                    _drain(database, table.c[name], bounds)
        _drain(database, tables.runs.c.id, by_id)
        with database.writing() as tx:
            for table in tables.metadata.sorted_tables:
                if "batch_id" in table.c:
                    tx.execute(delete(table).where(table.c.batch_id == id))
            tx.execute(delete(tables.batches).where(tables.batches.c.id == id))


def _drain(database: Database, column: Column[Any], bounds: tuple[Any, Any]) -> None:
    low, high = bounds
    while low is not None:
        with database.writing() as tx:
            ahead = select(column).where(within(column, (low, high))).order_by(column)
            last = tx.scalar(ahead.offset(_DELETE_AT_ONCE).limit(1))
            upper = column < high if last is None else column <= last
            tx.execute(delete(column.table).where(column > low, upper))
        low = last
