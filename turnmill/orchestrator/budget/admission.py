"""Starting new rows as the window allows."""

import asyncio
from collections.abc import Callable

from turnmill.ledger import ids, reports, schedule
from turnmill.ledger.transaction import Transaction
from turnmill.orchestrator.budget import window
from turnmill.orchestrator.economy.sender import MOST_ROWS, WaveSender
from turnmill.orchestrator.served import ServedBatch
from turnmill.orchestrator.worker import Worker


async def admit(
    worker: Worker, jobs: list[ServedBatch], capacity: Callable[[ServedBatch], int]
) -> None:
    """`capacity` is how many steps the workers that serve a job can hold between them."""
    demands = {
        job.batch.id: (job.batch.priority, _demand(job)) for job in jobs if not job.options.economy
    }
    for job in jobs:
        batch = job.batch
        if job.options.economy and (
            batch.id not in worker.keepers or worker.keepers[batch.id].done()
        ):
            worker.keepers[batch.id] = asyncio.create_task(WaveSender(worker, job).keep())
        if batch.admitted == batch.total or job.options.rehearsal:
            continue
        if not job.options.economy:
            share = window.fair_shares(capacity(job), demands)[batch.id]
        else:
            # Rows that wait for a wave take no slots, so many more may run than there are slots.
            share = min(MOST_ROWS, _demand(job)) if len(worker.live) < worker.capacity else 0
        idle = all(ids.batch_of(step) != batch.id for step in worker.live)
        shut = batch.budget is not None and share <= job.tally.running
        if shut and idle and await worker.session.read(_is_blocked_by_dear_rows, job):
            share = job.tally.running + 1
        if share > job.tally.running:
            session, most = worker.session, worker.concurrency
            worker.ring(await session.write(schedule.admit, session.lease, batch.id, share, most))


def _is_blocked_by_dear_rows(tx: Transaction, job: ServedBatch) -> bool:
    stalled = window.is_stalled(reports.step_groups(tx, job.batch.id))
    return stalled and window.has_room(tx, job.batch, job.tally)


def _demand(job: ServedBatch) -> int:
    batch, tally = job.batch, job.tally
    rows = tally.running + (0 if job.options.rehearsal else batch.total - tally.started)
    if batch.budget is None:
        return rows
    return min(rows, window.affordable(batch.budget, tally, job.reservation))
