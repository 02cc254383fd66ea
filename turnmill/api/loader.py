"""Turning rows into prompts, and storing them in short transactions."""

from collections.abc import Iterable
from typing import Any, NoReturn

from turnmill import codec
from turnmill.agents.intake import Intake
from turnmill.agents.member import AnyAgent
from turnmill.agents.moves import Opening
from turnmill.errors import InputError
from turnmill.ledger import batches, ids
from turnmill.ledger.batches import Input, StoredBatch
from turnmill.ledger.database import Database
from turnmill.ledger.workspaces import Blob
from turnmill.rows import Row

_CHUNK_ROWS = 5000
_CHUNK_BYTES = 4_000_000


class Loader:
    """Checks the rows that a batch already has against the input, and stores the rest unseen."""

    def __init__(self, database: Database, batch: StoredBatch, agent: AnyAgent[Any]) -> None:
        self._database, self._batch, self._intake = database, batch, Intake(agent)
        self._inputs: list[Input] = []
        self._blobs: dict[str, Blob] = {}
        self._bytes = 0

    def load(self, rows: Iterable[Row]) -> int:
        """Returns the new total."""
        batch, count, bad, first_problem = self._batch, 0, 0, ""
        self._database.write(batches.drop_rows_after, batch.id, batch.total)
        stored = batches.stored_rows(self._database, batch)
        for count, row in enumerate(rows, 1):
            opening = self._open(row)
            if opening.problem:
                bad, first_problem = bad + 1, first_problem or f"{row.place}: {opening.problem}"
            new = Input(ids.row_key(batch.id, count), codec.dumps(row.data), codec.dumps(opening))
            if count <= batch.total:
                self._compare(row, count, new, next(stored))
                self._blobs.clear()
            else:
                self._add(new)
        if count < batch.total:
            self._differs(f"it has {batch.total:,} rows, and this input gives only {count:,}")
        if bad == count:
            raise InputError(f"No row can be made into a prompt. {first_problem}")
        self._flush()
        return count

    def _open(self, row: Row) -> Opening:
        opening, files = self._intake.open(row)
        for digest, data in files.items():
            if digest not in self._blobs:
                self._blobs[digest] = Blob(self._batch.id, digest, data)
                self._bytes += len(data)
        return opening

    def _compare(self, row: Row, number: int, new: Input, old: Input) -> None:
        if new.input != old.input and codec.loads(new.input) != codec.loads(old.input):
            self._differs(f"its row {number:,} is not the same as {row.place}")
        if new.opening != old.opening:
            self._differs(f"the prompt or the attachments of row {number:,} have changed")

    def _differs(self, how: str) -> NoReturn:
        raise InputError(
            f"Batch {self._batch.name} exists, but {how}. "
            "Start afresh with --new, or keep both with --name."
        )

    def _add(self, new: Input) -> None:
        self._inputs.append(new)
        self._bytes += len(new.input) + len(new.opening)
        if len(self._inputs) >= _CHUNK_ROWS or self._bytes >= _CHUNK_BYTES:
            self._flush()

    def _flush(self) -> None:
        self._database.write(batches.add_rows, self._inputs, list(self._blobs.values()))
        self._inputs, self._blobs, self._bytes = [], {}, 0
