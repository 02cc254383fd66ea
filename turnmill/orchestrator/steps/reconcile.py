"""The reconcile step: join a turn's results, apply the limits, and open the next turn."""

from turnmill.ledger import ids
from turnmill.ledger.work import Commit, End, Take
from turnmill.orchestrator.retries import GIVE_UP_AFTER
from turnmill.orchestrator.served import ServedBatch
from turnmill.orchestrator.worker import Worker

KEEPS_CRASHING = "This step kept stopping its worker's process."


async def reconcile(worker: Worker, job: ServedBatch, id: str, crashes: int) -> bool:
    async with worker.slots_for(crashes):
        kept = job.bookmarks.take(ids.run_of(id))
        take = Take(
            id, worker.session.lease, load="history", bookmark=kept.bookmark if kept else None
        )
        work = await worker.claim(take)
        if not work or not work.history:
            return False
        if work.step.crashes >= GIVE_UP_AFTER:
            return await worker.commit(job, Commit(work.step, End(None, "crashed", KEEPS_CRASHING)))
        replay = job.replay(work.history, [], kept)
        return await worker.commit(job, Commit(work.step, *replay.then()), replay)
