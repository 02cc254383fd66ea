"""Taking up ended runs again.

A run's next step follows from its records. So a retry sets aside the records that are to blame,
and lets a reconcile step find what is missing. Everything before them stands, and is paid once.
"""

from collections.abc import Collection, Iterator, Sequence

from msgspec import Struct
from sqlalchemy import delete, select, tuple_, update

from turnmill import codec
from turnmill.errors import TurnmillError
from turnmill.ledger import batches, control, ids
from turnmill.ledger.change import Change, StoredRun
from turnmill.ledger.tables import records, runs, steps
from turnmill.ledger.tallies import totals
from turnmill.ledger.transaction import Transaction, among, columns, within
from turnmill.ledger.work import NewStep, Record

# A call that was refused before it ran, or by a person, would only be refused again.
_RAISED = ("error", "raised", "timeout")


class Retried(Struct):
    """Counts of rows. The last two were left as they are."""

    rows: int = 0
    would_repeat_side_effects: int = 0
    still_running: int = 0


def candidates(tx: Transaction, batch: int, kinds: Collection[str], tool_errors: bool) -> list[str]:
    """Rows that did not succeed or, with `tool_errors`, ended rows in which a tool call failed."""
    query = select(runs.c.id).where(runs.c.member == "").order_by(runs.c.row_key)
    if tool_errors:
        query = query.where(within(runs.c.id, ids.batch_range(batch)), runs.c.tool_errors > 0)
        query = query.where(runs.c.state != "open")
    else:
        keys = ids.row_key(batch, 0), ids.row_key(batch + 1, 0)
        query = query.where(within(runs.c.row_key, keys), runs.c.error_kind.is_not(None))
    return tx.scalars(query.where(runs.c.error_kind.in_(kinds)) if kinds else query)


def revive(tx: Transaction, id: int, everything: bool) -> int:
    """Let a batch run again. Returns how many rows were cancelled before they had started."""
    batch = batches.get(tx, id, lock=True)
    if batch.state != "cancelled":
        control.resume(tx, id)
        return 0
    if not everything:
        raise TurnmillError(
            f"Batch {batch.name} was cancelled, and can only be taken up again as a whole: "
            f"turnmill retry {batch.name}"
        )
    batches.amend(tx, id, state="active")
    return batch.total - totals(tx, [id])[id].started


def retry(
    tx: Transaction, roots: Sequence[str], report: Retried, tool_errors: bool, repeat: bool
) -> None:
    """Reopen rows, and count them in `report`. Only with `repeat` may a side effect be redone."""
    batch = batches.get(tx, ids.batch_of(roots[0]), lock=True)
    if batch.state == "cancelled":
        return
    if batch.state == "ended":
        batches.amend(tx, batch.id, state="active")
    below = {root: _subtree(tx, root) for root in roots}
    change = Change(tx, (run for family in below.values() for run in family))
    found = Retried()
    for root in roots:
        if root not in change.runs or change.runs[root].state == "open":
            continue
        if tx.scalar(select(steps.c.id).where(within(steps.c.id, ids.subtree_range(root)))):
            found.still_running += 1
            continue
        plan = _Plan(change, below[root], tool_errors)
        aside = list(plan.set_aside(root))
        if tool_errors and not aside:
            continue
        if not repeat and any(record.effect for record in aside):
            found.would_repeat_side_effects += 1
            continue
        plan.apply(aside)
        found.rows += 1
    change.write()
    # Counted last, because a deadlock before here would have all this done again.
    for name in Retried.__struct_fields__:
        setattr(report, name, getattr(report, name) + getattr(found, name))


def _subtree(tx: Transaction, root: str) -> list[str]:
    children = select(runs.c.id).where(within(runs.c.id, ids.subtree_range(root)))
    return [root, *tx.scalars(children)]


_RECORDS = (
    select(*columns(records, Record))
    .where(among(records.c.run_id, "ids"))
    .order_by(records.c.turn, records.c.position)
)


class _Plan:
    """What a retry does to one row: which runs it reopens, and which it deletes."""

    def __init__(self, change: Change, family: list[str], tool_errors: bool) -> None:
        self.change = change
        self.tool_errors = tool_errors
        self.records: dict[str, list[Record]] = {run: [] for run in family}
        for record in change.tx.load(Record, _RECORDS, ids=family):
            self.records[record.run_id].append(record)
        self.reopened: list[str] = []
        self.deleted: list[str] = []

    def set_aside(self, id: str) -> Iterator[Record]:
        self.reopened.append(id)
        redone, later = self._choose(self.change.runs[id])
        for record in redone:
            yield record
            child = _child(record)
            if child and (self.tool_errors or record.outcome == "failed"):
                yield from self.set_aside(child)
            elif child:
                yield from self._delete(child)
        for record in later:
            yield record
            if child := _child(record):
                yield from self._delete(child)

    def apply(self, aside: list[Record]) -> None:
        change, gone = self.change, {_key(record) for record in aside}
        for id in self.reopened:
            run = change.runs[id]
            change.reopen(run)
            kept = [record for record in self.records[id] if _key(record) not in gone]
            run.segment = max((r.turn for r in kept if r.kind == "segment"), default=0)
            if parent := change.runs.get(ids.run_of(id)):
                parent.turn, position = ids.place_of(id)
                parent.pending += 1
                change.add_step(parent.id, parent.turn, NewStep("child", position))
        for run in map(change.runs.__getitem__, self.reopened):
            if not run.pending:
                change.add_step(run.id, run.turn, NewStep("reconcile"))
        for record in aside:
            step = ids.step_id(*_key(record))
            change.note_attempt(step, 0, "retried", record.result)
            if record.kind == "tool":
                change.count_tool_call(record, -1)
        reopened = update(runs).where(among(runs.c.id, "ids")).values(retried_at=change.tx.now)
        change.tx.execute(reopened, ids=self.reopened)
        if gone:
            place = tuple_(records.c.run_id, records.c.turn, records.c.position)
            change.tx.execute(delete(records).where(place.in_(gone)))
        if self.deleted:
            change.tx.execute(delete(runs).where(among(runs.c.id, "ids")), ids=self.deleted)

    def _choose(self, run: StoredRun) -> tuple[list[Record], list[Record]]:
        """The records to do again, and those after them, which then no longer follow."""
        own = self.records[run.id]
        if not self.tool_errors:
            blamed = codec.decode(run.blamed or b"[]", set[tuple[int, int]])
            return [record for record in own if (record.turn, record.position) in blamed], []
        raised = [record for record in own if self._raised(record)]
        if not raised:
            return [], []
        first = raised[0].turn
        return [r for r in raised if r.turn == first], [r for r in own if r.turn > first]

    def _raised(self, record: Record) -> bool:
        if child := _child(record):
            return any(map(self._raised, self.records[child]))
        return record.outcome in _RAISED

    def _delete(self, id: str) -> Iterator[Record]:
        self.deleted.append(id)
        for record in self.records[id]:
            yield record
            if child := _child(record):
                yield from self._delete(child)


def _key(record: Record) -> tuple[str, int, int]:
    return record.run_id, record.turn, record.position


def _child(record: Record) -> str | None:
    return ids.step_id(*_key(record)) if record.kind == "child" else None
