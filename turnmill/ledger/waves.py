"""Economy mode: model calls wait in a pool, and go to the provider together as a wave.

A wave stands in for a worker. It owns its steps' attempts, and has a share of the budget as large
as their worst cases, so neither is disturbed when the worker that keeps it dies.
"""

import secrets
from collections.abc import Collection, Mapping

from msgspec import Struct
from sqlalchemy import ColumnElement, Update, and_, delete, select, update

from turnmill.ledger import allowances, batches, claims, ids, leases
from turnmill.ledger.tables import steps, tallies, waves
from turnmill.ledger.tallies import WAVE_PREFIX
from turnmill.ledger.transaction import Transaction, among, columns, within
from turnmill.ledger.work import History, StoredStep


class Wave(Struct):
    id: str
    batch_id: int
    account: str
    remote_id: str | None
    requests: int
    keeper: str | None
    created_at: float


class _Terms(Struct):
    id: str
    input: bytes


def of_batch(tx: Transaction, batch: int) -> list[Wave]:
    query = select(*columns(waves, Wave)).where(waves.c.batch_id == batch)
    return tx.load(Wave, query.order_by(waves.c.created_at))


def remote_ids(tx: Transaction) -> set[str]:
    return set(tx.scalars(select(waves.c.remote_id)))


def pooled(tx: Transaction, batch: int) -> list[StoredStep]:
    """Those of the runs that have got furthest come first."""
    query = select(*columns(steps, StoredStep)).where(within(steps.c.id, ids.batch_range(batch)))
    found = tx.load(StoredStep, query.where(steps.c.reason == "pool"))
    return sorted(found, key=lambda step: (-ids.place_of(step.id)[0], ids.row_of(step.id)))


def _of_wave(wave: Wave) -> ColumnElement[bool]:
    in_batch = within(steps.c.id, ids.batch_range(wave.batch_id))
    return and_(in_batch, steps.c.owner == wave.id, steps.c.reason == "wave")


def steps_of(tx: Transaction, wave: Wave) -> list[str]:
    return tx.scalars(select(steps.c.id).where(_of_wave(wave)))


def with_histories(
    tx: Transaction, step_ids: Collection[str], wave: Wave | None = None
) -> list[tuple[StoredStep, History]]:
    """Those of the steps that are still in the wave or, without one, in the pool."""
    still_there = _of_wave(wave) if wave else steps.c.reason == "pool"
    query = select(*columns(steps, StoredStep)).where(among(steps.c.id, "ids"), still_there)
    found = tx.load(StoredStep, query, ids=step_ids)
    histories = claims.histories(tx, {ids.run_of(step.id): None for step in found})
    return [(step, histories[ids.run_of(step.id)]) for step in found]


def begin(
    tx: Transaction, lease: str, batch: int, account: str, terms: Mapping[str, bytes]
) -> Wave | None:
    """Record the intent to create a wave of exactly these steps, or return None if it may not be.

    Each step keeps the `terms` of its request, since other code may be the one to get the reply.

    A batch has one creation unresolved at a time. Those of other batches are no hindrance, as a
    lost one is known by its custom ids, and nobody may be there to resolve them.
    """
    if leases.serial(tx, lease) is None:
        return None
    stored = batches.get(tx, batch, lock=True)
    if stored.state != "active" or not all(wave.remote_id for wave in of_batch(tx, batch)):
        return None
    step_ids, chosen = terms.keys(), (among(steps.c.id, "ids"), steps.c.reason == "pool")
    locked = select(steps.c.reserved).where(*chosen).order_by(steps.c.id).with_for_update()
    worst = tx.scalars(locked, ids=step_ids)
    id = WAVE_PREFIX + secrets.token_hex(6)
    if len(worst) < len(step_ids) or not allowances.set_aside(tx, stored, id, sum(worst)):
        return None
    wave = Wave(id, batch, account, None, len(worst), lease, tx.now)
    join = update(steps).where(*chosen).values(reason="wave", owner=wave.id)
    tx.execute(join.values(attempt=steps.c.attempt + 1), ids=step_ids)
    tx.write("update", steps, [_Terms(*pair) for pair in terms.items()])
    tx.write("insert", waves, [wave])
    return wave


def resolve(tx: Transaction, wave: Wave, remote_id: str) -> bool:
    """False if the wave has been closed."""
    named = update(waves).where(waves.c.id == wave.id).values(remote_id=remote_id)
    return bool(tx.execute(named).rowcount)


def withdraw(tx: Transaction, wave: Wave) -> None:
    """Return to the pool the steps of a wave that was never created, unless it has turned up."""
    if tx.execute(delete(waves).where(waves.c.id == wave.id, waves.c.remote_id.is_(None))).rowcount:
        tx.execute(update(steps).where(_of_wave(wave)).values(reason="pool"))
        tx.execute(_share(wave).values(allowance=0))


def write_off(tx: Transaction, wave: Wave) -> None:
    """Nobody will learn what a wave cost, so count all that it might as lost."""
    still_open = _share(wave).where(tallies.c.allowance > 0)
    tx.execute(still_open.values(lost=tallies.c.allowance - tallies.c.cost))


def close(tx: Transaction, wave: Wave) -> None:
    """End a wave that holds no more steps, and free the money that it did not use."""
    tx.execute(delete(waves).where(waves.c.id == wave.id))
    tx.execute(_share(wave).values(allowance=0))


def _share(wave: Wave) -> Update:
    return update(tallies).where(
        tallies.c.batch_id == wave.batch_id, tallies.c.worker_id == wave.id
    )
