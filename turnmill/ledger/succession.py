"""The line of rows that have run under one identity. Each names the one before as `previous`."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from msgspec import Struct
from sqlalchemy import select

from turnmill.ledger import batches, id_sql, ids, keys
from turnmill.ledger.keys import Latest
from turnmill.ledger.tables import latest, rows, runs
from turnmill.ledger.transaction import Transaction, among, within
from turnmill.ledger.work import End

_HAS_PREVIOUS = rows.c.previous.is_not(None)
_NEXT = (
    select(rows.c.previous, rows.c.key, id_sql.HOME, runs.c.state)
    .outerjoin_from(rows, runs, id_sql.ITS_RUN)
    .where(_HAS_PREVIOUS, among(rows.c.previous, "keys"))
)


class Successor(Struct):
    key: int
    previous: int | None


def superseded(agent: str) -> End:
    return End(None, "superseded", f"Its row runs again in a newer batch of {agent}.")


def history(tx: Transaction, identity: str) -> list[int]:
    """The keys of the rows that have run under an identity, newest first."""
    key = tx.scalar(select(latest.c.row_key).where(latest.c.identity == identity))
    seen: dict[int, int] = {}
    while key is not None and key not in seen:
        found = tx.all(select(rows.c.home, rows.c.previous).where(rows.c.key == key))
        if not found:
            break
        seen[key], key = found[0].home or key, found[0].previous
    return list(dict.fromkeys(seen.values()))


def overtaken(tx: Transaction, homes: Mapping[int, int]) -> set[int]:
    """Those of the rows, given with their homes, that a newer batch has run anew or will."""
    found: set[int] = set()
    states: dict[int, tuple[bool, bool]] = {}
    reached = {home: {key} for key, home in homes.items()}
    while reached:
        ahead: dict[int, set[int]] = defaultdict(set)
        for previous, key, home, state in tx.all(_NEXT, keys=reached):
            if (id := ids.batch_of_key(key)) not in states:
                batch = batches.get(tx, id, deleted=True)
                real = batch.state != "loading" and not batch.options.rehearsal
                states[id] = real, batch.state in ("active", "paused")
            real, goes_on = states[id]
            if real and key > previous:
                ahead[key] |= reached[previous]
                if state != "cancelled" and (state or goes_on):
                    found |= {row for row in reached[previous] if row < key and homes[row] != home}
        reached = ahead
    return found


def unstarted_with_successors(tx: Transaction, batch: int) -> list[int]:
    newer = rows.alias("newer")
    query = select(rows.c.key).join_from(newer, rows, rows.c.key == newer.c.previous).distinct()
    started = select(runs.c.id).where(runs.c.id == id_sql.root_in(rows.c.key)).exists()
    named = newer.c.previous.is_not(None), within(newer.c.previous, ids.key_range(batch))
    return tx.scalars(query.where(*named, rows.c.home.is_(None), ~started))


def withdraw(tx: Transaction, doomed: Collection[int]) -> None:
    """Close the line over rows that are about to be deleted, so that earlier results are found."""
    older = rows.alias("older")
    query = select(rows.c.key, rows.c.previous, rows.c.identity, latest.c.row_key)
    query = query.join_from(rows, older, older.c.key == rows.c.previous)
    query = query.outerjoin(latest, latest.c.identity == rows.c.identity)
    found = tx.all(query.where(among(rows.c.key, "keys")), keys=doomed)
    keys.enter(tx, [Latest(name, before) for key, before, name, last in found if last == key])
    before = {key: previous for key, previous, _, _ in found}
    after = tx.all(_NEXT, keys=before)
    tx.write("update", rows, [Successor(key, before[previous]) for previous, key, _, _ in after])
