"""Making a row its own home: with the run of its old home, or with a new one."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from sqlalchemy import Text, bindparam, func, literal, select, update

from turnmill import codec
from turnmill.agents.moves import Opening
from turnmill.ledger import (
    batches,
    followers,
    id_sql,
    ids,
    keys,
    schema,
    succession,
)
from turnmill.ledger.batches import StoredBatch
from turnmill.ledger.change import Change
from turnmill.ledger.followers import Pointer
from turnmill.ledger.succession import Successor
from turnmill.ledger.tables import blobs, rows
from turnmill.ledger.transaction import Transaction, among
from turnmill.ledger.workspaces import Blob


class _Opening(Struct):
    key: int
    opening: bytes


def move(change: Change, batch: StoredBatch, moves: Mapping[int, int]) -> None:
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
    for column in schema.id_columns():
        changes: dict[str, Any] = {column.name: new + func.substr(column, func.length(old) + 1)}
        if "row_key" in column.table.c:
            changes["row_key"] = bindparam("new_key")
        if "batch_id" in column.table.c:
            changes["batch_id"] = literal(batch.id)
        for which in id_sql.own_and_below(column):
            tx.connection.execute(update(column.table).where(which).values(changes), places)
    for home in moves:
        del change.runs[ids.root_of_key(home)]
    _succeed(tx, moves)
    redirect(tx, batch, moves)


def redirect(tx: Transaction, batch: StoredBatch, moves: Mapping[int, int]) -> None:
    """Make rows their own homes, and the homes of all that pointed to their old ones."""
    others = followers.pointing_at(tx, batch.agent, moves)
    pointers = {p.key: Pointer(p.key, moves[p.home or 0], p.following) for p in others}
    followers.point(tx, (pointers | {key: Pointer(key, None) for key in moves.values()}).values())


def start_anew(change: Change, batch: StoredBatch, homes: Mapping[int, int]) -> None:
    """Give rows runs of their own, in place of those of their `homes`, which stay as they are."""
    tx = change.tx
    bare = select(rows.c.key).where(among(rows.c.key, "keys"), func.length(rows.c.opening) == 0)
    _copy_openings(tx, {homes[key]: key for key in tx.scalars(bare, keys=homes)})
    _copy_attachments(tx, batch, homes)
    _succeed(tx, {home: key for key, home in homes.items()})
    tx.write("update", rows, [Successor(key, home) for key, home in homes.items() if home < key])
    for key in homes:
        change.tally(ids.root_of_key(key)).started -= 1
        change.start_run(ids.root_of_key(key), batch.first_step)
    change.write()


def _succeed(tx: Transaction, moves: Mapping[int, int]) -> None:
    """Give rows their old homes' effects and, unless those were overtaken, their places."""
    named = select(rows.c.key, rows.c.identity).where(among(rows.c.key, "keys"))
    identities = dict(tx.all(named, keys=[*moves, *moves.values()]))
    heirs = {home: identities[key] for home, key in moves.items() if identities[key]}
    keys.adopt(tx, [(heir, keys.subject(home, identities[home])) for home, heir in heirs.items()])
    stale = succession.overtaken(tx, {moves[home]: home for home in heirs})
    keys.enter(tx, [keys.Latest(n, moves[h]) for h, n in heirs.items() if moves[h] not in stale])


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
