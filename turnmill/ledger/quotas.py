"""The limiter's shared state. The ledger only locks and keeps it."""

from msgspec import Struct
from sqlalchemy import bindparam, select

from turnmill.ledger.driver import Frequent
from turnmill.ledger.tables import quotas
from turnmill.ledger.transaction import Transaction

_LOCK = Frequent(select(quotas.c.state).where(quotas.c.name == bindparam("name")).with_for_update())


class _Quota(Struct):
    name: str
    state: bytes


def lock(tx: Transaction, name: str) -> bytes:
    """The state, which is empty at first."""
    state: bytes | None = tx.scalar(_LOCK, name=name)
    if state is None:
        tx.write("ensure", quotas, [_Quota(name, b"")])
        state = tx.scalar(_LOCK, name=name)
    return state or b""


def save(tx: Transaction, name: str, state: bytes) -> None:
    tx.write("update", quotas, [_Quota(name, state)])


def every(tx: Transaction) -> list[bytes]:
    return [state for state in tx.scalars(select(quotas.c.state)) if state]
