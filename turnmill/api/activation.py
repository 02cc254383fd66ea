"""The one transaction in which loaded rows become a batch's own, and the batch goes on."""

import zlib
from typing import Any

from turnmill import codec, telemetry
from turnmill.api.indexes import index_own
from turnmill.api.notices.receivers import UNSIGNED
from turnmill.api.options import CEILINGS, SubmitOptions
from turnmill.errors import InputError
from turnmill.ledger import (
    allowances,
    batches,
    control,
    handover,
    holds,
    keys,
    notices,
    side_runs,
    streaks,
)
from turnmill.ledger.batches import StoredBatch
from turnmill.ledger.database import Database
from turnmill.ledger.notices import Receiver
from turnmill.ledger.transaction import Transaction


def activate(
    tx: Transaction,
    id: int,
    options: SubmitOptions,
    budget: int | None,
    *,
    rehearsal: bool,
    linked: int,
    replaces: StoredBatch | None = None,
    receiver: Receiver | None = None,
) -> list[str]:
    """Apply a command's options, and return notes for the user.

    The batch's first `linked` rows have already been joined to their earlier selves.
    """
    batch, notes = side_runs.close(tx, id), []
    how, sources = batch.options, {replaces.id} if replaces and not options.get("new") else set()
    # A rehearsal disturbs no other batch.
    if not rehearsal and how.counts:
        sources |= handover.link(tx, batch, 0 if how.rehearsal else linked)
        limited = options.get("limit") == batch.total
        if not how.key and (dropped := handover.drop_absent(tx, batch, limited)):
            notes.append(
                f"Unfinished rows that are no longer in the input, cancelled: {dropped:,}."
            )
    if not rehearsal:
        for sibling in keys.siblings(tx, batch) if how.counts else ():
            # As giving its own command again would, so that no apology for an outage is kept.
            if sibling.id in sources or streaks.to_redo(tx, sibling.id):
                control.resume(tx, sibling.id)
        handover.take_over(tx, batch)
    if budget is not None:
        allowances.set_budget(tx, id, budget)
    if receiver:
        notices.subscribe(tx, id, receiver)
        notes += [] if receiver.signed else [UNSIGNED]
        if variable := receiver.variable:
            notes.append(f"Set {variable} on any workers too, since its URL is not stored.")
    if priority := options.get("priority"):
        batches.amend(tx, id, priority=priority)
    # Rows may have been taken from another batch's pilot too.
    if not rehearsal and (how.rehearsal or sources):
        holds.end_rehearsal(tx, id)
    how.rehearsal, how.revision = rehearsal, zlib.crc32(codec.dumps(batches.definition(tx, id)))
    # What a later command leaves out stays as it was.
    how.traceparent = telemetry.current_traceparent() or how.traceparent
    how.economy |= options.get("economy", False)
    if options.get("repeat_side_effects"):
        how.lifted_at = how.lifted_at or tx.now
    given: dict[str, Any] = {name: options.get(option) for option, name in CEILINGS.items()}
    how.ceilings = (how.ceilings or {}) | {k: v for k, v in given.items() if v} or None
    batches.amend(tx, id, options=how)
    if batch.state in ("loading", "ended"):
        batches.amend(tx, id, state="active")
    else:
        control.resume(tx, id)
    for source in sorted(sources):
        # A person stopped that work, and a new export is no reason to go on with it.
        if (pause := batches.get(tx, source, deleted=True).pause) and pause.cause == "person":
            control.pause(tx, id, pause)
    return notes


def start_rehearsed(database: Database, id: int, budget: int | None) -> list[str]:
    """Begin the real run of a batch that was estimated, without reading its input again."""
    agent = database.read(batches.get, id).agent
    with database.exclusive(f"agent {agent}"):
        batch = database.read(batches.get, id)
        if not batch.options.rehearsal:
            return []
        if database.read(keys.is_overtaken, batch):
            raise InputError(
                f"{agent} has had a newer batch since {batch.name} was estimated, so other rows "
                "may be left to run. Give the input again."
            )
        notes = database.write(activate, id, {}, budget, rehearsal=False, linked=0)
        if batch.options.key:
            index_own(database, batch)
        return notes
