"""How many rows of each batch may be running."""

from collections.abc import Iterable, Mapping

from turnmill.agents.definition import Definition
from turnmill.ledger import batches
from turnmill.ledger.batches import StoredBatch
from turnmill.ledger.reports import StepGroup
from turnmill.ledger.tallies import Tally
from turnmill.ledger.transaction import Transaction
from turnmill.ledger.work import HOLDS
from turnmill.providers import Usage, tariff

# What a row is taken to cost, in worst-case calls, until one has ended.
_FIRST_GUESS = 3


def fair_shares(capacity: int, demands: Mapping[int, tuple[int, int]]) -> dict[int, int]:
    """Share a capacity by priority, given each batch's priority and the rows that it could run.

    What a small batch cannot use goes to the others, and every batch gets at least one row.
    """
    shares = {}
    weight = sum(priority for priority, _ in demands.values())
    for batch in sorted(demands, key=lambda batch: demands[batch][1] / demands[batch][0]):
        priority, rows = demands[batch]
        share = min(rows, capacity * priority // weight)
        shares[batch] = max(1, share)
        capacity, weight = capacity - share, weight - priority
    return shares


def first_reservation(definition: Definition, economy: bool) -> int:
    """About what a call must reserve, before any has been made."""
    costs = [0]
    for member in definition.members.values():
        if member.setup and (prices := tariff(member.setup.model)):
            costs.append(prices.cost(Usage(output_tokens=member.max_tokens), economy=economy))
    return max(costs)


def affordable(budget: int, tally: Tally, reservation: int) -> int:
    """How many rows the rest of a budget can see through to their end, but at least one.

    The window narrows as the money runs out, so the last of it goes to finishing started rows.
    """
    # Where a server reports no usage, all that a row costs is booked as lost.
    typical = tally.spent if tally.unpriced else tally.cost
    per_row = typical // tally.ended if tally.ended else _FIRST_GUESS * reservation
    return max(1, (budget - tally.spent) // max(1, reservation + per_row))


def size(batch: StoredBatch, tally: Tally, reservation: int) -> int:
    """How many rows of a batch could be running now, given workers enough."""
    rows = tally.running + (0 if batch.options.rehearsal else batch.total - tally.started)
    return rows if batch.budget is None else min(rows, affordable(batch.budget, tally, reservation))


def startable(batch: StoredBatch, tally: Tally, reservation: int) -> int:
    """How many more rows of a batch could start now."""
    return max(0, size(batch, tally, reservation) - tally.running)


def is_stalled(groups: Iterable[StepGroup]) -> bool:
    """Whether every started row waits for money or for a person."""
    return all(group.reason in (*HOLDS, "child", "budget") for group in groups)


def has_room(tx: Transaction, batch: StoredBatch, tally: Tally) -> bool:
    """Whether a stalled batch can afford another row, beside those that are too dear for it.

    Workers and `status` both go by this, so that a batch is said to have stopped only when it has.
    """
    if batch.budget is None:
        return False
    reservation = first_reservation(batches.definition(tx, batch.id), batch.options.economy)
    return startable(batch, tally, reservation) > 0
