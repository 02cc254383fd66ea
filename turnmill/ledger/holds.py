"""Tool calls that wait for a person, and what the person decides."""

from collections.abc import Collection
from typing import Literal

from msgspec import Struct
from sqlalchemy import select

from turnmill import codec
from turnmill.ledger import ids
from turnmill.ledger.change import Change
from turnmill.ledger.tables import batches, decisions, steps
from turnmill.ledger.transaction import Transaction, within
from turnmill.ledger.work import HOLDS, Hold, StoredStep, Wait
from turnmill.tools import ToolResult

Verdict = Literal["approved", "rejected", "supplied"]


class Held(Struct):
    id: str
    batch: str
    name: str
    input: bytes
    reason: Hold
    note: bytes
    since: float


class Decision(Struct):
    step_id: str
    hold: str
    verdict: Verdict
    person: bytes
    reason: bytes
    at: float


def held(tx: Transaction, batch: int | None = None, limit: int | None = None) -> list[Held]:
    """Oldest first."""
    c = steps.c
    query = select(c.id, batches.c.name, c.name, c.input, c.reason, c.note, c.since)
    query = query.join_from(steps, batches, batches.c.id == c.batch_id).where(c.reason.in_(HOLDS))
    if batch is not None:
        query = query.where(within(c.id, ids.batch_range(batch)))
    return tx.load(Held, query.order_by(c.since, c.id).limit(limit))


def decide(
    tx: Transaction, step_ids: Collection[str], verdict: Verdict, person: str, text: str = ""
) -> list[str]:
    """Decide those of the calls that are still held, and return their ids.

    `text` is the reason for the decision, or the result that the person supplies.
    """
    change = Change(tx, map(ids.run_of, step_ids))
    waiting = [step for step in change.lock_steps(step_ids).values() if step.reason in HOLDS]
    who, why = codec.dumps(person), codec.dumps(text)
    made = [Decision(step.id, str(step.reason), verdict, who, why, tx.now) for step in waiting]
    for step in waiting:
        if verdict == "approved":
            step.approved = True
            change.put_back(step, Wait("due", delay=0))
        else:
            _settle(change, step, verdict, text)
    change.write()
    tx.write("insert", decisions, made)
    return [step.id for step in waiting]


def _settle(change: Change, step: StoredStep, verdict: Verdict, text: str) -> None:
    if verdict == "supplied":
        record = step.record(codec.dumps(ToolResult(text)), "ok", effect=True)
    else:
        result = ToolResult(f"A person rejected this call. {text}".strip(), "error")
        record = step.record(codec.dumps(result), "rejected", effect=step.reason == "crash")
    change.remove(step)
    change.append(record)
    change.join(change.runs[record.run_id])


def end_rehearsal(tx: Transaction, batch: int) -> None:
    """Let the calls that a rehearsal held go on, to their approval rules if they have any."""
    query = select(steps.c.id).where(within(steps.c.id, ids.batch_range(batch)))
    step_ids = tx.scalars(query.where(steps.c.reason == "rehearsal"))
    change = Change(tx, map(ids.run_of, step_ids))
    for step in change.lock_steps(step_ids).values():
        if step.reason == "rehearsal":
            change.put_back(step, Wait("due", delay=0))
    change.write()
