"""What a batch does to the earlier selves of its rows.

Unfinished work goes to the batch that was submitted last, so that it has tonight's budget and is
done once. A run that has a call out cannot move, and is followed instead. Whoever calls these
holds the agent's lock.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct, structs
from sqlalchemy import Text, bindparam, func, literal, select, update

from turnmill import codec
from turnmill.agents.moves import Opening
from turnmill.ledger import batches, control, followers, id_sql, ids, keys, retries, tables
from turnmill.ledger.batches import StoredBatch
from turnmill.ledger.change import Change
from turnmill.ledger.followers import Pointer
from turnmill.ledger.retries import Choice, Retried
from turnmill.ledger.tables import IS_FOLLOWING, blobs, rows, runs, steps
from turnmill.ledger.tallies import Tally
from turnmill.ledger.transaction import Transaction, among, columns
from turnmill.ledger.work import End
from turnmill.ledger.workspaces import Blob

_PAGE = 2000


class _Link(Struct):
    """A loaded row with a twin that it did not keep. It has a `home` if it is unchanged."""

    key: int
    identity: str
    previous: int
    home: int | None


class _Opening(Struct):
    key: int
    opening: bytes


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
    older = IS_FOLLOWING, rows.c.kept_in == batch.id, rows.c.home < ids.row_key(batch.id, 0)
    followed = tx.all(select(rows.c.home, rows.c.key).where(*older))
    for start in range(0, len(followed), _PAGE):
        _take_over(tx, batch, dict(followed[start : start + _PAGE]))


def drop_absent(tx: Transaction, batch: StoredBatch) -> int:
    """Call off what is left of a batch's older copies, and return how many rows that was.

    With no key, a row that has gone may be one that was edited, and must not run beside its edit.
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
        if old.id < batch.id and old.origin == batch.origin:
            for page in _pages(tx, unfinished, ids.row_key(old.id, 0), old.id):
                absent = [key for (key,) in page if key not in followed]
                control.call_off(tx, absent, End(None, "superseded", why))
                count += len(absent)
    return count


def retry(tx: Transaction, id: int, chosen: Sequence[int], choice: Choice) -> Retried:
    """Reopen rows. One that was kept becomes this batch's own first, and so has its budget."""
    batch = batches.get(tx, id, lock=True)
    if batch.state == "cancelled":
        return Retried()
    chosen = keys.unerased(tx, chosen)
    if batch.state == "ended":
        batches.amend(tx, id, state="active")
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
    kept = {k: h for k, h in kept.items() if ended[ids.root_of_key(h)].error_kind != "superseded"}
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
    report.add(Retried(len(afresh), still_running=sum(p.following for p in pointers)))
    return report


def _reclaim(tx: Transaction, batch: StoredBatch, homes: Mapping[int, int]) -> None:
    """Move here the ended runs that rows keep, for a retry. `homes` maps each row to its home."""
    change = Change(tx, map(ids.root_of_key, homes.values()))
    kept = {key: change.runs[ids.root_of_key(home)] for key, home in homes.items()}
    followers.give_up(tx, change.tally, kept)
    for key, run in kept.items():
        change.tally(ids.root_of_key(key)).count_end(run.state, run.tool_errors, +1)
        change.tally(run.id).count_end(run.state, run.tool_errors, -1)
    moves = {home: key for key, home in homes.items()}
    _move(change, batch, moves)
    here = {homes[key]: structs.replace(run, id=ids.root_of_key(key)) for key, run in kept.items()}
    followers.keep(tx, change.tally, here)
    change.write()


def _start_afresh(tx: Transaction, batch: StoredBatch, homes: Mapping[int, int]) -> None:
    """Give rows runs of their own in place of those that they keep, which stay as they are."""
    change = Change(tx, map(ids.root_of_key, homes.values()))
    kept = {key: change.runs[ids.root_of_key(home)] for key, home in homes.items()}
    followers.give_up(tx, change.tally, kept)
    followers.point(tx, (Pointer(key, None) for key in homes))
    bare = select(rows.c.key).where(among(rows.c.key, "keys"), func.length(rows.c.opening) == 0)
    _copy_openings(tx, {homes[key]: key for key in tx.scalars(bare, keys=homes)})
    _copy_attachments(tx, batch, homes)
    _succeed(tx, {home: key for key, home in homes.items()})
    for key in homes:
        change.tally(ids.root_of_key(key)).started -= 1
        change.start_run(ids.root_of_key(key), batch.first_step)
    change.write()


