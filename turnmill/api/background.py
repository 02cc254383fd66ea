"""Keeping one embedded worker on a batch, for as long as the batch can move."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from turnmill.agents.member import AnyAgent
from turnmill.api.status import Progress, moves, unattended_siblings
from turnmill.api.watcher import watcher_of
from turnmill.ledger import batches
from turnmill.ledger.database import Database
from turnmill.ledger.transaction import Transaction

if TYPE_CHECKING:
    from turnmill.workers.embedded import Assignment


class Background:
    """A batch's own worker, and one for each of its siblings that it has to see through."""

    def __init__(self, database: Database, batch: int, agent: AnyAgent[Any], concurrency: int):
        self._database, self._batch = database, batch
        self._agent, self._concurrency = agent, concurrency
        self._own = self._worker_for(batch, lambda progress: progress.state == "running", True)
        self._others: dict[int, _Restarter] = {}

    @property
    def works_on_siblings(self) -> bool:
        return any(other.is_working for other in self._others.values())

    @property
    def is_working(self) -> bool:
        return self._own.is_working or self.works_on_siblings

    def start(self) -> None:
        """Raises whatever ended a previous worker."""
        self._own.start()
        self.start_siblings()

    def start_siblings(self) -> None:
        for id in self._database.read(unattended_siblings, self._database, self._batch):
            if id not in self._others:
                newer = id > self._batch
                self._others[id] = self._worker_for(id, partial(moves, whole=newer), newer)
            self._others[id].start()

    def halt(self) -> None:
        for each in (self._own, *self._others.values()):
            each.halt()

    def stop(self) -> None:
        self.halt()
        for each in (self._own, *self._others.values()):
            each.stop()

    def _worker_for(
        self, id: int, can_move: Callable[[Progress], bool], admits: bool
    ) -> "_Restarter":
        database = self._database
        on_end = partial(watcher_of(database).wake, self._batch)
        return _Restarter(database, id, self._agent, self._concurrency, can_move, admits, on_end)


class _Restarter:
    """Keeps one worker on one batch."""

    def __init__(
        self,
        database: Database,
        batch: int,
        agent: AnyAgent[Any],
        concurrency: int,
        can_move: Callable[[Progress], bool],
        admits: bool,
        on_end: Callable[[], None],
    ) -> None:
        self._database, self._batch = database, batch
        self._agent, self._concurrency = agent, concurrency
        self._can_move, self._admits, self._on_end = can_move, admits, on_end
        self._worker: Assignment | None = None
        self._starting = threading.Lock()
        # A change can land between the worker's last look and its leaving. So it leaves only if
        # nobody asked for work while it looked, and whoever asks after that starts another.
        self._deciding = threading.Lock()
        self._asked = self._leaving = False

    @property
    def is_working(self) -> bool:
        worker = self._worker
        return worker is not None and not worker.ended.done()

    def start(self) -> None:
        from turnmill.workers.embedded import Assignment

        with self._starting:
            with self._deciding:
                self._asked, leaving = True, self._leaving
            if self._worker and (leaving or self._worker.halted or self._worker.ended.done()):
                worker, self._worker = self._worker, None
                worker.ended.result()
            if self._worker is None:
                self._leaving = False
                self._worker = Assignment(
                    self._database,
                    self._agent,
                    self._batch,
                    self._concurrency,
                    self._may_leave,
                    self._admits,
                )
                self._worker.ended.add_done_callback(lambda _: self._on_end())

    def halt(self) -> None:
        if (worker := self._worker) and not worker.ended.done():
            worker.halt()

    def stop(self) -> None:
        with self._starting:
            worker, self._worker = self._worker, None
            if worker:
                worker.stop()

    def _may_leave(self, tx: Transaction) -> bool:
        self._asked = False
        deleted = batches.name_of(tx, self._batch) is None
        settled = deleted or not self._can_move(Progress(tx, self._database, self._batch))
        with self._deciding:
            self._leaving = settled and not self._asked
            return self._leaving
