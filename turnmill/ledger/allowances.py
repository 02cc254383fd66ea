"""A batch's budget, shared out among workers.

A worker's allowance is a ceiling on all that it spends or loses on the batch. Under the batch's
lock, the allowances never add up to more than the budget, and a worker sends no call that its
allowance does not cover. Setting an allowance twice does no harm, so a lost reply is no trouble.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from msgspec import Struct
from sqlalchemy import bindparam, select

from turnmill.errors import TurnmillError
from turnmill.ledger import batches, leases, schedule
from turnmill.ledger.tables import tallies
from turnmill.ledger.tallies import money_left
from turnmill.ledger.transaction import Transaction
from turnmill.money import dollars

_SHARES = select(tallies.c.worker_id, tallies.c.cost + tallies.c.lost, tallies.c.allowance).where(
    tallies.c.batch_id == bindparam("batch")
)


class _Allowance(Struct):
    batch_id: int
    worker_id: str
    allowance: int


class Draw(Struct):
    """`left` is the budget less all that is spent or lost, or None if there is no budget."""

    allowance: int
    left: int | None


def share(committed: int, needs: Sequence[int], cushion: int, limit: int | None) -> int:
    """An allowance that covers what is `committed`, and as many whole `needs` as fit under `limit`.

    Part of a need is of no use to one worker and may be what another lacks. The cushion spares a
    busy worker most of its draws, and shrinks to nothing as the budget runs out.
    """
    if limit is None:
        return committed + sum(needs) + cushion
    covered = max(committed, *(s for s in accumulate(needs, initial=committed) if s <= limit), 0)
    if covered < committed + sum(needs):
        return covered
    return covered + max(0, min(cushion, (limit - covered) // 16))


def draw(
    tx: Transaction, lease: str, batch: int, committed: int, needs: Sequence[int], cushion: int
) -> Draw | None:
    """Set a worker's allowance. None if its lease has ended."""
    if leases.serial(tx, lease) is None:
        return None
    budget = batches.get(tx, batch, lock=True).budget
    shares = tx.all(_SHARES, batch=batch)
    limit = money_left(budget, _promised(each for each in shares if each[0] != lease))
    allowance = share(committed, needs, cushion, limit)
    allow(tx, batch, lease, allowance)
    return Draw(allowance, money_left(budget, _spent(shares)))


def allow(tx: Transaction, batch: int, holder: str, allowance: int) -> None:
    tx.write("replace", tallies, [_Allowance(batch, holder, allowance)])


def unclaimed(tx: Transaction, batch: int) -> int | None:
    """The part of the budget that is neither spent nor promised to anybody."""
    budget = batches.get(tx, batch).budget
    return money_left(budget, _promised(tx.all(_SHARES, batch=batch)))


def _promised(shares: Iterable[tuple[str, int, int]]) -> int:
    return sum(max(used, allowed) for _, used, allowed in shares)


def _spent(shares: Iterable[tuple[str, int, int]]) -> int:
    return sum(used for _, used, _ in shares)


def set_budget(tx: Transaction, id: int, budget: int) -> None:
    batch = batches.get(tx, id, lock=True)
    shares = tx.all(_SHARES, batch=id)
    promised = _promised(shares)
    # A call whose price is known and whose usage is not is booked as lost.
    unbooked = tallies.c.batch_id == id, tallies.c.unpriced > 0, tallies.c.lost == 0
    if batch.budget is None and tx.all(select(tallies.c.worker_id).where(*unbooked)):
        raise TurnmillError(
            f"Batch {batch.name} has made calls at an unknown price, so a budget cannot hold. "
            "Go on without --budget, or start afresh with --new."
        )
    if budget < promised and (batch.budget is None or budget < batch.budget):
        raise TurnmillError(
            f"Batch {batch.name} has already spent or set aside {dollars(promised)}, "
            f"so {dollars(budget)} cannot be its ceiling. Give a higher --budget."
        )
    batches.amend(tx, id, budget=budget)
    schedule.release_affordable(tx, {id: money_left(budget, _spent(shares))})
