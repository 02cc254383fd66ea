"""A key's rows in every batch of its agent."""

from collections.abc import Sequence

from turnmill.api.keying import identity_of
from turnmill.ledger import effects, ids, keys
from turnmill.ledger.effects import Earlier
from turnmill.ledger.transaction import Transaction


def of_key(
    tx: Transaction, agent: str, values: Sequence[str]
) -> tuple[list[tuple[int, int]], list[Earlier]]:
    """The batch and row of each run, newest first, and the calls with effects, oldest first."""
    identity = identity_of(effects.salt(tx), agent, [value.strip() for value in values])
    found = keys.history(tx, identity)
    places = [(ids.batch_of_key(key), ids.row_number(key)) for key in found]
    return places, effects.of_subjects(tx, [identity])
