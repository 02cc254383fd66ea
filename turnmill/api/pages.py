"""Batches and their rows a page at a time, and how a batch got to where it is."""

from collections.abc import Sequence
from itertools import accumulate

from msgspec import Struct

from turnmill.api.status import Progress, State
from turnmill.ledger import batches, evaluations, pages, reports, tallies
from turnmill.ledger.database import Database
from turnmill.ledger.transaction import Transaction
from turnmill.money import usd
from turnmill.rows import Status

BATCHES_A_PAGE = 25
# A search looks this far, and then further. If that does not fill the page, the next page goes on.
_REACHES = (500, 10_000)
_SAMPLE = 500


class BatchSummary(Struct):
    name: str
    agent: str
    state: State
    total: int
    succeeded: int
    failed: int
    held_calls: int
    cost_usd: float | None
    created_at: float


class BatchPage(Struct):
    """Newest first. Pass `next` as `before` for older ones."""

    batches: list[BatchSummary]
    next: int | None


class Moment(Struct):
    at: float
    ended_rows: float
    cost_usd: float


class Timeline(Struct):
    """Running totals, with each row's cost counted when it ends.

    Unless `exact`, they are estimated from evenly spaced rows, and scaled to the true totals.
    """

    moments: list[Moment]
    exact: bool


def batch_page(database: Database, before: int | None) -> BatchPage:
    with database.reading() as tx:
        found = pages.batches_before(tx, before, BATCHES_A_PAGE + 1)
        shown = found[:BATCHES_A_PAGE]
        summaries = [_summary(Progress(tx, database, batch.id)) for batch in shown]
    return BatchPage(summaries, shown[-1].id if len(found) > len(shown) else None)


def _summary(progress: Progress) -> BatchSummary:
    batch, tally = progress.batch, progress.tally
    counts = batch.total, tally.succeeded, tally.failed, progress.held
    cost = None if tally.unpriced else usd(tally.cost)
    return BatchSummary(batch.name, batch.agent, progress.state, *counts, cost, batch.created_at)


def evaluated(database: Database) -> list[batches.StoredBatch]:
    """The batches that have an evaluation's report, newest first."""
    return database.read(evaluations.listed)


def row_page(
    tx: Transaction, id: int, status: Status | None, kind: str | None, after: int, limit: int
) -> tuple[Sequence[int], int | None]:
    """The numbers of the next rows that match, and the `after` of the next page if there is one.

    Only failed rows have a `kind`, so one stands in for the status.
    """
    batch, status = batches.get(tx, id), "failed" if kind else status
    for reach in _REACHES:
        found, searched_to = _search(tx, batch, status, kind, after, reach)
        if len(found) > limit:
            return found[:limit], found[limit - 1]
        if searched_to >= batch.total:
            return found, None
    return found, searched_to


def _search(
    tx: Transaction,
    batch: batches.StoredBatch,
    status: Status | None,
    kind: str | None,
    after: int,
    reach: int,
) -> tuple[Sequence[int], int]:
    if status in ("running", "waiting"):
        live = reports.open_rows(tx, batch.id).items()
        return [n for n, held in live if n > after and held == (status == "waiting")], batch.total
    if status is None:
        return range(after + 1, batch.total + 1), batch.total
    unstarted: Status = "cancelled" if batch.state == "cancelled" else "pending"
    tail = range(max(after, batch.admitted) + 1, batch.total + 1) if status == unstarted else ()
    if status == "pending":
        return tail, batch.total
    if status == "succeeded":
        last = last_started(tx, batch)
        runs = pages.glimpses(tx, batch.id, range(after + 1, min(after + reach, last) + 1))
        searched_to = after + reach if after + reach < last else batch.total
    else:
        runs = pages.unsuccessful(tx, batch.id, after, reach)
        searched_to = runs[-1].row if len(runs) == reach else batch.total
    found = [run.row for run in runs if run.state == status and kind in (None, run.error_kind)]
    return [*found, *tail[:reach]] if searched_to == batch.total else found, searched_to


def last_started(tx: Transaction, batch: batches.StoredBatch) -> int:
    """No later row has a run. A pilot starts rows out of order, so then it could be any."""
    started = tallies.totals(tx, [batch.id])[batch.id].started
    return batch.total if started > batch.admitted else batch.admitted


def timeline(tx: Transaction, id: int) -> Timeline:
    batch, tally = batches.get(tx, id), tallies.totals(tx, [id])[id]
    last = last_started(tx, batch)
    stride = -(-last // _SAMPLE) or 1
    runs = pages.glimpses(tx, id, range(1, last + 1, stride))
    if not runs:
        return Timeline([], exact=True)
    # What open rows have cost so far is counted now.
    ends = sorted((run.ended_at or tx.now, run.ended_at is not None, run.cost) for run in runs)
    times, ended, costs = zip(*ends, strict=True)
    per_row, per_cost = tally.ended / (sum(ended) or 1), usd(tally.cost) / (sum(costs) or 1)
    totals = zip(times, accumulate(ended), accumulate(costs), strict=True)
    moments = [Moment(at, rows * per_row, cost * per_cost) for at, rows, cost in totals]
    return Timeline([Moment(min(run.started_at for run in runs), 0, 0), *moments], stride == 1)
