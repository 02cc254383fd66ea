"""Rows that are run out of turn, to learn what the others will take."""

from collections.abc import Sequence

from sqlalchemy import func, select

from turnmill.ledger import batches, ids, keys, schedule
from turnmill.ledger.batches import StoredBatch
from turnmill.ledger.tables import rows
from turnmill.ledger.tallies import NOBODY
from turnmill.ledger.transaction import Transaction, among, within

_FROM_THE_START = rows.c.home.is_(None)


def candidates(tx: Transaction, batch: StoredBatch) -> Sequence[int]:
    """The rows that the batch will run from their start."""
    if not batch.options.counts:
        return range(1, batch.total + 1)
    query = select(rows.c.key).where(within(rows.c.key, ids.key_range(batch.id)), _FROM_THE_START)
    return [*map(ids.row_number, tx.scalars(query.order_by(rows.c.key)))]


def first_to_run(tx: Transaction, batch: int, limit: int) -> dict[int, bool]:
    """The first candidates, and whether each has run before."""
    query = select(rows.c.key, rows.c.previous).where(within(rows.c.key, ids.key_range(batch)))
    found = tx.all(query.where(_FROM_THE_START).order_by(rows.c.key).limit(limit))
    return {ids.row_number(key): previous is not None for key, previous in found}


def tried(tx: Transaction, batch: int) -> list[int]:
    """The candidates that a pilot has started."""
    started = [ids.row_key(batch, row) for row in keys.started(tx, batch)]
    query = select(rows.c.key).where(among(rows.c.key, "keys"), _FROM_THE_START)
    return sorted(map(ids.row_number, tx.scalars(query, keys=started)))


def start(tx: Transaction, batch: int, numbers: Sequence[int]) -> None:
    schedule.start_rows(tx, NOBODY, batches.get(tx, batch, lock=True), numbers)


def sizes(tx: Transaction, batch: int, numbers: Sequence[int]) -> tuple[list[int], int]:
    """The length of these rows' prompts, and that of all the candidates' together."""
    length, keys = func.length(rows.c.opening), [ids.row_key(batch, number) for number in numbers]
    some = dict(tx.all(select(rows.c.key, length).where(among(rows.c.key, "keys")), keys=keys))
    bounds = ids.row_key(batch, 0), ids.row_key(batch, batches.get(tx, batch).total + 1)
    total = tx.scalar(select(func.sum(length)).where(within(rows.c.key, bounds), _FROM_THE_START))
    return [some[key] for key in keys], int(total or 0)
