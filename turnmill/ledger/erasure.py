"""Taking all that rows held out of the ledger. Their places, states and counts stay.

Whoever calls these holds the agent's lock, so no run is moved, kept or retried meanwhile.
"""

import secrets
from collections import defaultdict
from collections.abc import Collection, Sequence

from msgspec import Struct
from sqlalchemy import ColumnElement, and_, case, delete, func, select, update

from turnmill import codec
from turnmill.agents.moves import Opening
from turnmill.ledger import (
    batches,
    control,
    deletion,
    effects,
    followers,
    id_sql,
    ids,
    keys,
    schema,
    streaks,
    tables,
    tombstones,
)
from turnmill.ledger.batches import Pause, StoredBatch
from turnmill.ledger.change import Change
from turnmill.ledger.memory_tables import memories, namespaces
from turnmill.ledger.notice_tables import notices
from turnmill.ledger.tables import blobs, divergences, evaluations, ratings, rows, runs
from turnmill.ledger.tombstones import ERASED, NO_INPUT, NO_OPENING, WHY, Remains
from turnmill.ledger.transaction import Transaction, among, within
from turnmill.ledger.work import End

ENDING = End(None, ERASED, WHY)

_WHOLE = rows.c.remains.is_(None)
_CONTENT = select(rows.c.key, rows.c.input, rows.c.opening, rows.c.identity, rows.c.remains)


class _Emptied(Struct):
    key: int
    remains: bytes
    input: bytes = NO_INPUT
    opening: bytes = NO_OPENING


def every_batch(tx: Transaction) -> list[StoredBatch]:
    """Hidden ones too, which may hold what others keep, or half of an input."""
    return tx.load(StoredBatch, batches.BATCHES.order_by(tables.batches.c.id))


def inputs_after(tx: Transaction, batch: int, after: int, most: int) -> Sequence[tuple[int, bytes]]:
    query = select(rows.c.key, rows.c.input).where(_after(batch, after), _WHOLE)
    return tx.all(query.order_by(rows.c.key).limit(most))


def with_other_selves(tx: Transaction, agent: str, some: Collection[int]) -> set[int]:
    """These rows, the rows whose runs answer them, and all that those runs answer."""
    homes = {home for home, _ in keys.homes(tx, some).values()}
    return {*some, *homes, *(each.key for each in followers.pointing_at(tx, agent, homes))}


def expired(
    tx: Transaction, batch: StoredBatch, before: float, after: int, most: int
) -> tuple[list[int], int | None]:
    """Of a batch's next rows, those that had ended by then and that no later batch keeps.

    Also gives the key to go on from, if there are more.
    """
    c = tables.batches.c
    later = tx.scalars(select(c.id).where(c.agent == batch.agent, c.created_at >= before))
    query = (
        select(rows.c.key, _WHOLE & ~deletion.IS_KEPT, runs.c.state, runs.c.ended_at)
        .outerjoin_from(rows, runs, id_sql.ITS_RUN)
        .where(_after(batch.id, after))
    )
    page = tx.all(query.order_by(rows.c.key).limit(most), keepers=later)
    never_starts = batch.state in ("cancelled", "deleting")
    found = [
        key
        for key, free, state, ended_at in page
        if free and (state != "open" and ended_at < before if state else never_starts)
    ]
    return found, page[-1].key if len(page) == most else None


def memories_of(tx: Transaction, some: Collection[int], before: float) -> int:
    found: int = tx.scalar(select(func.count()).where(_made(before)), subjects=_subjects(tx, some))
    return found


def erase(tx: Transaction, agent: str, some: Collection[int], before: float | None) -> int:
    """Erase rows on request, or prune them of what was made `before`. Counts their memories."""
    by_batch = defaultdict(list)
    for key in sorted(some):
        by_batch[ids.batch_of_key(key)].append(key)
    locked = [batches.get(tx, id, lock=True, deleted=True) for id in by_batch]
    _end(tx, [key for b in locked if b.state != "loading" for key in by_batch[b.id]], locked)
    forgotten = _forget(tx, some, tx.now + 1 if before is None else before)
    _empty_runs(tx, [*map(ids.root_of_key, some)])
    _empty_rows(tx, agent, some, on_request=before is None)
    for batch in locked:
        _clear_mentions(tx, batch, [*map(ids.row_number, by_batch[batch.id])])
    return forgotten


def unused_attachments(tx: Transaction, batch: int) -> list[str]:
    """A batch stores each once, however many of its rows name it."""
    unused = set(tx.scalars(select(blobs.c.digest).where(blobs.c.batch_id == batch)))
    query = select(rows.c.key, rows.c.opening).where(_WHOLE).order_by(rows.c.key).limit(2000)
    after = 0
    while unused and (page := tx.all(query.where(_after(batch, after)))):
        named = (codec.decode(opening, Opening).attachments for _, opening in page if opening)
        unused -= {digest for attachments in named for _, digest in attachments}
        after = page[-1].key
    return sorted(unused)


