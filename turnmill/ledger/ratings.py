"""What people think of a batch's answers."""

from collections import defaultdict

from msgspec import Struct
from sqlalchemy import select

from turnmill.ledger.tables import ratings
from turnmill.ledger.transaction import Transaction, columns


class StoredRating(Struct):
    batch_id: int
    row: int
    person: bytes
    scores: bytes
    at: float


def rate(tx: Transaction, batch: int, row: int, person: bytes, scores: bytes) -> None:
    """A person's later rating of a row replaces their earlier one."""
    tx.write("replace", ratings, [StoredRating(batch, row, person, scores, tx.now)])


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


def any_in(tx: Transaction, batch: int) -> bool:
    return tx.scalar(select(ratings.c.row).where(ratings.c.batch_id == batch).limit(1)) is not None
