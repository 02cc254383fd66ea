"""What a batch does to the earlier selves of its rows.

Unfinished work goes to the batch that was submitted last, so that it has tonight's budget and is
done once. A run that has a call out cannot move, and is followed until it can. Whoever links
holds the agent's lock.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct
from sqlalchemy import bindparam, func, select, update

from turnmill.ledger import (
    batches,
    control,
    followers,
    holds,
    id_sql,
    ids,
    keys,
    leases,
    relocation,
    streaks,
    succession,
    tables,
)
from turnmill.ledger.batches import StoredBatch
from turnmill.ledger.change import Change
from turnmill.ledger.followers import Pointer
from turnmill.ledger.tables import IS_FOLLOWING, rows, runs, steps
from turnmill.ledger.tallies import Tally
from turnmill.ledger.transaction import Transaction, among, columns, within
from turnmill.ledger.work import End, Wait

_PAGE = 2000

_CALL_IS_OUT = (
    select(steps.c.id)
    .where(within(steps.c.id, (runs.c.id.concat(":"), runs.c.id.concat(";"))))
    .where((steps.c.state == "running") | (steps.c.reason == "wave"))
    .exists()
)
_IN_CANCELLED = (
    select(tables.batches.c.state)
    .where(tables.batches.c.id == id_sql.batch_in(rows.c.home))
    .scalar_subquery()
) == "cancelled"
# A retry that was asked of the older batch afterwards is that batch's own work.
_FOLLOWED = (
    select(rows.c.home, rows.c.key)
    .join_from(rows, runs, runs.c.id == id_sql.root_in(rows.c.home))
    .where(IS_FOLLOWING, rows.c.kept_in == bindparam("batch"))
    .where(rows.c.home > bindparam("low"), rows.c.home < bindparam("high"))
    .where(func.coalesce(runs.c.retried_at, 0) < bindparam("before"))
)


class _Link(Struct):
    """A loaded row with a twin that it did not keep. It has a `home` if it is unchanged."""

    key: int
    identity: str
    previous: int
    home: int | None


def link(tx: Transaction, batch: StoredBatch, after: int) -> set[int]:
    """Take up or call off the twins of a batch's rows from `after` on.

    Returns the batches that unfinished rows were taken from.
    """
    # While they are locked, they start no rows.
    others = {each.id: batches.get(tx, each.id, lock=True) for each in keys.siblings(tx, batch)}
    alive = {id for id, other in others.items() if other.state != "cancelled"}
    linked = select(*columns(rows, _Link)).where(rows.c.previous.is_not(None))
    sources: set[int] = set()
    for page in _pages(tx, linked, ids.row_key(batch.id, after), batch.id):
        sources |= _link(tx, batch, [_Link(*row) for row in page], alive)
    return sources


def count_kept(tx: Transaction, kept: Tally, failed: Mapping[int, int]) -> None:
    """Count the rows that were loaded as kept. `failed` maps the failed ones to their homes."""
    change = Change(tx, map(ids.root_of_key, failed.values()))
    followers.add_stubs(tx, {key: change.runs[ids.root_of_key(h)] for key, h in failed.items()})
    tx.write("add", tables.tallies, [kept])


def take_over(tx: Transaction, batch: StoredBatch) -> None:
    """Move here the runs that this batch follows in older ones, as far as they can move."""
    _take_over(tx, batch, _followed(tx, batch, _before(batch), math.inf))


def can_move(tx: Transaction, batch: StoredBatch) -> dict[int, int]:
    """The followed runs whose calls have come back since, as homes and the rows that follow."""
    found = _left_to(tx, batch, _FOLLOWED.where(~_CALL_IS_OUT))
    # Calls that met a dead backend are made again only where they failed.
    waits = {id for id in {*map(ids.batch_of_key, found)} if streaks.to_redo(tx, id)}
    waits -= {id for id in waits if batches.get(tx, id, deleted=True).state == "cancelled"}
    return {home: key for home, key in found.items() if ids.batch_of_key(home) not in waits}


def catch_up(tx: Transaction, id: int) -> None:
    batch = batches.get(tx, id, lock=True)
    if moves := can_move(tx, batch):
        _take_over(tx, batch, moves)
        holds.end_rehearsal(tx, id)


def is_coming(tx: Transaction, batch: StoredBatch) -> bool:
    """Whether a followed run will come over, with nothing more done in its own batch."""
    return bool(can_move(tx, batch) or _left_to(tx, batch, _FOLLOWED.where(_IN_CANCELLED)))


def cancel(tx: Transaction, id: int, *, for_good: bool = False) -> None:
    """Cancel a batch with the runs that it follows, but for those that a newer one waits for.

    One of those that has a call out stays open, and moves when the call is back. If the batch goes
    `for_good`, it moves now, and that call is lost.
    """
    batch, bounds = batches.get(tx, id, lock=True), ids.key_range(id)
    spared: set[int] = set()
    for heir in _heirs(tx, id, bounds):
        _give_up_calls(tx, _followed(tx, heir, bounds, heir.created_at), for_good)
        _take_over(tx, heir, _followed(tx, heir, bounds, heir.created_at))
        holds.end_rehearsal(tx, heir.id)
        spared.update(_followed(tx, heir, bounds, heir.created_at))
    _call_off_followed(tx, batch)
    control.cancel(tx, id, spared)


def is_awaited(tx: Transaction, id: int) -> bool:
    """Whether another batch follows one of this one's open runs that has a call out."""
    followed = select(rows.c.key).join_from(rows, runs, runs.c.id == id_sql.root_in(rows.c.home))
    here = IS_FOLLOWING, within(rows.c.home, ids.key_range(id)), runs.c.state == "open"
    return bool(tx.all(followed.where(*here, _CALL_IS_OUT).limit(1)))


