"""Workers inside the user's own process, on kombu's memory transport.

Celery's worker state is global, so a process has one Celery consumer. It starts on first use, on
daemon threads, and touches neither signals, logging nor the host's event loop. Each batch that the
process works on gets a worker of its own on it.
"""

import asyncio
import atexit
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any

import uvloop

from turnmill.agents.member import AnyAgent
from turnmill.errors import DiskFull, ServerError
from turnmill.ledger.database import Database
from turnmill.ledger.transaction import Transaction
from turnmill.orchestrator.observer import Observer
from turnmill.orchestrator.worker import Worker, offer_of
from turnmill.tools.loops import run_past_exits
from turnmill.workers import host
from turnmill.workers.app import workers
from turnmill.workers.brokers import MemoryBroker
from turnmill.workers.celery_internals.pool import Intake
from turnmill.workers.celery_internals.transports import Mailbox, MemoryTransport
from turnmill.workers.heartbeat import Heartbeat
from turnmill.workers.preflight import check_tools

GRACE = 30.0
_LOOK_EVERY = 0.25
_LONGEST_REST = 5.0
_starting = threading.Lock()


def worker_name() -> str:
    return f"turnmill-{os.getpid()}@{socket.gethostname()}"


def start_memory_consumer(
    intake: Intake, on_exit: Callable[[BaseException | None], object]
) -> Mailbox:
    mailbox = Mailbox()
    intake.wake_consumer = mailbox.stirred.set
    host.start_consumer(
        intake,
        url="memory://localhost",
        transport=MemoryTransport,
        options={"mailbox": mailbox},
        queues=["turnmill"],
        name=worker_name(),
        concurrency=1,
        remote=False,
        on_exit=on_exit,
    )
    return mailbox


@cache
def _host(pid: int) -> tuple[Intake, Mailbox, Future[BaseException | None]]:
    """Keyed by process, because a forked child inherits none of the threads."""
    loop = uvloop.new_event_loop()
    for_ever = loop, loop.create_future()
    threading.Thread(
        target=run_past_exits, args=for_ever, name="turnmill-loop", daemon=True
    ).start()
    intake, ended = host.new_intake(loop), Future[BaseException | None]()
    ended.add_done_callback(lambda _: _host.cache_clear())
    return intake, start_memory_consumer(intake, ended.set_result), ended


class EmbeddedWorker:
    """Works on one batch in the background, until `is_settled` says that nothing can move."""

    def __init__(
        self,
        database: Database,
        agents: Sequence[AnyAgent[Any]],
        batch: int,
        concurrency: int,
        is_settled: Callable[[Transaction], bool],
        admits: bool = True,
    ) -> None:
        check_tools(agents)
        with _starting:
            self._intake, self._mailbox, self._consumer_ended = _host(os.getpid())
        self._database, self._agents, self._is_settled = database, agents, is_settled
        self._offer = offer_of(agents, concurrency, None)
        self._offer.admits, self._offer.batches = admits, frozenset({batch})
        self._stopping = asyncio.Event()
        self.ended: Future[None] = asyncio.run_coroutine_threadsafe(self._work(), self._intake.loop)
        atexit.register(self.stop)
        self.ended.add_done_callback(lambda _: atexit.unregister(self.stop))

    def stop(self) -> None:
        """Let the calls in flight finish, and start no others."""
        self._intake.loop.call_soon_threadsafe(self._stopping.set)
        self.ended.result()

    async def _work(self) -> None:
        route = secrets.token_hex(4)
        broker = MemoryBroker(self._mailbox, self._intake, route)
        worker = Worker(
            self._database, broker, self._agents, self._offer, worker_name(), route, Observer()
        )
        workers[route] = worker
        self._intake.notice_room()
        heartbeat = Heartbeat(self._database, route)
        working = asyncio.create_task(self._until_settled(worker))
        session, grace = worker.session, GRACE
        try:
            while not working.done() and not self._stopping.is_set():
                await asyncio.wait([working], timeout=_LOOK_EVERY)
                if self._consumer_ended.done():
                    cause = self._consumer_ended.result()
                    raise ServerError(
                        f"The worker's consumer has stopped ({cause!r}). All that was recorded is "
                        "intact. Run the batch again to go on."
                    ) from cause
                if isinstance(session.trouble, DiskFull):
                    grace = 0
                    raise session.trouble
            if working.done():
                working.result()
        finally:
            working.cancel()
            try:
                await worker.stop(grace)
            finally:
                heartbeat.stop()
                del workers[route]

    async def _until_settled(self, worker: Worker) -> None:
        await worker.start()
        rest = _LOOK_EVERY
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(rest):
                    await worker.tasks.idle.wait()
            worker.tasks.idle.clear()
            if worker.housekeeping and worker.housekeeping.done():
                worker.housekeeping.result()
            if len(worker.tasks) <= len(worker.tasks.parked):
                asked_at = time.monotonic()
                if await worker.session.read(self._is_settled):
                    return
                # With many waiting steps the question is dear, and may be asked for hours.
                rest = min(_LONGEST_REST, max(_LOOK_EVERY, 10 * (time.monotonic() - asked_at)))
