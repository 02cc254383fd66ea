"""What people think of a batch's answers."""

import hashlib
import json
from collections import defaultdict

from msgspec import Struct
from sqlalchemy import select

from turnmill import codec
from turnmill.ledger.tables import ratings
from turnmill.ledger.transaction import Transaction, columns


class StoredRating(Struct):
    batch_id: int
    row: int
    person: bytes
    scores: bytes
    answer: str | None
    at: float


def digest(output: object) -> str:
    """Tells the answer that was rated from one that the row got later."""
    return hashlib.sha256(json.dumps(output, sort_keys=True).encode()).hexdigest()[:16]


def rate(tx: Transaction, batch: int, row: int, person: bytes, scores: bytes, answer: str) -> None:
    """A person's later rating of a row replaces their earlier one."""
    tx.write("replace", ratings, [StoredRating(batch, row, person, scores, answer, tx.now)])


def between(tx: Transaction, batch: int, first: int, last: int) -> dict[int, list[StoredRating]]:
    """Each rated row's ratings, oldest first."""
    wanted = ratings.c.batch_id == batch, ratings.c.row.between(first, last)
    query = (
        select(*columns(ratings, StoredRating)).where(*wanted).order_by(ratings.c.row, ratings.c.at)
    )
    found = defaultdict(list)
    for rating in tx.load(StoredRating, query):
        found[rating.row].append(rating)
    return dict(found)


def shown(given: list[StoredRating], output: object) -> list[codec.Json]:
    """As a result carries them. Those of an earlier answer are marked `outdated`."""
    answer = digest(output)
    return [
        {"by": codec.loads(rating.person), **codec.loads(rating.scores)}
        | ({} if rating.answer == answer else {"outdated": True})
        for rating in given
    ]


def any_in(tx: Transaction, batch: int) -> bool:
    return tx.scalar(select(ratings.c.row).where(ratings.c.batch_id == batch).limit(1)) is not None