def drop_absent(tx: Transaction, batch: StoredBatch, limited: bool) -> int:
    """Call off what is left of a batch's older copies, and return how many rows that was.

    With no key, a row that has gone may be one that was edited, and must not run beside its edit.
    An input that was `limited` says nothing of the rows past its end.
    """
    mine = select(rows.c.home).where(IS_FOLLOWING, rows.c.kept_in == batch.id)
    followed, count = set(tx.scalars(mine)), 0
    why = f"Its row is no longer in the input of {batch.name}."
    unfinished = (
        select(rows.c.key)
        .outerjoin_from(rows, runs, runs.c.id == id_sql.root_in(rows.c.key))
        .where(rows.c.home.is_(None), func.coalesce(runs.c.state, "open") == "open")
    )
    for old in keys.siblings(tx, batch):
        if old.id < batch.id and old.origin == batch.origin and not old.options.rehearsal:
            seen = rows.c.key <= ids.row_key(old.id, batch.total if limited else old.total)
            for page in _pages(tx, unfinished.where(seen), ids.row_key(old.id, 0), old.id):
                absent = [key for (key,) in page if key not in followed]
                control.call_off(tx, absent, End(None, "superseded", why))
                count += len(absent)
    return count


def _followed(
    tx: Transaction,
    batch: StoredBatch,
    homes: tuple[int, int],
    before: float,
    query: Any = _FOLLOWED,
) -> dict[int, int]:
    """The homes in a range that a batch follows, and were last retried `before` then if ever."""
    return dict(tx.all(query, batch=batch.id, low=homes[0], high=homes[1], before=before))


def _left_to(tx: Transaction, batch: StoredBatch, query: Any) -> dict[int, int]:
    """The runs in older batches that this one is to take over, if it is going on."""
    if batch.state != "active" or batch.options.rehearsal:
        return {}
    return _followed(tx, batch, _before(batch), batch.created_at, query)


def _before(batch: StoredBatch) -> tuple[int, int]:
    return 0, ids.row_key(batch.id, 0)


def _heirs(tx: Transaction, id: int, homes: tuple[int, int]) -> list[StoredBatch]:
    """Lock the unfinished batches after this one that follow any of these homes, newest first."""
    waiting = select(rows.c.kept_in).where(IS_FOLLOWING, within(rows.c.home, homes)).distinct()
    newer = sorted((other for other in tx.scalars(waiting) if other > id), reverse=True)
    found = (batches.get(tx, other, lock=True, deleted=True) for other in newer)
    return [b for b in found if b.state in ("active", "paused") and not b.options.rehearsal]


def _give_up_calls(tx: Transaction, homes: Collection[int], running_too: bool) -> None:
    """Let runs move, though their calls are in waves that are about to be cancelled."""
    roots = Change(tx, map(ids.root_of_key, homes)).runs
    live = id_sql.below(tx, steps.c.id, roots)
    change = Change(tx, map(ids.run_of, live))
    for step in change.lock_steps(live).values():
        if step.reason == "wave":
            change.put_back(step, Wait("due", delay=0))
        elif step.state == "running" and running_too:
            leases.crash(change, step)
    change.write()


