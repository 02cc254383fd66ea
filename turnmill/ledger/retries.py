"""Taking up ended runs again.

A run's next step follows from its records. So a retry sets aside the records that are to blame,
and lets a reconcile step find what is missing. Everything before them stands, and is paid once.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from msgspec import Struct
from sqlalchemy import delete, select, tuple_, update

from turnmill import codec
from turnmill.ledger import batches, ids
from turnmill.ledger.change import Change, StoredRun
from turnmill.ledger.tables import records, runs, steps
from turnmill.ledger.transaction import Transaction, among, columns, within
from turnmill.ledger.work import RAISED, NewStep, Record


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
        plan = _Plan(change, below[root], _raised if tool_errors else None)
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


def redo_calls(tx: Transaction, root: str, calls: Mapping[str, bool]) -> bool:
    """Reopen an ended row at the first of these failed calls, unless that repeats a side effect.

    `calls` says of each one's step whether its tool is safe to repeat.
    """
    family = _subtree(tx, root)
    change = Change(tx, family)
    plan = _Plan(change, family, lambda record: ids.step_id(*_key(record)) in calls)
    aside = list(plan.set_aside(root))
    if any(record.effect and not calls.get(ids.step_id(*_key(record))) for record in aside):
        return False
    plan.apply(aside)
    change.write()
    return True


def _raised(record: Record) -> bool:
    return record.outcome in RAISED


def _subtree(tx: Transaction, root: str) -> list[str]:
    children = select(runs.c.id).where(within(runs.c.id, ids.subtree_range(root)))
    return [root, *tx.scalars(children)]


_RECORDS = (
    select(*columns(records, Record))
    .where(among(records.c.run_id, "ids"))
    .order_by(records.c.turn, records.c.position)
)


class _Plan:
    """What a retry does to one row: which runs it reopens, and which it deletes.

    It goes back to the first tool call that is `chosen`, or else to what the row's end blamed.
    """

    def __init__(
        self, change: Change, family: list[str], chosen: Callable[[Record], bool] | None
    ) -> None:
        self.change = change
        self.chosen = chosen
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
            if child and (self.chosen or record.outcome == "failed"):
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
        places = codec.decode(run.blamed or b"[]", set[tuple[int, int]])
        blamed = [record for record in own if (record.turn, record.position) in places]
        if not self.chosen:
            return blamed, []
        # Children that were cancelled beside such a call go on from where they were.
        stopped = (
            blamed
            if run.state == "cancelled" and self._is_chosen_below(ids.root_of(run.id))
            else []
        )
        redone = [record for record in own if record in stopped or self._is_chosen(record)]
        if not redone:
            return [], []
        first = redone[0].turn
        return [r for r in redone if r.turn == first], [r for r in own if r.turn > first]

    def _is_chosen(self, record: Record) -> bool:
        if child := _child(record):
            return self._is_chosen_below(child)
        return self.chosen is not None and self.chosen(record)

    def _is_chosen_below(self, run: str) -> bool:
        return any(map(self._is_chosen, self.records[run]))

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
