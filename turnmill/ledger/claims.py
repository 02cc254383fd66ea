"""Claim, work, commit: the two ends of a step."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec import Struct
from sqlalchemy import Integer, bindparam, cast, delete, func, select, update

from turnmill import codec
from turnmill.ledger import effects, ids, leases, workspaces
from turnmill.ledger.change import Change
from turnmill.ledger.tables import UNDER_WAY, attempts, batches, gates, records, rows, runs, steps
from turnmill.ledger.transaction import Transaction, among, columns, pairs
from turnmill.ledger.work import (
    Bookmark,
    Commit,
    End,
    History,
    Record,
    Ring,
    StoredStep,
    Take,
    Turn,
    Wait,
    Work,
)

_STARTABLE = (
    among(steps.c.id, "ids"),
    steps.c.state == "ready",
    select(batches.c.state).where(batches.c.id == steps.c.batch_id).scalar_subquery() == "active",
)
_PEEK = select(*columns(steps, StoredStep)).where(*_STARTABLE)
_CLAIM = (
    update(steps)
    .where(*_STARTABLE)
    .values(state="running", owner=bindparam("worker"), attempt=steps.c.attempt + 1, reserved=0)
    .returning(*columns(steps, StoredStep))
)
_RUNS = (
    select(runs.c.id, runs.c.member, rows.c.input, func.coalesce(runs.c.opening, rows.c.opening))
    .add_columns(func.coalesce(runs.c.retried_at, runs.c.started_at), runs.c.segment)
    .join_from(runs, rows, rows.c.key == runs.c.row_key)
    .where(among(runs.c.id, "ids"))
)
_SINCE = pairs("since")
_RECORDS = select(*columns(records, Record)).join_from(
    _SINCE,
    records,
    (records.c.run_id == _SINCE.c.key) & (records.c.turn >= cast(_SINCE.c.value, Integer)),
)
_CHILDREN = select(runs.c.id, runs.c.member, runs.c.opening).where(among(runs.c.id, "ids"))
_INPUTS = select(rows.c.key, rows.c.input).where(among(rows.c.key, "keys"))


class _Reservation(Struct):
    id: str
    reserved: int


class _Declaration(Struct):
    id: str
    repeatable: bool


class _Gate(Struct):
    name: str
    next_at: float


def peek(tx: Transaction, step_ids: Collection[str]) -> dict[str, StoredStep]:
    """Those of the steps that could be claimed now."""
    return {step.id: step for step in tx.load(StoredStep, _PEEK, ids=step_ids)} if step_ids else {}


def claim(tx: Transaction, worker: str, reservations: Mapping[str, int]) -> dict[str, StoredStep]:
    """Start a new attempt at each step that is ready, noting the most that it can cost."""
    if not reservations:
        return {}
    claimed = tx.load(StoredStep, _CLAIM, ids=reservations, worker=worker)
    for step in claimed:
        step.reserved = reservations[step.id]
    tx.write("update", steps, [_Reservation(s.id, s.reserved) for s in claimed if s.reserved])
    return {step.id: step for step in claimed}


def declare(tx: Transaction, claimed: Iterable[tuple[Work, bool]]) -> None:
    """Note whether the code that starts each call allows a repeat, which recovery then goes by."""
    changed = []
    for work, repeatable in claimed:
        if work.step.repeatable != repeatable:
            work.step.repeatable, work.redeclared = repeatable, True
            changed.append(_Declaration(work.step.id, repeatable))
    tx.write("update", steps, changed)


def claim_through_gate(
    tx: Transaction,
    lease: str,
    seen: StoredStep,
    take: Take,
    tool: str,
    at_once: int | None,
    per_minute: float | None,
) -> Work | float | None:
    """Claim a call within its tool's fleet-wide limits, or give the seconds to wait for them."""
    if leases.serial(tx, lease) is None:
        return None
    if not peek(tx, [seen.id]):
        # This very claim may have been made already, and its reply lost.
        mine = steps.c.owner == lease, steps.c.attempt > seen.attempt, steps.c.state == "running"
        query = select(*columns(steps, StoredStep)).where(steps.c.id == seen.id, *mine)
        return _gated_work(tx, next(iter(tx.load(StoredStep, query)), None), seen, take)
    tx.write("ensure", gates, [_Gate(tool, 0)])
    next_at = tx.scalar(select(gates.c.next_at).where(gates.c.name == tool).with_for_update())
    if next_at > tx.now:
        return float(next_at - tx.now)
    if at_once:
        calls = steps.c.state == "running", steps.c.name.endswith(f"/{tool}", autoescape=True)
        if tx.scalar(select(func.count()).where(UNDER_WAY, *calls)) >= at_once:
            return 0.05
    if per_minute:
        # A caller always comes a little after its time. That much is not held against the next.
        tx.write("update", gates, [_Gate(tool, max(next_at, tx.now - 0.05) + 60 / per_minute)])
    return _gated_work(tx, claim(tx, lease, {seen.id: 0}).get(seen.id), seen, take)


