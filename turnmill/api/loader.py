"""Storing an input's rows, in short transactions, where no worker sees them yet."""

from collections.abc import Sequence
from contextlib import closing

from turnmill import codec
from turnmill.agents.moves import Opening
from turnmill.api.keying import Keying, Occurrences
from turnmill.api.matcher import Matcher
from turnmill.api.repeat_check import RepeatCheck
from turnmill.api.spool import Entry, Spool
from turnmill.ledger import batches, ids
from turnmill.ledger.batches import Input, StoredBatch
from turnmill.ledger.database import Database
from turnmill.ledger.workspaces import Blob


def load(
    database: Database,
    batch: StoredBatch,
    spool: Spool,
    keying: Keying,
    matcher: Matcher | None,
    check: RepeatCheck | None,
    acts: bool,
) -> None:
    """Store the rows that come after those that the batch has. An agent that `acts` has tools that
    are not read-only."""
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
            to_run = [pair for pair in zip(entries, inputs, strict=True) if not pair[1].kept_in]
            for entry, row in to_run if acts else ():
                row.prompt = keying.prompt(entry.input, entry.opening)
            if check:
                check.look([pair for pair in to_run if pair[1].previous is None])
            digests = {digest for entry, _ in to_run for digest in entry.files}
            blobs = [Blob(batch.id, digest, chunk.files[digest]) for digest in sorted(digests)]
            database.write(batches.add_rows, inputs, blobs)
    if check:
        check.conclude()


def _identify_by_content(entries: Sequence[Entry], keying: Keying, seen: Occurrences) -> None:
    for entry in entries:
        opening = codec.decode(entry.opening, Opening)
        entry.identity = keying.by_content(codec.loads(entry.input), opening, seen)
