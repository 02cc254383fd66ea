"""Each row's record, read a page at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from turnmill import codec
from turnmill.errors import InputError
from turnmill.ledger import batches, ratings, reports
from turnmill.ledger.change import StoredRun
from turnmill.ledger.database import Database
from turnmill.ledger.transaction import Transaction
from turnmill.money import usd
from turnmill.rows import Result, RowError, Status

_FIRST_PAGE = 16
_PAGE = 2000
_PAGE_BYTES = 8_000_000
_CANCELLED = RowError("cancelled", "The batch was cancelled.")


def read(database: Database, batch: int, numbers: Sequence[int]) -> Iterator[Result[Any]]:
    """Pages grow or shrink with the rows' size, so that long documents do not fill the memory."""
    start, size = 0, _FIRST_PAGE
    while some := numbers[start : start + size]:
        with database.reading() as tx:
            cancelled = batches.get(tx, batch).state == "cancelled"
            found = reports.outcomes(tx, batch, some)
            rated = ratings.between(tx, batch, min(some), max(some))
        for number, (row, run) in zip(some, found, strict=True):
            result = _result(number, row, run, cancelled)
            if number in rated:
                result = replace(result, ratings=ratings.shown(rated[number], result.output))
            yield result
        weight = sum(len(row) + len((run and run.output) or b"") for row, run in found)
        start, size = start + size, max(1, min(_PAGE, 4 * size, size * _PAGE_BYTES // weight))


def numbers_of(tx: Transaction, id: int, status: Status | None) -> Sequence[int]:
    """The rows that may have this status. It can change before they are read."""
    batch = batches.get(tx, id)
    if status == "failed":
        return reports.failed_rows(tx, id)
    if status in ("running", "waiting"):
        return list(reports.open_rows(tx, id))
    return range(batch.admitted + 1 if status == "pending" else 1, batch.total + 1)


def check_row(tx: Transaction, id: int, row: int) -> int:
    batch = batches.get(tx, id)
    if not 1 <= row <= batch.total:
        raise InputError(f"Batch {batch.name} has rows 1 to {batch.total:,}, and no row {row}.")
    return row


def _result(number: int, row: bytes, run: StoredRun | None, cancelled: bool) -> Result[Any]:
    data = codec.loads(row)
    if run is None:
        unstarted: Status = "cancelled" if cancelled else "pending"
        error = _CANCELLED if cancelled else None
        return Result(number, data, unstarted, None, error, 0.0, 0, 0, 0, 0, 0)
    status: Status = ("waiting" if run.holds else "running") if run.state == "open" else run.state
    return Result(
        number,
        data,
        status,
        None if run.output is None else codec.loads(run.output),
        RowError(run.error_kind, codec.loads(run.error or b'""')) if run.error_kind else None,
        None if run.unpriced else usd(run.cost),
        run.model_calls,
        run.tool_calls,
        run.tool_errors,
        run.input_tokens,
        run.output_tokens,
    )