def drop_attachments(tx: Transaction, batch: int, digests: Collection[str]) -> None:
    doomed = delete(blobs).where(blobs.c.batch_id == batch, among(blobs.c.digest, "digests"))
    tx.execute(doomed, digests=digests)


def _after(batch: int, after: int) -> ColumnElement[bool]:
    low, high = ids.key_range(batch)
    return within(rows.c.key, (max(low, after), high))


def _end(tx: Transaction, some: Sequence[int], locked: Sequence[StoredBatch]) -> None:
    """A call that is out loses its step, so its result is never stored."""
    totals = {batch.id: batch.total for batch in locked}
    unfinished = (
        select(rows.c.key)
        .outerjoin_from(rows, runs, runs.c.id == id_sql.root_in(rows.c.key))
        .where(among(rows.c.key, "keys"), rows.c.home.is_(None))
        .where(func.coalesce(runs.c.state, "open") == "open")
    )
    found = tx.scalars(unfinished, keys=some)
    control.call_off(
        tx, [k for k in found if ids.row_number(k) <= totals[ids.batch_of_key(k)]], ENDING
    )
    if out := id_sql.below(tx, tables.steps.c.id, [*map(ids.root_of_key, some)]):
        change = Change(tx, map(ids.run_of, out))
        for step in change.lock_steps(out).values():
            change.tally(step.id, step.owner).lost += step.reserved
            change.remove(step)
        change.write()


def _empty_runs(tx: Transaction, roots: Sequence[str]) -> None:
    of_runs = tables.effects.c.run_id
    members = set(id_sql.below(tx, of_runs, roots))
    tx.execute(effects.forgetting(among(of_runs, "ids")), ids=[*roots, *members])
    for column in (each for each in schema.id_columns() if each is not of_runs):
        own = roots if column.name == "run_id" else []
        if doomed := [*own, *set(id_sql.below(tx, column, roots))]:
            tx.execute(delete(column.table).where(among(column, "ids")), ids=doomed)
    # A run that succeeded keeps that state, and is told by having no output.
    failed = runs.c.error_kind.is_not(None)
    emptied = update(runs).where(among(runs.c.id, "ids")).values(output=None, blamed=None)
    why = case((failed, codec.dumps(WHY)))
    tx.execute(emptied.values(error_kind=case((failed, ERASED)), error=why), ids=roots)


def _empty_rows(tx: Transaction, agent: str, some: Collection[int], *, on_request: bool) -> None:
    salt, emptied, marks = effects.salt(tx), [], []
    for key, input, opening, identity, remains in tx.all(
        _CONTENT.where(among(rows.c.key, "keys")), keys=some
    ):
        if not remains:
            emptied.append(_Emptied(key, codec.dumps(Remains.of(salt, input, opening, on_request))))
            marks += tombstones.marks(salt, agent, input, identity) if on_request else []
    tx.write("update", rows, emptied)
    tombstones.add(tx, marks)


def _clear_mentions(tx: Transaction, batch: StoredBatch, numbers: Sequence[int]) -> None:
    for table in ratings, divergences, notices:
        of_rows = table.c.batch_id == batch.id, among(table.c.row, "numbers")
        tx.execute(delete(table).where(*of_rows), numbers=numbers)
    # These quote rows, and cannot say which.
    tx.execute(delete(evaluations).where(evaluations.c.batch_id == batch.id))
    for streak in streaks.of_batch(tx, batch.id).values():
        if not {*map(ids.row_of, streak.calls)}.isdisjoint(numbers) or not streak.calls:
            streak.cause = ERASED
            streaks.save(tx, batch.id, streak)
    if batch.pause and batch.pause.cause == "failures":
        why = "Calls or rows kept failing. The last error has been erased."
        batches.amend(tx, batch.id, pause=Pause("failures", why))


def _subjects(tx: Transaction, some: Collection[int]) -> list[str]:
    found = tx.all(select(rows.c.key, rows.c.identity).where(among(rows.c.key, "keys")), keys=some)
    return [keys.subject(*row) for row in found]


def _made(before: float) -> ColumnElement[bool]:
    c = memories.c
    return and_(c.subject.is_not(None), among(c.subject, "subjects"), c.at < before)


def _forget(tx: Transaction, some: Collection[int], before: float) -> int:
    subjects = _subjects(tx, some)
    spaces = tx.scalars(select(memories.c.namespace_id).where(_made(before)), subjects=subjects)
    if not spaces:
        return 0
    theirs, values = among(namespaces.c.id, "spaces"), {"spaces": sorted({*spaces})}
    tx.execute(update(namespaces).where(theirs).values(epoch=secrets.token_hex(16)), **values)
    tx.execute(delete(memories).where(_made(before)), subjects=subjects)
    # A namespace's name may come from a row too.
    in_use = select(memories.c.serial).where(memories.c.namespace_id == namespaces.c.id).exists()
    tx.execute(delete(namespaces).where(theirs, ~in_use), **values)
    return len(spaces)
