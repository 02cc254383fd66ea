"""Bringing the ledger's earlier batches under the identities that today's submission goes by."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

from turnmill import codec
from turnmill.agents.definition import Definition
from turnmill.agents.moves import Call, Opening
from turnmill.api.keying import Keying, Occurrences
from turnmill.digests import salted
from turnmill.ledger import batches, effects, ids, keys
from turnmill.ledger.batches import StoredBatch
from turnmill.ledger.database import Database
from turnmill.ledger.keys import Latest, StoredRow, Twin
from turnmill.ledger.tombstones import NO_INPUT
from turnmill.ledger.transaction import Transaction
from turnmill.tools import Tool

_OWN_AT_ONCE = 50_000
_AT_ONCE = 2000


def index_rows(database: Database, keying: Keying) -> None:
    """Hold the agent's lock. Whatever is cut short is done again by the next submission."""
    for batch, native in _unindexed(database, keying):
        if batch.options.rehearsal:
            continue
        if native:
            index_own(database, batch)
        else:
            _adopt(database, keying, batch)
        database.write(keys.mark, keying.scheme, batch.id, batch.total, native=native)


def pilots(database: Database, keying: Keying, definition: Definition) -> dict[str, Twin]:
    """What estimates with this very agent have paid for, by identity.

    These rows stay out of the index, where an export that was never run would hide real results.
    """
    found: dict[str, Twin] = {}
    for batch, native in _unindexed(database, keying):
        if not batch.options.rehearsal or batch.options.prompt_source != keying.sight.source:
            continue
        if any(definition.changes_since(database.read(batches.definition, batch.id))):
            continue
        twins = {twin.key: twin for twin in database.read(keys.piloted, batch.id)}
        if native:
            found |= {twin.identity: twin for twin in twins.values()}
        elif twins:
            # Without a key, a row's identity depends on the rows before it.
            numbers = sorted(map(ids.row_number, twins))
            pages = _named(database, keying, batch.id, numbers if keying.key else _all(batch))
            found |= {name: twins[r.key] for page in pages for name, r in page if r.key in twins}
            database.write(keys.mark, keying.scheme, batch.id, 0, native=False)
    return found


def index_once(database: Database, salt: str, tools: Iterable[Tool]) -> None:
    """Let `once_per` cover the calls that were made before a tool declared it."""
    for tool in tools:
        scheme = once_scheme(salt, tool)
        done = database.read(keys.marks, scheme)
        for batch in database.read(batches.listed):
            if batch.id not in done and not batch.options.trial:
                _index_calls(database, salt, tool, batch.id)
                if batch.state in ("ended", "cancelled"):
                    database.write(keys.mark, scheme, batch.id, batch.total, native=False)


def once_scheme(salt: str, tool: Tool) -> str:
    return keys.ONCE + salted(salt, tool.name, *tool.once_per)


def index_own(database: Database, batch: StoredBatch) -> None:
    """Enter the rows under the identities that they were stored with."""
    for first in range(1, batch.total + 1, _OWN_AT_ONCE):
        entries = database.read(keys.own_entries, batch.id, first, first + _OWN_AT_ONCE - 1)
        database.write(keys.enter, entries)


def _unindexed(database: Database, keying: Keying) -> list[tuple[StoredBatch, bool]]:
    origin = None if keying.key else keying.origin
    return database.read(keys.unindexed, keying.scheme, keying.agent, origin)


def _adopt(database: Database, keying: Keying, batch: StoredBatch) -> None:
    for page in _named(database, keying, batch.id, _all(batch)):
        database.write(_enter, page)


def _all(batch: StoredBatch) -> range:
    return range(1, batch.total + 1)


def _named(
    database: Database, keying: Keying, batch: int, numbers: Sequence[int]
) -> Iterator[list[tuple[str, StoredRow]]]:
    """Recognise rows that were stored with no identity, or another, by their stored input."""
    with closing(Occurrences()) as seen:
        for start in range(0, len(numbers), _AT_ONCE):
            page = database.read(keys.stored, batch, numbers[start : start + _AT_ONCE])
            yield [(name, row) for row in page if (name := _identify(keying, row, seen))]


def _identify(keying: Keying, stored: StoredRow, seen: Occurrences) -> str | None:
    if stored.input == NO_INPUT:
        return None
    row = codec.loads(stored.input)
    if keying.key:
        return keying.by_key(row)
    opening = codec.decode(stored.opening, Opening) if stored.opening else Opening("")
    return keying.by_content(row, keying.sight.reopened(row, opening), seen)


def _enter(tx: Transaction, named: Sequence[tuple[str, StoredRow]]) -> None:
    twins = keys.twins(tx, [name for name, _ in named])
    chosen = {name: (_has_result(twin.state), twin.key) for name, twin in twins.items()}
    entries = {}
    for name, row in named:
        # The newest stands, but not one that never got as far as a result in place of one that did.
        if (rank := (_has_result(row.state), row.home)) > chosen.get(name, (False, 0)):
            chosen[name], entries[name] = rank, Latest(name, row.home)
    keys.enter(tx, list(entries.values()))
    keys.adopt(tx, [(name, keys.subject(row.home, row.identity)) for name, row in named])


def _has_result(state: str | None) -> bool:
    return state not in (None, "cancelled")


def _index_calls(database: Database, salt: str, tool: Tool, batch: int) -> None:
    after = None
    while page := database.read(effects.calls_to, tool.name, batch, after):
        for found in page:
            values = found.call and tool.once_values(codec.decode(found.call, Call).arguments)
            if values:
                found.effect.once = effects.once_digest(salt, tool.name, values)
        database.write(effects.save_once, [found.effect for found in page])
        after = page[-1].effect
