"""Questions that change nothing: progress, results and transcripts."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct
from sqlalchemy import ColumnElement, bindparam, func, or_, select

from turnmill import codec
from turnmill.ledger import id_sql, ids
from turnmill.ledger.holds import Decision
from turnmill.ledger.tables import IS_FOLLOWING, attempts, decisions, records, rows, runs, steps
from turnmill.ledger.transaction import Transaction, among, columns, within
from turnmill.ledger.work import HOLDS, Kind, Reason, Record, StoredRun

# Errors are grouped from at most this many rows, so that `status` stays quick on any batch.
_ERROR_SAMPLE = 20_000


class StepGroup(Struct):
    """Live steps that are alike. `reserved` is their sum, and `least_reserved` the smallest."""

    state: str
    reason: Reason | None
    kind: Kind
    tool_queue: str
    count: int
    since: float
    reserved: int
    least_reserved: int
    latest: float = 0


class ErrorGroup(Struct):
    kind: str
    rows: int
    example_row: int
    message: str


class LiveStep(Struct):
    id: str
    kind: Kind
    name: str
    input: bytes | None
    state: str
    reason: Reason | None
    note: bytes | None
    hold_id: str | None


class Attempt(Struct):
    step_id: str
    attempt: int
    kind: str
    note: bytes
    lost: int
    at: float


class Family(Struct):
    """All that the ledger holds about one row. `members` maps run ids to paths and openings."""

    opening: bytes
    members: dict[str, tuple[str, bytes]]
    records: list[Record]
    steps: list[LiveStep]
    attempts: list[Attempt]
    decisions: list[Decision]


_INPUTS = select(rows.c.key, rows.c.input, id_sql.HOME).where(among(rows.c.key, "keys"))
_RUNS = select(*columns(runs, StoredRun)).where(among(runs.c.id, "ids"))
_ALIKE = steps.c.state, steps.c.reason, steps.c.kind, steps.c.tool_queue
_STEP_GROUPS = (
    select(*_ALIKE, func.count(), func.min(steps.c.since))
    .add_columns(func.sum(steps.c.reserved), func.min(steps.c.reserved), func.max(steps.c.since))
    .where(within(steps.c.id, (bindparam("after"), bindparam("before"))))
    .group_by(*_ALIKE)
)
_LAST_START_OR_END = select(func.coalesce(runs.c.ended_at, runs.c.started_at)).where(
    runs.c.id == bindparam("run")
)


def step_groups(tx: Transaction, batch: int) -> list[StepGroup]:
    after, before = ids.batch_range(batch)
    groups = tx.load(StepGroup, _STEP_GROUPS, after=after, before=before)
    for group in groups:
        group.reserved = int(group.reserved)
    return groups


def last_start_or_end(tx: Transaction, batch: int, row: int) -> float:
    return float(tx.scalar(_LAST_START_OR_END, run=ids.root_run(batch, row)) or 0)


def without_answer(batch: int, after: int = 0) -> ColumnElement[bool]:
    """Selects the runs of rows that failed or were cancelled."""
    keys = ids.row_key(batch, after), ids.row_key(batch + 1, 0)
    return within(runs.c.row_key, keys) & runs.c.error_kind.is_not(None) & (runs.c.member == "")


def error_groups(tx: Transaction, batch: int) -> list[ErrorGroup]:
    """Failed rows by cause, commonest first."""
    failed = select(runs.c.error_kind, runs.c.row_key).where(without_answer(batch))
    failed = failed.where(runs.c.state == "failed").order_by(runs.c.row_key)
    sample = failed.limit(_ERROR_SAMPLE).subquery()
    by_kind = select(sample.c.error_kind, func.count(), func.min(sample.c.row_key))
    groups = []
    for kind, count, key in tx.all(by_kind.group_by(sample.c.error_kind)):
        row = ids.row_number(key)
        error = tx.scalar(select(runs.c.error).where(runs.c.id == ids.root_run(batch, row)))
        groups.append(ErrorGroup(kind, count, row, codec.loads(error)))
    return sorted(groups, key=lambda group: (-group.rows, group.kind))


def failed_rows(tx: Transaction, batch: int) -> list[int]:
    query = select(runs.c.row_key).where(without_answer(batch), runs.c.state == "failed")
    return [ids.row_number(key) for key in tx.scalars(query.order_by(runs.c.row_key))]


def open_rows(tx: Transaction, batch: int) -> dict[int, bool]:
    """The rows with live steps or a run to follow, in order, and whether each is held."""
    live = select(steps.c.id, steps.c.reason).where(within(steps.c.id, ids.batch_range(batch)))
    holds: Counter[int] = Counter()
    for id, reason in tx.all(live):
        holds[ids.row_of(id)] += reason in HOLDS
    following = select(rows.c.key, runs.c.holds).outerjoin_from(
        rows, runs, runs.c.id == id_sql.root_in(rows.c.home)
    )
    for key, held in tx.all(following.where(IS_FOLLOWING, rows.c.kept_in == batch)):
        holds[ids.row_number(key)] += held or 0
    return {row: holds[row] > 0 for row in sorted(holds)}


def outcomes(
    tx: Transaction, batch: int, numbers: Sequence[int]
) -> list[tuple[bytes, StoredRun | None]]:
    """Each row's input, and the run that answers it if that has started."""
    keys = [ids.row_key(batch, number) for number in numbers]
    found = {key: (row, ids.root_of_key(home)) for key, row, home in tx.all(_INPUTS, keys=keys)}
    roots = [root for _, root in found.values()]
    started = {run.id: run for run in tx.load(StoredRun, _RUNS, ids=roots)}
    return [(row, started.get(root)) for row, root in map(found.__getitem__, keys)]


def home_of(tx: Transaction, batch: int, row: int) -> str:
    """The id of the run that answers a row."""
    return ids.root_of_key(
        tx.scalar(select(id_sql.HOME).where(rows.c.key == ids.row_key(batch, row)))
    )


def family(tx: Transaction, batch: int, row: int) -> Family:
    root = home_of(tx, batch, row)
    below = ids.subtree_range(root)
    opening = tx.scalar(select(rows.c.opening).where(rows.c.key == ids.row_key_of(root)))
    children = select(runs.c.id, runs.c.member, runs.c.opening).where(within(runs.c.id, below))
    members = {root: ("", opening)} | {id: (path, text) for id, path, text in tx.all(children)}
    own = or_(records.c.run_id == root, within(records.c.run_id, below))
    done = select(*columns(records, Record)).where(own).order_by(records.c.turn, records.c.position)
    live = select(*columns(steps, LiveStep)).where(within(steps.c.id, below))
    tried = select(*columns(attempts, Attempt)).where(within(attempts.c.step_id, below))
    decided = select(*columns(decisions, Decision)).where(within(decisions.c.step_id, below))
    return Family(
        opening,
        members,
        tx.load(Record, done),
        tx.load(LiveStep, live),
        tx.load(Attempt, tried.order_by(attempts.c.id)),
        tx.load(Decision, decided.order_by(decisions.c.id)),
    )


def latest_note(tx: Transaction, batch: int, reason: Reason) -> str:
    query = select(steps.c.note).where(within(steps.c.id, ids.batch_range(batch)))
    note = tx.scalar(query.where(steps.c.reason == reason).order_by(steps.c.since.desc()).limit(1))
    return str(codec.loads(note)) if note else ""