def _link(tx: Transaction, batch: StoredBatch, page: Sequence[_Link], alive: set[int]) -> set[int]:
    twins = keys.homes(tx, [row.previous for row in page])
    change = Change(tx, (ids.root_of_key(home) for home, _ in twins.values()))
    kept, followed, unstarted, superseded, afresh, busy = {}, {}, {}, [], [], []
    for row in page:
        home, subject = twins.get(row.previous, (0, ""))
        run = change.runs.get(ids.root_of_key(home))
        unfinished = run.state == "open" if run else ids.batch_of_key(home) in alive
        if run and unfinished:
            busy.append(subject)
        if row.home is None:
            superseded += [home] if unfinished else []
        elif run and run.state in ("succeeded", "failed"):
            kept[row.key] = run
        elif run and unfinished:
            followed[row.key] = home
        elif unfinished:
            unstarted[home] = row.key
        else:
            afresh.append(Pointer(row.key, None))
    keys.adopt(tx, [(r.identity, twins[r.previous][1]) for r in page if r.previous in twins], busy)
    for key in (*kept, *followed, *unstarted):
        change.tally(ids.root_of_key(key)).started += 1
    followers.keep(tx, change.tally, kept)
    followers.follow(tx, change.tally, followed)
    followers.point(tx, afresh)
    _redirect(tx, batch, unstarted)
    followers.follow(tx, change.tally, unstarted)
    change.write()
    why = f"Its row runs again in a newer batch of {batch.agent}."
    control.call_off(tx, superseded, End(None, "superseded", why))
    return set(map(ids.batch_of_key, (*followed.values(), *unstarted, *superseded)))


def _take_over(tx: Transaction, batch: StoredBatch, moves: Mapping[int, int]) -> None:
    change = Change(tx, map(ids.root_of_key, moves))
    live = change.lock_steps(control.steps_below(tx, change.runs)).values()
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
    _move(change, batch, moves)
    followers.follow(tx, change.tally, moves)
    change.write()


def _move(change: Change, batch: StoredBatch, moves: Mapping[int, int]) -> None:
    """Put each home's run, with all that belongs to it, in the place of another row."""
    if not moves:
        return
    tx = change.tx
    _copy_openings(tx, moves)
    _copy_attachments(tx, batch, {key: home for home, key in moves.items()})
    places = id_sql.subtrees(map(ids.root_of_key, moves))
    for place, key in zip(places, moves.values(), strict=True):
        place |= {"new": ids.root_of_key(key), "new_key": key}
    old, new = bindparam("root", type_=Text), bindparam("new", type_=Text)
    for column in tables.id_columns():
        changes: dict[str, Any] = {column.name: new + func.substr(column, func.length(old) + 1)}
        if "row_key" in column.table.c:
            changes["row_key"] = bindparam("new_key")
        if "batch_id" in column.table.c:
            changes["batch_id"] = literal(batch.id)
        for which in id_sql.own_and_below(column):
            tx.connection.execute(update(column.table).where(which).values(changes), places)
    for home in moves:
        del change.runs[ids.root_of_key(home)]
    _redirect(tx, batch, moves)
    _succeed(tx, moves)


def _redirect(tx: Transaction, batch: StoredBatch, moves: Mapping[int, int]) -> None:
    """Make rows their own homes, and the homes of all that pointed to their old ones."""
    others = followers.pointing_at(tx, batch.agent, moves)
    pointers = {p.key: Pointer(p.key, moves[p.home or 0], p.following) for p in others}
    followers.point(tx, (pointers | {key: Pointer(key, None) for key in moves.values()}).values())


def _succeed(tx: Transaction, moves: Mapping[int, int]) -> None:
    """Make rows the latest under their identities, with their old homes' effects."""
    named = select(rows.c.key, rows.c.identity).where(among(rows.c.key, "keys"))
    identities = dict(tx.all(named, keys=[*moves, *moves.values()]))
    heirs = {home: identities[key] for home, key in moves.items() if identities[key]}
    keys.adopt(tx, [(heir, keys.subject(home, identities[home])) for home, heir in heirs.items()])
    keys.enter(tx, [keys.Latest(heir, moves[home]) for home, heir in heirs.items()])


def _copy_openings(tx: Transaction, moves: Mapping[int, int]) -> None:
    query = select(rows.c.key, rows.c.opening).where(among(rows.c.key, "keys"))
    found = tx.all(query, keys=moves)
    tx.write("update", rows, [_Opening(moves[home], opening) for home, opening in found])


def _copy_attachments(tx: Transaction, batch: StoredBatch, homes: Mapping[int, int]) -> None:
    """A kept row's attachments are stored only with its home."""
    query = select(rows.c.key, rows.c.opening).where(among(rows.c.key, "keys"))
    for key, opening in tx.all(query, keys=homes):
        for _, digest in codec.decode(opening, Opening).attachments:
            named = select(blobs.c.data).where(blobs.c.digest == digest)
            if not tx.all(named.with_only_columns(1).where(blobs.c.batch_id == batch.id)):
                data = tx.scalar(named.where(blobs.c.batch_id == ids.batch_of_key(homes[key])))
                batches.add_rows(tx, [], [Blob(batch.id, digest, data)])


def _pages(tx: Transaction, query: Any, after: int, batch: int) -> Iterator[Sequence[Any]]:
    """A query's rows of a batch, whose first column is their key, a page at a time."""
    query = query.where(rows.c.key < ids.row_key(batch + 1, 0)).order_by(rows.c.key).limit(_PAGE)
    while page := tx.all(query.where(rows.c.key > after)):
        yield page
        after = page[-1][0]
