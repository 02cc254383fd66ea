"""What every worker does between steps, so that there is no scheduler to deploy."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from turnmill import codec
from turnmill.agents.definition import Definition, misfits
from turnmill.agents.member import AnyAgent
from turnmill.errors import TurnmillError
from turnmill.ledger import batches, holds, leases, schedule
from turnmill.ledger.batches import BatchOptions, StoredBatch
from turnmill.ledger.change import RING_AGAIN_AFTER
from turnmill.ledger.leases import Lease, Offer
from turnmill.ledger.tallies import Tally
from turnmill.ledger.transaction import Transaction
from turnmill.ledger.work import Ring
from turnmill.orchestrator.budget.admission import admit
from turnmill.orchestrator.served import ServedBatch
from turnmill.orchestrator.worker import Worker

log = logging.getLogger(__name__)

_BUSY_INTERVAL = 0.5
_IDLE_INTERVAL = 1.0
_AUDIT_INTERVAL = 30.0
_RELEASE_INTERVAL = 3.0
_LEAST_INTERVAL = 0.01


class Housekeeper:
    """`agents` are keyed by queue. `process` is the name under which the heart beats for it."""

    def __init__(
        self,
        worker: Worker,
        agents: Mapping[str, AnyAgent[Any]],
        offer: Offer,
        name: str,
        process: str,
    ) -> None:
        self.audit_at = time.monotonic() + _AUDIT_INTERVAL
        self._worker, self._session = worker, worker.session
        self._agents, self._offer, self._name, self._process = agents, offer, name, process
        self._lease: Lease | None = None
        self._peers: list[leases.WorkerInfo] = []
        self._left_alone: set[int] = set()
        self._scan_at = self._release_at = 0.0
        self._surveyed: asyncio.Future[None] | None = None

    async def keep_house(self) -> None:
        worker = self._worker
        while True:
            worker.chores.clear()
            try:
                await self._round()
            except TurnmillError as error:  # A batch was deleted in the middle of the round.
                log.debug("%s", error)
            except Exception:
                log.exception("Housekeeping failed, and will be tried again.")
            await asyncio.sleep(_LEAST_INTERVAL if worker.live else 0)
            rest = _BUSY_INTERVAL if worker.jobs else _IDLE_INTERVAL
            rest = min([rest, *(at - time.monotonic() for at in worker.due_at[:1])])
            with suppress(TimeoutError):
                async with asyncio.timeout(rest):
                    await worker.chores.wait()

    async def look_again(self) -> None:
        """Wait until the worker's jobs have been read from the ledger afresh."""
        if self._surveyed is None:
            self._surveyed = asyncio.get_running_loop().create_future()
        self._worker.chores.set()
        await asyncio.shield(self._surveyed)

    async def join(self) -> None:
        self.release()
        lease = self._lease = Lease(self._session.database)
        await self._session.write(lease.begin, self._process, self._name, self._offer)
        self._worker.drop_purses()
        self._session.lease = lease.id

    async def leave(self) -> None:
        await self._session.flush()
        await self._session.write(self._bury, self._session.lease, self._offer, False)

    def release(self) -> None:
        if self._lease:
            self._lease.release()

    async def _round(self) -> None:
        worker, surveyed, self._surveyed = self._worker, self._surveyed, None
        worker.rows_ended = 0
        try:
            self._peers, active = await self._session.read(self._survey)
            await self._adopt(active)
        finally:
            if surveyed:
                surveyed.set_result(None)
        await self._mind_leases()
        await self._vouch_for_parked()
        for batch, purse in worker.purses.items():
            purse.return_surplus(worker.jobs[batch].money_left if batch in worker.jobs else 0)
        due = worker.take_due()
        if not worker.draining:
            await self._ring_due(due)
            jobs = worker.jobs.values()
            mine = [job for job in jobs if self._offer.serves(job.batch.id, job.batch.queue)]
            await admit(worker, mine, self._capacity)

    def _survey(
        self, tx: Transaction
    ) -> tuple[list[leases.WorkerInfo], list[tuple[StoredBatch, Tally]]]:
        names = {agent.name for agent in self._agents.values()}
        return leases.list_workers(tx, self._session.database), schedule.active(tx, names)

    async def _adopt(self, active: list[tuple[StoredBatch, Tally]]) -> None:
        worker, jobs = self._worker, {}
        for batch, tally in active:
            if self._offer.only_batch not in (None, batch.id):
                continue
            if tally.ended == batch.total:
                await self._session.write(schedule.close_if_done, batch.id)
                continue
            job = worker.jobs.get(batch.id)
            if job and job.batch.options != batch.options:
                # It was submitted again, perhaps with other prices, ceilings or addresses.
                worker.retire(job)
                await self._session.flush()
                if (
                    job.options.rehearsal
                    and not codec.decode(batch.options, BatchOptions).rehearsal
                ):
                    # This worker may have gone on holding calls until it heard.
                    await self._session.write(holds.end_rehearsal, batch.id)
                await self._session.write(schedule.ring_soon, batch.id)
                job = None
            if job := job or await self._load(batch):
                job.update(batch, tally)
                jobs[batch.id] = job
        for job in [job for id, job in worker.jobs.items() if id not in jobs]:
            worker.retire(job)
        worker.jobs = jobs

    async def _load(self, batch: StoredBatch) -> ServedBatch | None:
        if batch.id in self._left_alone:
            return None
        stored = await self._session.read(batches.definition, batch.id)
        if stored is None:
            return None
        definition = codec.decode(stored, Definition)
        if agent := self._agents.get(batch.queue):
            # What came due while nobody served this batch should not wait for the next scan.
            self._scan_at = 0
            return ServedBatch(batch, definition, agent)
        self._left_alone.add(batch.id)
        mine = next(queue for queue, agent in self._agents.items() if agent.name == batch.agent)
        why = "; ".join(misfits(definition.interface, self._offer.agents[mine]))
        log.warning("Leaving batch %s alone, because in this worker's code %s.", batch.name, why)
        return None

    async def _mind_leases(self) -> None:
        session, now = self._session, time.monotonic()
        if not any(peer.id == session.lease for peer in self._peers):
            log.warning("This worker was taken for dead, and joins again.")
            await self.join()
            session.connected_since = now
            return
        # After an outage every lease looks expired, until its worker has had time to renew it.
        settled = now - session.connected_since > leases.LEASE
        for peer in self._peers:
            if peer.id != session.lease and (peer.known_dead or (settled and not peer.alive)):
                if await session.write(self._bury, peer.id, peer.offer, not peer.known_dead):
                    log.info("Recovered the steps of worker %s.", peer.name)
                self._scan_at = 0
        if now >= self.audit_at:
            self.audit_at = now + _AUDIT_INTERVAL
            if await session.write(leases.recover, session.lease, self._worker.live):
                self._scan_at = 0

    def _bury(self, tx: Transaction, lease: str, offer: Offer, only_if_expired: bool) -> bool:
        if not leases.expire_lease(tx, lease, only_if_expired=only_if_expired):
            return False
        # It may have taken messages for steps that it had not yet claimed.
        for batch, _ in schedule.active(tx, {queue.partition(".")[0] for queue in offer.agents}):
            if batch.queue in offer.agents and offer.only_batch in (None, batch.id):
                schedule.ring_soon(tx, batch.id)
        return True

    async def _vouch_for_parked(self) -> None:
        now, seconds = time.monotonic(), {}
        for id, parked in self._worker.parked.items():
            if now > max(parked.since + 1, parked.vouched_for):
                patience = 2 * (now - parked.since) + RING_AGAIN_AFTER
                parked.vouched_for, seconds[id] = now + patience, patience + RING_AGAIN_AFTER
        if seconds:
            await self._session.write(schedule.defer_rings, seconds)

    def _capacity(self, job: ServedBatch) -> int:
        offers = (peer.offer for peer in self._peers if peer.alive)
        return sum(o.concurrency for o in offers if o.serves(job.batch.id, job.batch.queue))

    async def _ring_due(self, at_once: bool) -> None:
        worker, now = self._worker, time.monotonic()
        if not at_once and now < self._scan_at:
            return
        # The fleet as a whole scans about as often as one worker would.
        self._scan_at = now + min(5, _BUSY_INTERVAL * (len(self._peers) - 0.5))
        by_queue = defaultdict(list)
        for job in worker.jobs.values():
            by_queue[job.batch.queue].append(job)
        # A call may have been put back for want of money just as its budget was raised.
        budgeted = {id: job.money_left for id, job in worker.jobs.items() if job.batch.budget}
        if budgeted and now >= self._release_at:
            self._release_at = now + _RELEASE_INTERVAL
            await self._session.write(schedule.release_affordable, budgeted)
        for jobs in by_queue.values():
            await self._ring_queue(jobs)

    async def _ring_queue(self, jobs: list[ServedBatch]) -> None:
        worker, job, batch_ids = self._worker, jobs[0], [job.batch.id for job in jobs]
        tool_queues = sorted({"", *(tool.queue or "" for tool in job.tools.values())})
        depths = await worker.broker.depths(
            [worker.queue(job, tool_queue) for tool_queue in tool_queues]
        )
        if depths is None:
            return
        waiting, most = dict(zip(tool_queues, depths, strict=True)), worker.concurrency
        roomy = [
            tool_queue
            for tool_queue in tool_queues
            if waiting[tool_queue] <= 2 * self._capacity(job)
        ]
        idle = [tool_queue for tool_queue in tool_queues if not waiting[tool_queue]]
        if await self._ring_some(batch_ids, roomy, idle, most) >= most:
            self._scan_at = 0
        if saturated := [tool_queue for tool_queue in tool_queues if tool_queue not in roomy]:
            # Such a queue may stay long for the whole batch, so due steps trickle into it.
            await self._ring_some(batch_ids, saturated, [], most // 10 + 1)

    async def _ring_some(
        self, batch_ids: list[int], tool_queues: list[str], idle: list[str], most: int
    ) -> int:
        # Gathered over all tries: after a lost reply, the next try finds these no longer due.
        rings: list[Ring] = []
        await self._session.write(
            lambda tx: rings.extend(schedule.take_due(tx, batch_ids, tool_queues, idle, most))
        )
        self._worker.ring(rings)
        return len(rings)
