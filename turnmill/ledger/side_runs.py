"""The trials that an estimate runs beside a pilot, and that its batch's budget pays for.

Each is a batch of its own, which the monthly caps count. Its money is booked to the pilot's batch
when it ends, and again by the next command, in case the estimate was killed.
"""

from contextlib import suppress

from turnmill.errors import TurnmillError
from turnmill.ledger import allowances, batches
from turnmill.ledger.batches import StoredBatch
from turnmill.ledger.transaction import Transaction


def fund(tx: Transaction, batch: int, trial: int) -> None:
    """Let a trial spend all that the batch's budget leaves."""
    pilot = close(tx, batch, trial)
    budget = None
    if pilot.ceiling is not None:
        left = pilot.ceiling - allowances.claimed(tx, batch)
        budget = pilot.options.side_runs[trial] + max(0, left)
    batches.amend(tx, trial, budget=budget)


def close(tx: Transaction, batch: int, *new: int) -> StoredBatch:
    """Book what a batch's trials may have spent, and let them spend no more. Locks the batch."""
    pilot = batches.get(tx, batch, lock=True)
    if trials := sorted({*pilot.options.side_runs, *new}):
        for trial in trials:
            with suppress(TurnmillError):  # It has been deleted, which gives nothing back.
                batches.get(tx, trial, lock=True)
                spent = pilot.options.side_runs[trial] = allowances.claimed(tx, trial)
                batches.amend(tx, trial, budget=None if pilot.budget is None else spent)
        batches.amend(tx, batch, options=pilot.options)
    return pilot
