"""Rows that are answered by the run of another batch's row, their *home*.

Such a row is *kept* once that run has ended, and *follows* it until then. A home never has a home
of its own. A kept row with no answer also has a stub among the runs, so that every question about
a batch's failures finds it.
"""

from collections.abc import Callable, Collection, Iterable, Mapping

from msgspec import Struct
from sqlalchemy import delete, select

from turnmill.ledger import ids
from turnmill.ledger.driver import Frequent
from turnmill.ledger.tables import IS_FOLLOWING, batches, rows, runs
from turnmill.ledger.tallies import Tally
from turnmill.ledger.transaction import Transaction, among
from turnmill.ledger.work import StoredRun

# The totals that a change will add to the batch of a run's id.
Tallies = Callable[[str], Tally]

_FOLLOWING = Frequent(
    select(rows.c.key, rows.c.home).where(IS_FOLLOWING, among(rows.c.home, "homes"))
)
_POINTING = select(rows.c.key, rows.c.home, rows.c.following).where(
    rows.c.kept_in.is_not(None), among(rows.c.kept_in, "batches"), among(rows.c.home, "homes")
)


class Pointer(Struct):
    key: int
    home: int | None
    following: bool = False


class _Stored(Struct):
    key: int
    home: int | None
    following: bool
    kept_in: int | None


class _Stub(Struct):
    id: str
    row_key: int
    state: str
    error_kind: str | None
    error: bytes | None
    started_at: float
    ended_at: float | None
    member: str = ""


def point(tx: Transaction, pointers: Iterable[Pointer]) -> None:
    stored = [
        _Stored(p.key, p.home, p.following, p.home and ids.batch_of_key(p.key)) for p in pointers
    ]
    tx.write("update", rows, stored)


def pointing_at(tx: Transaction, agent: str, homes: Collection[int]) -> list[Pointer]:
    """The rows that keep or follow these homes."""
    if not homes:
        return []
    of_agent = tx.scalars(select(batches.c.id).where(batches.c.agent == agent))
    return tx.load(Pointer, _POINTING, batches=of_agent, homes=homes)


def count_kept(tally: Tally, state: str, cost: int, tool_errors: int, sign: int = 1) -> None:
    tally.count_end(state, tool_errors, sign)
    if state != "cancelled":
        tally.kept += sign
        tally.kept_cost += sign * cost


def keep(tx: Transaction, tallies: Tallies, ended: Mapping[int, StoredRun]) -> None:
    """Let rows have the results of runs that have ended."""
    point(tx, (Pointer(key, ids.row_key_of(run.id)) for key, run in ended.items()))
    for key, run in ended.items():
        count_kept(tallies(ids.root_of_key(key)), run.state, run.cost, run.tool_errors)
    add_stubs(tx, ended)


def add_stubs(tx: Transaction, ended: Mapping[int, StoredRun]) -> None:
    stubs = [
        _Stub(ids.root_of_key(key), key, r.state, r.error_kind, r.error, tx.now, r.ended_at)
        for key, r in ended.items()
        if r.error_kind
    ]
    tx.write("insert", runs, stubs)


def give_up(tx: Transaction, tallies: Tallies, kept: Mapping[int, StoredRun]) -> None:
    """Undo `keep`, but for where the rows point."""
    for key, run in kept.items():
        count_kept(tallies(ids.root_of_key(key)), run.state, run.cost, run.tool_errors, -1)
    if stubs := [ids.root_of_key(key) for key, run in kept.items() if run.error_kind]:
        tx.execute(delete(runs).where(among(runs.c.id, "ids")), ids=stubs)


def follow(tx: Transaction, tallies: Tallies, homes: Mapping[int, int]) -> None:
    point(tx, (Pointer(key, home, True) for key, home in homes.items()))
    for key in homes:
        tallies(ids.root_of_key(key)).following += 1


def follow_again(
    tx: Transaction, tallies: Tallies, agent: str, roots: Collection[StoredRun]
) -> None:
    """The rows that keep these runs, which are about to be retried, wait for the new results."""
    by_home = {ids.row_key_of(run.id): run for run in roots}
    keepers = {pointer.key: pointer.home or 0 for pointer in pointing_at(tx, agent, by_home)}
    give_up(tx, tallies, {key: by_home[home] for key, home in keepers.items()})
    follow(tx, tallies, keepers)


def settle(tx: Transaction, tallies: Tallies, roots: Collection[StoredRun]) -> dict[int, StoredRun]:
    """Give the results of runs that have just ended to the rows that follow them, by key."""
    ended = {ids.row_key_of(run.id): run for run in roots}
    if ended and (found := tx.all(_FOLLOWING, homes=ended)):
        for key, _ in found:
            tallies(ids.root_of_key(key)).following -= 1
        kept = {key: ended[home] for key, home in found}
        keep(tx, tallies, kept)
        return kept
    return {}
