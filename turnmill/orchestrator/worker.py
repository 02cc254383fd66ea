"""What all the steps in one worker share: the ledger, the broker, slots, money and clients."""

import asyncio
import heapq
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

from turnmill import codec
from turnmill.errors import TurnmillError
from turnmill.ledger import control, ids
from turnmill.ledger.batches import Pause
from turnmill.ledger.database import Database
from turnmill.ledger.session import Session
from turnmill.ledger.work import Commit, End, Ring, Take, Turn, Wait, Work
from turnmill.orchestrator.budget.local import LocalBudget
from turnmill.orchestrator.observer import Observer
from turnmill.orchestrator.quota.limiter import Limiter
from turnmill.orchestrator.replay import Replay
from turnmill.orchestrator.retries import APART_AFTER
from turnmill.orchestrator.served import ModelBinding, ServedBatch
from turnmill.orchestrator.slots import Share, Slots
from turnmill.providers import Client, Model
from turnmill.tools import Tool

log = logging.getLogger(__name__)

# A busy worker's steps mostly wait on a model. The slower that is, the less they lose by waiting
# for a larger group commit.
_SPACING_PER_STEP = 0.0002
_SPACING_PER_SECOND_OF_CALL = 0.025
_SPACING_CAPS = 0.025, 0.1


class Broker(Protocol):
    """A doorbell. Any message may be lost or doubled."""

    def ring(self, queue: str, batch: str, rings: Sequence[Ring]) -> None: ...

    async def depths(self, queues: Sequence[str]) -> list[int] | None:
        """How many messages wait in each queue, or None if the broker is away."""

    def notice_room(self) -> None:
        """The worker may now have room for more messages."""


def queue_name(ledger: str, queue: str, tool_queue: str = "") -> str:
    return f"turnmill.{ledger}.{queue}.{tool_queue}".removesuffix(".")


@dataclass(slots=True)
class Parked:
    """A task that waits for something that it needs before it can claim its step."""

    task: asyncio.Task[object] | None
    since: float
    has_job: bool
    vouched_for: float = 0


