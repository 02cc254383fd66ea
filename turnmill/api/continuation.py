"""Whether a submission is an existing batch again, which then simply goes on."""

import time

from turnmill import codec
from turnmill.agents.moves import Opening
from turnmill.agents.sight import is_reformatted
from turnmill.api.keying import Keying
from turnmill.api.matcher import AgentChanged, Terms
from turnmill.api.spool import Spool, SpooledRow
from turnmill.ledger import batches, keys
from turnmill.ledger.batches import Input, StoredBatch
from turnmill.ledger.database import Database
from turnmill.ledger.tombstones import Remains


def continues(
    database: Database, old: StoredBatch, spool: Spool, keying: Keying, terms: Terms
) -> bool:
    """The agent's version is known to be the same. Without a key, rows may have been appended."""
    fits = spool.count == old.total if keying.key else spool.count >= old.total
    if not fits or old.options.key != list(keying.key):
        return False
    reworded = False
    for stored, entry in zip(batches.stored_rows(database, old), spool.entries(), strict=False):
        if stored.remains:
            if (
                Remains.read(stored.remains).input
                != Remains.of(keying.salt, entry.input, b"").input
            ):
                return False
            continue
        if stored.input != entry.input and codec.loads(stored.input) != codec.loads(entry.input):
            return False
        if stored.opening != entry.opening:
            then, now = _openings(stored, entry)
            if now.problem:  # Such as a file that has gone since it was stored.
                continue
            if then.attachments != now.attachments:
                return False
            if now.formats and is_reformatted(codec.loads(entry.input), then, now):
                return False
            reworded |= keying.sight.renders and then.text != now.text
    if reworded and not (keying.key or terms.keep_results):
        raise AgentChanged(old.name, ["the prompt differs"])
    with database.reading() as tx:
        expired = terms.max_age and keys.has_result_before(tx, old.id, time.time() - terms.max_age)
        return not (reworded or expired or keys.is_overtaken(tx, old))


def _openings(stored: Input, entry: SpooledRow) -> tuple[Opening, Opening]:
    then = codec.decode(stored.opening, Opening) if stored.opening else Opening("")
    return then, codec.decode(entry.opening, Opening)
