"""Storing an input's rows, in short transactions, where no worker sees them yet."""

from collections.abc import Sequence
from contextlib import closing

from turnmill import codec
from turnmill.agents.moves import Opening
from turnmill.api.keying import Keying, Occurrences
from turnmill.api.matcher import Matcher
from turnmill.api.repeat_check import RepeatCheck
from turnmill.api.spool import Spool, SpooledRow
from turnmill.ledger import batches, ids, tombstones
from turnmill.ledger.batches import Input, StoredBatch
from turnmill.ledger.database import Database
from turnmill.ledger.tombstones import NO_INPUT, NO_OPENING, Remains
from turnmill.ledger.workspaces import Blob


def load(
    database: Database,
    batch: StoredBatch,
    spool: Spool,
    keying: Keying,
    matcher: Matcher | None,
    check: RepeatCheck | None,
    acts: bool,
    afresh: bool,
) -> list[int]:
    """Store the rows that come after those that the batch has. An agent that `acts` has tools that
    are not read-only.

    A row that was erased on request is stored empty, unless the batch starts `afresh`. Returns the
    keys of those that keep no result, and must be ended.
    """
    any_erased, to_end = database.read(tombstones.exist), []
    if batch.state != "loading":
        database.write(batches.drop_rows_after, batch.id, batch.total)
    with closing(Occurrences()) as seen:
        for chunk in spool:
            if matcher and not keying.key:
                _identify_by_content(chunk.entries, keying, seen)
            entries = [entry for entry in chunk.entries if entry.number > batch.total]
            if not entries:
                continue
            inputs = [
                Input(ids.row_key(batch.id, e.number), e.input, e.opening, e.identity)
                for e in entries
            ]
            if matcher:
                matcher.match(entries, inputs)
            if any_erased:
                to_end += _leave_out_erased(database, keying, inputs, afresh)
            paired = zip(entries, inputs, strict=True)
            to_run = [(entry, row) for entry, row in paired if not (row.kept_in or row.remains)]
            for entry, row in to_run if acts else ():
                row.prompt = keying.prompt(entry.input, entry.opening)
            if check:
                check.look([pair for pair in to_run if pair[1].previous is None])
            digests = {digest for entry, _ in to_run for digest in entry.files}
            blobs = [Blob(batch.id, digest, chunk.files[digest]) for digest in sorted(digests)]
            database.write(batches.add_rows, inputs, blobs)
    if check:
        check.conclude()
    return to_end


def _leave_out_erased(
    database: Database, keying: Keying, inputs: Sequence[Input], afresh: bool
) -> list[int]:
    marks = [tombstones.marks(keying.salt, keying.agent, r.input, r.identity) for r in inputs]
    found = database.read(tombstones.found, [mark for each in marks for mark in each])
    if afresh and found:
        database.write(tombstones.lift, found)
    if afresh:
        return []
    erased = [row for row, own in zip(inputs, marks, strict=True) if not found.isdisjoint(own)]
    for row in erased:
        row.remains = codec.dumps(Remains.of(keying.salt, row.input, row.opening, on_request=True))
        row.input, row.opening = NO_INPUT, NO_OPENING
        if not row.kept_in:
            row.previous = row.home = None
    return [row.key for row in erased if not row.kept_in]


def _identify_by_content(entries: Sequence[SpooledRow], keying: Keying, seen: Occurrences) -> None:
    for entry in entries:
        opening = codec.decode(entry.opening, Opening)
        entry.identity = keying.by_content(codec.loads(entry.input), opening, seen)
