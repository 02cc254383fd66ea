"""A worker's life: join the ledger, perform the steps that it is rung for, drain and leave."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from turnmill.agents.definition import Definition
from turnmill.agents.member import AnyAgent
from turnmill.ledger import ids
from turnmill.ledger.database import Database
from turnmill.ledger.leases import Offer
from turnmill.orchestrator.budget.local import LeaseEnded
from turnmill.orchestrator.housekeeping import Housekeeper
from turnmill.orchestrator.observer import Observer
from turnmill.orchestrator.steps.infer import infer
from turnmill.orchestrator.steps.reconcile import reconcile
from turnmill.orchestrator.steps.tool import call_tool
from turnmill.orchestrator.worker import Broker, Worker, queue_name

log = logging.getLogger(__name__)

_TIME_TO_LEAVE = 5.0
_LULL = 0.01


def offer_of(
    agents: Sequence[AnyAgent[Any]],
    concurrency: int,
    tool_queues: Sequence[str] | None,
    only_batch: int | None = None,
) -> Offer:
    definitions = [Definition.of(agent) for agent in agents]
    interfaces = {definition.queue: definition.interface for definition in definitions}
    return Offer(
        interfaces, None if tool_queues is None else list(tool_queues), concurrency, only_batch
    )


def queues_of(database: Database, offer: Offer) -> list[str]:
    tool_queues = offer.tool_queues or [""]
    return [
        queue_name(database.token, queue, tool_queue)
        for queue in offer.agents
        for tool_queue in tool_queues
    ]


class Engine:
    """Create and use it on the loop that its steps run on."""

    def __init__(
        self,
        database: Database,
        broker: Broker,
        agents: Sequence[AnyAgent[Any]],
        offer: Offer,
        name: str,
        process: str,
        observer: Observer,
    ) -> None:
        self.worker = Worker(database, broker, offer.concurrency, observer)
        by_queue = {Definition.of(agent).queue: agent for agent in agents}
        self.idle = asyncio.Event()
        self._agents = agents
        self._housekeeper = Housekeeper(self.worker, by_queue, offer, name, process)
        self._housekeeping: asyncio.Task[None] | None = None
        self._lull: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    async def start(self) -> None:
        # Importing an SDK takes seconds, which must not pass between a claim and its call.
        for _, member in (pair for agent in self._agents for pair in agent.walk()):
            if member.setup:
                self.worker.client(member.setup.model)
        await self._housekeeper.join()
        self._housekeeping = asyncio.create_task(self._housekeeper.keep_house())

    async def perform(self, kind: str, id: str, name: str = "", crashes: int = 0) -> str:
        """Do one step if it can be claimed. An `id` that is only a batch's says: look at it."""
        worker, task = self.worker, asyncio.current_task()
        if id in worker.live or worker.draining or not task:
            return "skipped"
        worker.live.add(id)
        self._tasks.add(task)
        self.idle.clear()
        if self._lull:
            self._lull.cancel()
        worker.observer.step_began(kind)
        outcome, began = "skipped", time.monotonic()
        try:
            with suppress(asyncio.CancelledError, LeaseEnded):
                if await self._perform(kind, id, name, crashes):
                    outcome = "committed"
            return outcome
        except Exception as error:
            outcome = "error"
            log.error("Step %s was cut off by an unexpected %s.", id, type(error).__name__)
            # The audit finds the step running with no task, and recovers it as after a crash.
            self._housekeeper.audit_at = 0
            raise
        finally:
            worker.observer.step_ended(kind, id, outcome, time.monotonic() - began)
            worker.live.discard(id)
            self._tasks.discard(task)
            if not worker.live:
                # A lone run leaves a gap between each step and the next, which is not idleness.
                self._lull = asyncio.get_running_loop().call_later(_LULL, self._fall_idle)

    def _fall_idle(self) -> None:
        self.worker.chores.set()
        self.idle.set()

    async def _perform(self, kind: str, id: str, name: str, crashes: int) -> bool:
        worker, batch = self.worker, ids.batch_of(id)
        if batch not in worker.jobs or not ids.run_of(id):
            with worker.parking(id, has_job=False):
                await self._housekeeper.look_again()
        job = worker.jobs.get(batch)
        if not job or not ids.run_of(id):
            return False
        if kind == "infer":
            return await infer(worker, job, id, crashes)
        if kind == "tool":
            return await call_tool(worker, job, id, name, crashes)
        return await reconcile(worker, job, id, crashes)

    async def stop(self, grace: float) -> None:
        """Start nothing more, let what is under way finish within `grace` seconds, and leave."""
        worker = self.worker
        worker.draining = True
        for parked in worker.parked.values():
            if parked.task:
                parked.task.cancel()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(grace):
                    while worker.live:
                        await self.idle.wait()
        finally:
            if worker.live:
                log.warning("Giving up on %d steps that are still under way.", len(worker.live))
            for task in [*self._tasks, *filter(None, [self._housekeeping])]:
                task.cancel()
            # If the ledger is away, the lease runs out by itself.
            with suppress(TimeoutError):
                async with asyncio.timeout(_TIME_TO_LEAVE):
                    await self._housekeeper.leave()
            self._housekeeper.release()
            await worker.close()
