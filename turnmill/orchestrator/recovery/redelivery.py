"""Ringing for the steps whose wait is over, and again for those whose message may be lost."""

import time
from collections import defaultdict

from turnmill.ledger import schedule
from turnmill.ledger.session import Session
from turnmill.ledger.timing import redelivery_seconds
from turnmill.ledger.work import Ring
from turnmill.orchestrator.recovery.leases import Membership
from turnmill.orchestrator.roster import Roster
from turnmill.orchestrator.served import ServedBatch
from turnmill.orchestrator.tasks import LiveTasks

_SCAN_INTERVAL = 0.5
_LONGEST_INTERVAL = 5.0
_CENSUS_INTERVAL = 10.0


class Redelivery:
    def __init__(
        self, session: Session, tasks: LiveTasks, roster: Roster, membership: Membership
    ) -> None:
        self._session, self._tasks = session, tasks
        self._roster, self._membership = roster, membership
        self._scan_at = self._census_at = 0.0
        # By batch. Other code may have queued a call where this worker's would not.
        self._tool_queues: dict[int, set[str]] = {}

    def scan_soon(self) -> None:
        self._scan_at = 0

    async def defer(self) -> None:
        """Tell the ledger that the messages of parked tasks have arrived."""
        now, least, seconds = time.monotonic(), redelivery_seconds(), {}
        for id, parked in self._tasks.parked.items():
            if now > max(parked.since + 1, parked.deferred_until):
                patience = 2 * (now - parked.since) + least
                parked.deferred_until, seconds[id] = now + patience, patience + least
        if seconds:
            await self._session.write(schedule.defer_redelivery, seconds)

    async def ring_due(self) -> None:
        now = time.monotonic()
        if now < self._scan_at:
            return
        # The fleet as a whole scans about as often as one worker would.
        interval = _SCAN_INTERVAL * (len(self._membership.peers) - 0.5)
        self._scan_at = now + min(_LONGEST_INTERVAL, interval)
        by_queue = defaultdict(list)
        for served in self._roster:
            by_queue[served.batch.queue].append(served)
        await self._take_census([s.batch.id for sharing in by_queue.values() for s in sharing])
        for sharing in by_queue.values():
            await self._ring_queue(sharing)

    async def _take_census(self, batch_ids: list[int]) -> None:
        known = self._tool_queues.keys() >= set(batch_ids)
        if not batch_ids or (known and time.monotonic() < self._census_at):
            return
        found = await self._session.read(schedule.tool_queues, batch_ids)
        self._census_at = time.monotonic() + _CENSUS_INTERVAL
        self._tool_queues = {id: set() for id in batch_ids}
        for id, queue in found:
            self._tool_queues[id].add(queue)

    async def _ring_queue(self, sharing: list[ServedBatch]) -> None:
        first, batch_ids = sharing[0], [served.batch.id for served in sharing]
        recorded = (queue for id in batch_ids for queue in self._tool_queues[id])
        queues = sorted({"", *recorded, *(tool.queue or "" for tool in first.tools.values())})
        depths = await self._roster.depths(first, queues)
        if depths is None:
            return
        waiting, most = dict(zip(queues, depths, strict=True)), self._tasks.concurrency
        capacity = self._membership.capacity_for(first.batch)
        roomy = [queue for queue in queues if waiting[queue] <= 2 * capacity]
        idle = [queue for queue in queues if not waiting[queue]]
        if await self._ring_some(batch_ids, roomy, idle, most) >= most:
            self.scan_soon()
        if full := [queue for queue in queues if queue not in roomy]:
            # Such a queue may stay long for the whole batch, so due steps trickle into it.
            await self._ring_some(batch_ids, full, [], most // 10 + 1)

    async def _ring_some(
        self, batch_ids: list[int], tool_queues: list[str], idle: list[str], most: int
    ) -> int:
        # Gathered over all tries: after a lost reply, the next try finds these no longer due.
        rings: list[Ring] = []
        await self._session.write(
            lambda tx: rings.extend(schedule.take_due(tx, batch_ids, tool_queues, idle, most))
        )
        self._roster.ring(rings)
        return len(rings)
