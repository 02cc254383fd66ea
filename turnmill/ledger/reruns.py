"""Retrying rows that other batches share, or have run since. Hold the agent's lock."""

from collections.abc import Mapping, Sequence

from msgspec import structs
from sqlalchemy import select, update

from turnmill import codec
from turnmill.ledger import (
    batches,
    control,
    followers,
    id_sql,
    ids,
    keys,
    relocation,
    retries,
    succession,
)
from turnmill.ledger.batches import StoredBatch
from turnmill.ledger.change import Change
from turnmill.ledger.followers import Pointer
from turnmill.ledger.retries import Choice, Retried
from turnmill.ledger.tables import rows, runs, steps
from turnmill.ledger.transaction import Transaction, among, columns


def revive(tx: Transaction, id: int, everything: bool) -> Retried:
    """As `control.revive`, but for the unstarted rows that a newer batch has run meanwhile."""
    batch = batches.get(tx, id, lock=True)
    gone: set[int] = set()
    if batch.state == "cancelled" and everything:
        unstarted = succession.unstarted_with_successors(tx, id)
        gone = succession.overtaken(tx, {key: key for key in unstarted})
        control.call_off(tx, gone, succession.superseded(batch.agent))
    return Retried(control.revive(tx, id, everything), superseded=len(gone))


def retry(tx: Transaction, id: int, chosen: Sequence[int], choice: Choice) -> Retried:
    """Reopen rows. One that was kept becomes this batch's own first, and so has its budget."""
    batch = batches.get(tx, id, lock=True)
    if batch.state == "cancelled":
        return Retried()
    chosen = keys.unerased(tx, chosen)
    if batch.state == "ended":
        batches.amend(tx, id, state="active")
    overtaken = _leave_overtaken(tx, batch, chosen) if choice.rows is None else set()
    chosen = [key for key in chosen if key not in overtaken]
    if choice.lift:
        tx.execute(
            update(rows).where(among(rows.c.key, "keys")).values(lifted_at=tx.now), keys=chosen
        )
    borrowed = select(*columns(rows, Pointer)).where(among(rows.c.key, "keys"))
    pointers = tx.load(Pointer, borrowed.where(rows.c.home.is_not(None)), keys=chosen)
    kept = {
        p.key: p.home
        for p in pointers
        if p.home and not p.following and not batch.options.rehearsal
    }
    ended = Change(tx, map(ids.root_of_key, kept.values())).runs
    overtaken |= {
        k for k, h in kept.items() if ended[ids.root_of_key(h)].error_kind == "superseded"
    }
    # A run that was cancelled with a call out cannot move before the call is back.
    out = {*map(ids.row_key_of, id_sql.below(tx, steps.c.id, ended))}
    busy = {key for key, home in kept.items() if home in out} - overtaken
    kept = {key: home for key, home in kept.items() if key not in overtaken and key not in busy}
    mine, whole = batches.definition(tx, id), choice.rows is not None and not choice.tool_errors
    others = {ids.batch_of_key(home) for home in kept.values()}
    # A history is bound to the version that began it.
    alike = {b for b in others if not any(mine.changes_since(batches.definition(tx, b)))}
    going_on = {k: h for k, h in kept.items() if ids.batch_of_key(h) in alike and not whole}
    afresh = {key: home for key, home in kept.items() if key not in going_on}
    _reclaim(tx, batch, going_on)
    _start_afresh(tx, batch, afresh)
    elsewhere = {pointer.key for pointer in pointers} - going_on.keys()
    report = retries.reopen(tx, batch, [key for key in chosen if key not in elsewhere], choice)
    following = sum(pointer.following for pointer in pointers) + len(busy)
    report.add(Retried(len(afresh), still_running=following, superseded=len(overtaken)))
    return report


def _leave_overtaken(tx: Transaction, batch: StoredBatch, chosen: Sequence[int]) -> set[int]:
    """Find the rows that a newer batch has run anew. The cancelled ones become superseded."""
    homes = {key: home for key, (home, _) in keys.homes(tx, chosen).items()}
    if found := succession.overtaken(tx, homes):
        end, roots = succession.superseded(batch.agent), {*found, *(homes[key] for key in found)}
        cancelled = update(runs).where(among(runs.c.id, "ids"), runs.c.state == "cancelled")
        relabel = cancelled.values(error_kind=end.error_kind, error=codec.dumps(end.error))
        tx.execute(relabel, ids=map(ids.root_of_key, roots))
    return found


def _reclaim(tx: Transaction, batch: StoredBatch, homes: Mapping[int, int]) -> None:
    """Move here the ended runs that rows keep, for a retry. `homes` maps each row to its home."""
    change = Change(tx, map(ids.root_of_key, homes.values()))
    kept = {key: change.runs[ids.root_of_key(home)] for key, home in homes.items()}
    followers.give_up(tx, change.tally, kept)
    for key, run in kept.items():
        change.tally(ids.root_of_key(key)).count_end(run.state, run.tool_errors, +1)
        change.tally(run.id).count_end(run.state, run.tool_errors, -1)
    moves = {home: key for key, home in homes.items()}
    relocation.move(change, batch, moves)
    here = {homes[key]: structs.replace(run, id=ids.root_of_key(key)) for key, run in kept.items()}
    followers.keep(tx, change.tally, here)
    change.write()


def _start_afresh(tx: Transaction, batch: StoredBatch, homes: Mapping[int, int]) -> None:
    change = Change(tx, map(ids.root_of_key, homes.values()))
    kept = {key: change.runs[ids.root_of_key(home)] for key, home in homes.items()}
    followers.give_up(tx, change.tally, kept)
    followers.point(tx, (Pointer(key, None) for key in homes))
    relocation.start_anew(change, batch, homes)
