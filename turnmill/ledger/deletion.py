"""Deleting a batch, in short transactions.

The runs that other batches keep stay, under the hidden batch that gave them, until the last of
those is deleted too. The record of effects stays for good, as digests.
"""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import Column, ColumnElement, delete, select

from turnmill.ledger import (
    batches,
    caps,
    control,
    effects,
    handover,
    id_sql,
    ids,
    schema,
    succession,
    tables,
)
from turnmill.ledger.database import Database
from turnmill.ledger.tables import latest, rows, runs, steps
from turnmill.ledger.transaction import Transaction, among, within

_RANGE_AT_ONCE = 20_000
_ROWS_AT_ONCE = 5000

_keepers = rows.alias("keepers")
_KEPT_BY_ANY = _keepers.c.kept_in.is_not(None), among(_keepers.c.kept_in, "keepers")
# Of a row that one of the batches given as `keepers` keeps.
IS_KEPT = select(_keepers.c.key).where(*_KEPT_BY_ANY, _keepers.c.home == rows.c.key).exists()


def remove(database: Database, id: int) -> None:
    """If this is cut short, the next deletion of one of the agent's batches finishes it."""
    control.settle(database, id, handover.is_awaited)
    with database.exclusive(f"agent {database.read(batches.get, id).agent}"):
        _sweep(database, database.write(_doom, id))


def discard(database: Database, id: int) -> None:
    """Remove a batch that was never shown, so that nothing refers to it."""
    database.write(_doom, id)
    _wipe(database, id)


def _sweep(database: Database, agent: str) -> None:
    c = tables.batches.c
    with database.reading() as tx:
        states = dict(tx.all(select(c.id, c.state).where(c.agent == agent)))
    for draft in (id for id, state in states.items() if state == "loading"):
        # Rows are kept only under the agent's lock, so the command that loaded these has died.
        if database.read(_keeps_any, draft):
            discard(database, draft)
    keepers = [id for id, state in states.items() if state != "deleting"]
    for doomed in sorted(states.keys() - keepers):
        for page in _unkept(database, doomed, keepers, rows.c.previous.is_not(None)):
            database.write(succession.withdraw, page)
        if database.read(_is_kept, doomed, keepers):
            _thin_out(database, doomed, keepers)
        else:
            _wipe(database, doomed)


def _doom(tx: Transaction, id: int) -> str:
    batch = batches.get(tx, id, lock=True)
    handover.cancel(tx, id, for_good=True)
    # The calls in flight are read from their steps.
    caps.close_month(tx, id)
    tx.execute(delete(steps).where(within(steps.c.id, ids.batch_range(id))))
    batches.amend(tx, id, state="deleting", name=f"~{batch.token}")
    return batch.agent


def _keeps_any(tx: Transaction, id: int) -> bool:
    return tx.scalar(select(_keepers.c.key).where(*_KEPT_BY_ANY).limit(1), keepers=[id]) is not None


def _is_kept(tx: Transaction, id: int, keepers: list[int]) -> bool:
    query = select(_keepers.c.key).where(*_KEPT_BY_ANY, within(_keepers.c.home, ids.key_range(id)))
    return tx.scalar(query.limit(1), keepers=keepers) is not None


def _wipe(database: Database, id: int) -> None:
    # The rows go first, so that no later batch takes what is left of a run for a twin.
    _drain(database, rows.c.key, ids.key_range(id))
    of_batch = within(tables.effects.c.run_id, ids.batch_range(id))
    database.write(lambda tx: tx.execute(effects.forgetting(of_batch)))
    for column in _content_columns():
        _drain(database, column, ids.batch_range(id))
    with database.writing() as tx:
        tx.execute(delete(latest).where(within(latest.c.row_key, ids.key_range(id))))
        _delete_own(tx, id)
        tx.execute(delete(tables.batches).where(tables.batches.c.id == id))


def _thin_out(database: Database, id: int, keepers: list[int]) -> None:
    for page in _unkept(database, id, keepers):
        database.write(_delete_rows, page)
    database.write(_delete_own, id, tables.blobs)


def _unkept(
    database: Database, id: int, keepers: list[int], *which: ColumnElement[bool]
) -> Iterator[list[int]]:
    """The keys of a batch's rows that none of the `keepers` needs, a page at a time."""
    after, end = ids.key_range(id)
    query = select(rows.c.key).where(*which, ~IS_KEPT, rows.c.key < end).order_by(rows.c.key)
    while True:
        with database.reading() as tx:
            page = tx.scalars(query.where(rows.c.key > after).limit(_ROWS_AT_ONCE), keepers=keepers)
        if not page:
            break
        yield page
        after = page[-1]


def _delete_rows(tx: Transaction, keys: list[int]) -> None:
    tx.execute(delete(rows).where(among(rows.c.key, "keys")), keys=keys)
    started = select(runs.c.id).where(among(runs.c.id, "ids"))
    roots = tx.scalars(started, ids=map(ids.root_of_key, keys))
    if places := id_sql.subtrees(roots):
        for which in id_sql.own_and_below(tables.effects.c.run_id):
            tx.connection.execute(effects.forgetting(which), places)
        for column in _content_columns():
            for which in id_sql.own_and_below(column):
                tx.connection.execute(delete(column.table).where(which), places)


def _delete_own(tx: Transaction, id: int, *spared: object) -> None:
    for table in schema.metadata.sorted_tables:
        if "batch_id" in table.c and table not in spared:
            tx.execute(delete(table).where(table.c.batch_id == id))


def _content_columns() -> list[Column[Any]]:
    return [column for column in schema.id_columns() if column.table is not tables.effects]


def _drain(database: Database, column: Column[Any], bounds: tuple[Any, Any]) -> None:
    low, high = bounds
    while low is not None:
        with database.writing() as tx:
            ahead = select(column).where(within(column, (low, high))).order_by(column)
            last = tx.scalar(ahead.offset(_RANGE_AT_ONCE).limit(1))
            upper = column < high if last is None else column <= last
            tx.execute(delete(column.table).where(column > low, upper))
        low = last