def _gated_work(
    tx: Transaction, step: StoredStep | None, seen: StoredStep, take: Take
) -> Work | None:
    if step is None:
        return None
    key = ids.row_key_of(step.id)
    work = Work(step, time.monotonic(), row=inputs(tx, [key])[key])
    work.redeclared = seen.repeatable != take.repeatable
    declare(tx, [(work, bool(take.repeatable))])
    effects.consult(tx, [(work, take.intent)] if take.intent else [])
    return work


def is_running(tx: Transaction, step: StoredStep) -> bool:
    mine = steps.c.owner == step.owner, steps.c.attempt == step.attempt, steps.c.state == "running"
    return tx.scalar(select(steps.c.id).where(steps.c.id == step.id, *mine)) is not None


def histories(tx: Transaction, wanted: Mapping[str, Bookmark | None]) -> dict[str, History]:
    """The histories of runs, each from its bookmark if that still holds."""
    if not wanted:
        return {}
    found, since = {}, {}
    for id, member, row, opening, edition, segment in tx.all(_RUNS, ids=wanted):
        found[id] = history = History(id, member, row, opening, [], edition)
        since[id] = segment
        if (mark := wanted[id]) and mark.edition == edition and mark.turn > segment:
            history.continues, since[id] = True, mark.turn
    children = {}
    for record in sorted(tx.load(Record, _RECORDS, since=codec.dumps(since).decode()), key=_place):
        found[record.run_id].records.append(record)
        if record.kind == "child":
            children[ids.step_id(record.run_id, *_place(record))] = record
    for id, member, opening in tx.all(_CHILDREN, ids=children) if children else ():
        children[id].name, children[id].input = member, opening
    return found


def _place(record: Record) -> tuple[int, int]:
    return record.turn, record.position


def inputs(tx: Transaction, keys: Collection[int]) -> dict[int, bytes]:
    return dict(tx.all(_INPUTS, keys=keys)) if keys else {}


def commit(
    tx: Transaction, worker: str, commits: Sequence[Commit]
) -> tuple[dict[str, Commit], list[Ring]]:
    """Record what steps did. Returns the accepted commits by step, and the steps that follow."""
    if not commits:
        return {}, []
    change = Change(tx, (ids.run_of(commit.step.id) for commit in commits), worker)
    current = change.lock_steps(commit.step.id for commit in commits)
    accepted = {}
    for commit in commits:
        step = current.get(commit.step.id)
        if step and step.id not in accepted and _is_current(commit, step):
            _apply(change, commit, step)
            accepted[step.id] = commit
    return accepted, change.write()


def _is_current(commit: Commit, step: StoredStep) -> bool:
    """A late result is accepted unless a newer attempt has started."""
    mine = commit.step
    if (mine.owner, mine.attempt) != (step.owner, step.attempt):
        return False
    # Without a result there is nothing to save from a step that was recovered or approved since.
    return bool(commit.records) or (step.state, step.approved) == (mine.state, mine.approved)


def _apply(change: Change, commit: Commit, step: StoredStep) -> None:
    run, then = change.runs[ids.run_of(step.id)], commit.then
    _account(change, commit, step)
    if isinstance(then, Wait) and run.state == "open":
        change.put_back(step, then)
        return
    change.remove(step)
    for record in commit.records:
        change.append(record)
    if commit.files:
        workspaces.save(change.tx, ids.root_of(step.id), commit.files)
    # A run that was cancelled meanwhile keeps the result, and goes no further.
    if run.state != "open":
        return
    if isinstance(then, Turn):
        change.open_turn(run, then)
    elif isinstance(then, End):
        change.end(run, then)
    else:
        change.join(run)


def _account(change: Change, commit: Commit, step: StoredStep) -> None:
    tally = change.tally(step.id, step.owner)
    if step.state != commit.step.state:
        # The attempt was written off as lost, and has turned up after all.
        written_off = attempts.c.step_id == step.id, attempts.c.attempt == step.attempt
        undo = delete(attempts).where(*written_off, attempts.c.kind == "lost")
        tally.lost -= sum(change.tx.scalars(undo.returning(attempts.c.lost)))
    tally.lost += commit.lost
    if commit.remark:
        change.note_attempt(step.id, step.attempt, "recorded", codec.dumps(commit.remark))
    if commit.bill:
        change.charge(step, commit.bill)
    # Of the many tries in an outage, the first is enough to tell of it.
    first = step.attempt == 1 and commit.failure and not commit.failure.throttled
    if commit.failure and (commit.failure.counts or commit.lost or commit.bill or first):
        step.failures += commit.failure.counts
        note = codec.dumps(commit.failure.message)
        change.note_attempt(step.id, step.attempt, "failed", note, commit.lost)