class Worker:
    def __init__(
        self, database: Database, broker: Broker, concurrency: int, observer: Observer
    ) -> None:
        self.observer = observer
        self.broker = broker
        self.concurrency = concurrency
        self.session = Session(database, self.ring, self._spacing, observer.group_committed)
        slots = Slots(concurrency)
        self.slot, self._all_slots = Share(slots, 1), Share(slots, concurrency)
        self.jobs: dict[int, ServedBatch] = {}
        self.purses: dict[int, LocalBudget] = {}
        self.live: set[str] = set()
        self.parked: dict[str, Parked] = {}
        self.draining = False
        # Set when housekeeping has something to do.
        self.chores = asyncio.Event()
        self.due_at: list[float] = []
        self.rows_ended = 0
        self._call_seconds = 0.0
        self._tool_slots: dict[Tool, tuple[Slots, asyncio.Lock]] = {}
        self.keepers: dict[int, asyncio.Task[None]] = {}
        self._clients: dict[bytes, Client] = {}
        self._limiters: dict[tuple[str, str], Limiter] = {}

    @property
    def capacity(self) -> int:
        """How many tasks to hold. A parked one takes no slot, so it does not keep others out."""
        if self.draining:
            return 0
        return self.concurrency + min(len(self.parked), 2 * self.concurrency)

    @contextmanager
    def parking(self, step: str, has_job: bool = True) -> Iterator[None]:
        """Mark a wait that a drain may cancel. It must come before the claim."""
        if self.draining:
            raise asyncio.CancelledError
        self.parked[step] = Parked(asyncio.current_task(), time.monotonic(), has_job)
        self.broker.notice_room()
        try:
            yield
        finally:
            del self.parked[step]

    def slots_for(self, crashes: int) -> Share:
        """A step that may be what kills workers gets the process to itself."""
        return self._all_slots if crashes >= APART_AFTER else self.slot

    def purse(self, job: ServedBatch) -> LocalBudget:
        if job.batch.id not in self.purses:
            self.purses[job.batch.id] = LocalBudget(self.session, job.batch.id)
        return self.purses[job.batch.id]

    def tool_slots(self, tool: Tool) -> tuple[Slots, asyncio.Lock]:
        """Its limit in this process, and the lock of the one task that may ask at its gate."""
        if tool not in self._tool_slots:
            self._tool_slots[tool] = Slots(tool.concurrency), asyncio.Lock()
        return self._tool_slots[tool]

    def client(self, model: Model) -> Client:
        key = codec.dumps(model)
        if key not in self._clients:
            self._clients[key] = Client(model, self.concurrency)
        return self._clients[key]

    def line(self, binding: ModelBinding) -> tuple[Client, Limiter]:
        client = self._clients.get(binding.address) or self.client(binding.setup.model)
        key = client.account, client.model.id
        if key not in self._limiters:
            self._limiters[key] = Limiter(self.session, *key)
        return client, self._limiters[key]

    def queue(self, job: ServedBatch, tool_queue: str) -> str:
        return queue_name(self.session.database.token, job.batch.queue, tool_queue)

    def ring(self, rings: Sequence[Ring]) -> None:
        grouped = defaultdict(list)
        for ring in rings:
            grouped[ring.batch_id, ring.tool_queue].append(ring)
        for (batch, tool_queue), group in grouped.items():
            # A batch that is paused is rung for again when it is resumed.
            if job := self.jobs.get(batch):
                self.broker.ring(self.queue(job, tool_queue), job.batch.name, group)

    async def claim(self, take: Take) -> Work | None:
        return None if self.draining else await self.session.take(take)

    async def commit(self, job: ServedBatch, commit: Commit, replay: Replay | None = None) -> bool:
        if not await self.session.commit(commit):
            return False
        self.observer.committed(job.batch.name, commit)
        if commit.bill:
            self._call_seconds += (min(10, commit.records[0].seconds) - self._call_seconds) / 50
        then = commit.then
        if isinstance(then, Turn) and replay:
            job.bookmarks.keep(ids.run_of(commit.step.id), replay)
        elif isinstance(then, Wait) and then.delay is not None:
            # Rounded up, so that many steps that back off together wake the housekeeper once.
            due_at = math.ceil((time.monotonic() + then.delay) * 10) / 10
            if not self.due_at or due_at < self.due_at[0]:
                self.chores.set()
            heapq.heappush(self.due_at, due_at)
        elif isinstance(then, End) and ids.run_of(commit.step.id) == ids.root_of(commit.step.id):
            await self._row_ended(job, then)
        return True

    def take_due(self) -> bool:
        """Whether a step that this worker put back has come due since the last time of asking."""
        now, count = time.monotonic(), len(self.due_at)
        while self.due_at and self.due_at[0] <= now:
            heapq.heappop(self.due_at)
        return len(self.due_at) < count

    async def pause(self, job: ServedBatch, why: Pause) -> None:
        # A call that began before an earlier pause holds an old job, and must not undo a resume.
        if self.jobs.get(job.batch.id) is job:
            self.retire(job)
            log.warning("Pausing batch %s (%s).", job.batch.name, why.cause)
            with suppress(TurnmillError):
                await self.session.write(control.pause, job.batch.id, why)

    def retire(self, job: ServedBatch) -> None:
        """Stop serving a job. Its parked tasks give up their places in line for money and quota."""
        if self.jobs.get(job.batch.id) is job:
            del self.jobs[job.batch.id]
        for id, parked in self.parked.items():
            if parked.task and parked.has_job and ids.batch_of(id) == job.batch.id:
                parked.task.cancel()

    async def close(self) -> None:
        self.drop_purses()
        for keeper in self.keepers.values():
            keeper.cancel()
        for limiter in self._limiters.values():
            await limiter.close()
        self.session.close()
        for client in self._clients.values():
            await client.close()

    def drop_purses(self) -> None:
        while self.purses:
            self.purses.popitem()[1].close()

    async def _row_ended(self, job: ServedBatch, end: End) -> None:
        self.rows_ended += 1
        if self.rows_ended * 10 >= min(self.concurrency, job.tally.running):
            self.chores.set()
        if end.error_kind is None:
            job.breaker.succeeded("rows")
        # Rows fail sooner than they succeed, so a batch may well begin with a run of failures.
        elif end.error_kind != "invalid_input" and (
            streak := job.breaker.failed("rows", end.error_kind, len(self.live))
        ):
            message = f"{streak} rows in a row failed as {end.error_kind}. The last: {end.error}"
            await self.pause(job, Pause("failures", message))

    def _spacing(self) -> float:
        low, high = _SPACING_CAPS
        widest = max(low, _SPACING_PER_SECOND_OF_CALL * self._call_seconds)
        return min(widest, high, _SPACING_PER_STEP * len(self.live))
