"""The Celery tasks that are under way in one worker, and the slots that they share."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from turnmill.ledger import ids
from turnmill.orchestrator.retries import APART_AFTER
from turnmill.orchestrator.slots import Share, Slots

_LULL = 0.01


@dataclass(slots=True)
class Parked:
    """A task that waits for something that it needs before it can claim its step."""

    since: float
    for_batch: bool
    deferred_until: float = 0


class LiveTasks:
    """Tasks by their step's id. `on_room` is told when more fit, `on_idle` when none is left."""

    def __init__(
        self, concurrency: int, on_room: Callable[[], None], on_idle: Callable[[], None]
    ) -> None:
        self.concurrency = concurrency
        self.parked: dict[str, Parked] = {}
        self.draining = False
        self.idle = asyncio.Event()
        self._on_room, self._on_idle = on_room, on_idle
        self._tasks: dict[str, asyncio.Task[object]] = {}
        slots = Slots(concurrency)
        self._one_slot, self._all_slots = Share(slots, 1), Share(slots, concurrency)
        self._lull: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        return len(self._tasks)

    def __contains__(self, step: object) -> bool:
        return step in self._tasks

    def any_of(self, batch: int) -> bool:
        return any(ids.batch_of(step) == batch for step in self._tasks)

    @property
    def capacity(self) -> int:
        """How many tasks to hold. A parked one takes no slot, so it does not keep others out."""
        if self.draining:
            return 0
        return self.concurrency + min(len(self.parked), 2 * self.concurrency)

    def enter(self, step: str) -> bool:
        """Count the current task as this step's, unless the step has one or a drain has begun."""
        task = asyncio.current_task()
        if step in self._tasks or self.draining or not task:
            return False
        self._tasks[step] = task
        self.idle.clear()
        if self._lull:
            self._lull.cancel()
        return True

    def leave(self, step: str) -> None:
        del self._tasks[step]
        if not self._tasks:
            # A lone run leaves a gap between each step and the next, which is not idleness.
            self._lull = asyncio.get_running_loop().call_later(_LULL, self._fall_idle)

    def slot(self, crashes: int = 0) -> Share:
        """A step that may be what kills workers gets the process to itself."""
        return self._all_slots if crashes >= APART_AFTER else self._one_slot

    @contextmanager
    def parking(self, step: str, for_batch: bool = False) -> Iterator[None]:
        """Mark a wait that a drain may cancel. It must come before the claim.

        A task that waits `for_batch` to be read from the ledger holds no place in any line.
        """
        if self.draining:
            raise asyncio.CancelledError
        self.parked[step] = Parked(time.monotonic(), for_batch)
        self._on_room()
        try:
            yield
        finally:
            del self.parked[step]

    def cancel_parked(self, batch: int) -> None:
        """Have a batch's tasks give up their places in line for money and quota."""
        for step, parked in self.parked.items():
            if not parked.for_batch and ids.batch_of(step) == batch:
                self._tasks[step].cancel()

    async def drain(self) -> None:
        """Start nothing more, and wait for the steps that have been claimed."""
        self.draining = True
        for step in self.parked:
            self._tasks[step].cancel()
        while self._tasks:
            await self.idle.wait()

    def cancel_all(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def _fall_idle(self) -> None:
        self._on_idle()
        self.idle.set()