def _call_off_followed(tx: Transaction, batch: StoredBatch) -> None:
    """End the runs that would be this batch's own by now, had they no call out."""
    if batch.options.rehearsal:
        return
    older = _before(batch)
    if homes := set(_followed(tx, batch, older, batch.created_at)):
        for heir in _heirs(tx, batch.id, older):
            homes -= _followed(tx, heir, older, heir.created_at).keys()
        for id in sorted({*map(ids.batch_of_key, homes)}):
            batches.get(tx, id, lock=True, deleted=True)
        control.call_off(tx, homes, control.CANCELLED)


def _link(tx: Transaction, batch: StoredBatch, page: Sequence[_Link], alive: set[int]) -> set[int]:
    twins = keys.homes(tx, {key for row in page for key in (row.previous, row.home) if key})
    change = Change(tx, (ids.root_of_key(home) for home, _ in twins.values()))
    kept, followed, unstarted, superseded, afresh = {}, {}, {}, [], []
    subjects = dict(twins.values())
    started = {ids.row_key_of(run.id): run for run in change.runs.values()}
    busy = {home for home, run in started.items() if run.state == "open"}
    unfinished = busy | {
        h for h in subjects.keys() - started.keys() if ids.batch_of_key(h) in alive
    }
    names = []
    for row in page:
        # These differ if a pilot has already run the row's edit.
        before, home = (twins.get(key or 0, (0, ""))[0] for key in (row.previous, row.home))
        names += [(row.identity, subjects[each]) for each in {before, home} if each]
        if before != home and before in unfinished:
            superseded.append(before)
        if home in busy:
            followed[row.key] = home
        elif home in unfinished:
            unstarted[home] = row.key
        elif home in started and started[home].state != "cancelled":
            kept[row.key] = started[home]
        elif row.home:
            afresh.append(Pointer(row.key, None))
    keys.adopt(tx, names, [subjects[home] for home in busy])
    for key in (*kept, *followed, *unstarted):
        change.tally(ids.root_of_key(key)).started += 1
    followers.keep(tx, change.tally, kept)
    followers.follow(tx, change.tally, followed)
    followers.point(tx, afresh)
    relocation.redirect(tx, batch, unstarted)
    followers.follow(tx, change.tally, unstarted)
    change.write()
    control.call_off(tx, superseded, succession.superseded(batch.agent))
    return set(map(ids.batch_of_key, (*followed.values(), *unstarted, *superseded)))


def _take_over(tx: Transaction, batch: StoredBatch, moves: Mapping[int, int]) -> None:
    pairs = sorted(moves.items())
    for start in range(0, len(pairs), _PAGE):
        _take_page(tx, batch, dict(pairs[start : start + _PAGE]))


def _take_page(tx: Transaction, batch: StoredBatch, moves: Mapping[int, int]) -> None:
    change = Change(tx, map(ids.root_of_key, moves))
    live = change.lock_steps(id_sql.below(tx, steps.c.id, change.runs)).values()
    out = {ids.root_of(s.id) for s in live if s.state == "running" or s.reason == "wave"}
    movable = {run.id for run in change.runs.values() if run.state == "open"} - out
    moves = {home: key for home, key in moves.items() if ids.root_of_key(home) in movable}
    for home, key in moves.items():
        held = change.runs[ids.root_of_key(home)].holds > 0
        change.tally(ids.root_of_key(home)).waiting -= held
        change.tally(ids.root_of_key(key)).waiting += held
        change.tally(ids.root_of_key(key)).following -= 1
    # Their messages name the old ids, and what they waited for was the old batch's.
    stale = [s.id for s in live if s.reason in (None, "budget", "pool")]
    due = update(steps).where(among(steps.c.id, "ids")).values(state="waiting", reason="due")
    tx.execute(due.values(due_at=0, rings=0), ids=[s for s in stale if ids.root_of(s) in movable])
    relocation.move(change, batch, moves)
    followers.follow(tx, change.tally, moves)
    change.write()


def _pages(tx: Transaction, query: Any, after: int, batch: int) -> Iterator[Sequence[Any]]:
    """A query's rows of a batch, whose first column is their key, a page at a time."""
    query = query.where(rows.c.key < ids.row_key(batch + 1, 0)).order_by(rows.c.key).limit(_PAGE)
    while page := tx.all(query.where(rows.c.key > after)):
        yield page
        after = page[-1][0]
