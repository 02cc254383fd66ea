"""Starting new rows as the window allows."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from turnmill.errors import TurnmillError
from turnmill.ledger import schedule
from turnmill.ledger.allowances import EXPOSURE
from turnmill.ledger.tallies import totals
from turnmill.ledger.transaction import Transaction
from turnmill.orchestrator.budget import window
from turnmill.orchestrator.recovery.leases import Membership
from turnmill.orchestrator.runtime import Runtime
from turnmill.orchestrator.served import ServedBatch
from turnmill.providers.batch_apis import MOST_REQUESTS

# Of the money left, the part that the calls in flight aim to stay within. A wave outlives a crash,
# so it may take more, and leaves only what its rows will need afterwards.
_AIM, _WAVE_AIM = 0.85 * EXPOSURE, 0.5
_MOST_IN_ONE_WRITE = 500
# Sharing out is done again only after this many times as long as it last took.
_REST_AFTER_SHARING = 50


class _Unstarted(NamedTuple):
    """A batch with rows to start: how many it could run, and the `slots` that it has a share of."""

    served: ServedBatch
    demand: int
    slots: int


class Admission:
    """Remembers what each batch asks for, so that a round need only hear of those that it read."""

    def __init__(self, runtime: Runtime, membership: Membership) -> None:
        self._runtime, self._membership = runtime, membership
        self._unstarted: dict[int, _Unstarted] = {}
        # The priority and the demand of each batch that can use slots.
        self._demands: dict[int, tuple[int, int]] = {}
        self._shares: dict[int, dict[int, int]] = {}
        self._outdated, self._share_at = False, 0.0

    def forget(self, batch: int) -> None:
        self._unstarted.pop(batch, None)
        self._outdated |= self._demands.pop(batch, None) is not None

    async def admit(self, fresh: Sequence[ServedBatch]) -> None:
        """Start rows of the batches that were just read, and of those whose share has grown."""
        session, roster, tasks = self._runtime.session, self._runtime.roster, self._runtime.tasks
        for served in fresh:
            self._note(served)
        read = {served.batch.id for served in fresh}
        windows, in_doubt = {}, []
        for id, share in self._windows(read).items():
            served = self._unstarted[id].served
            grows = share > served.tally.running
            if not (grows or id in read) or id in tasks.stopping or not roster.serves(served):
                continue
            if grows:
                windows[id] = share
            if self._runtime.budgets.left(served) is not None and not tasks.any_of(id):
                in_doubt.append(served)
        for served, has_room in await session.read(_stalled, in_doubt) if in_doubt else ():
            if has_room:
                windows.setdefault(served.batch.id, served.tally.running + 1)
            else:
                windows.pop(served.batch.id, None)
        roster.stir(*windows)
        order = sorted(windows)
        for start in range(0, len(order), _MOST_IN_ONE_WRITE):
            some = {id: windows[id] for id in order[start : start + _MOST_IN_ONE_WRITE]}
            roster.ring(await session.write(schedule.admit, session.lease, some, tasks.concurrency))

    def _note(self, served: ServedBatch) -> None:
        batch, left = served.batch, self._runtime.budgets.left(served)
        capacity = self._membership.capacity_for(batch)
        _set_pace(served, left, capacity)
        demand = _demand(self._runtime, served)
        demand = min(demand, MOST_REQUESTS if batch.options.economy else max(1, capacity))
        if not demand or batch.options.economy:
            self.forget(batch.id)
        elif self._demands.get(batch.id) != (batch.priority, demand):
            self._demands[batch.id], self._outdated = (batch.priority, demand), True
        if batch.admitted == batch.total or batch.options.rehearsal:
            self._unstarted.pop(batch.id, None)
        else:
            slots = self._membership.slots_for(batch)
            self._unstarted[batch.id] = _Unstarted(served, demand, slots)

    def _windows(self, read: set[int]) -> dict[int, int]:
        began = time.monotonic()
        if not (self._outdated and began >= self._share_at):
            return {id: self._window(self._unstarted[id]) for id in read if id in self._unstarted}
        self._shares, self._outdated, spent = {}, False, time.thread_time()
        windows = {id: self._window(each) for id, each in self._unstarted.items()}
        self._share_at = began + _REST_AFTER_SHARING * (time.thread_time() - spent)
        return windows

    def _window(self, unstarted: _Unstarted) -> int:
        (served, demand, slots), tasks = unstarted, self._runtime.tasks
        if served.batch.options.economy:
            # Rows that wait for a wave take no slots, so many more may run than there are slots.
            return demand if len(tasks) < tasks.capacity else 0
        if demand <= 1:
            return demand
        if slots not in self._shares:
            self._shares[slots] = window.fair_shares(slots, self._demands)
        return min(demand, self._shares[slots].get(served.batch.id, 1))


def _set_pace(served: ServedBatch, left: int | None, capacity: int) -> None:
    pace, batch, economy = served.pace, served.batch, served.batch.options.economy
    most = MOST_REQUESTS if economy else capacity
    pace.calls = max(1, min(most, window.unfinished(batch, served.tally)))
    aim = _WAVE_AIM if economy else _AIM
    pace.money = None if left is None else int(aim * left / pace.calls)
    kept = served.tally.kept
    pace.progress = max(0, served.tally.ended - kept) / max(1, batch.total - kept)


def _stalled(tx: Transaction, among: Sequence[ServedBatch]) -> list[tuple[ServedBatch, bool]]:
    """Those whose started rows all wait for money or a person, and if each can afford another."""
    moving = schedule.moving(tx, [served.batch.id for served in among])
    stalled = [served for served in among if served.batch.id not in moving]
    sums, found = totals(tx, (served.batch.id for served in stalled)), []
    for served in stalled:
        with suppress(TurnmillError):  # It has been deleted.
            found.append((served, window.has_room(tx, served.batch, sums[served.batch.id])))
    return found


def _demand(runtime: Runtime, served: ServedBatch) -> int:
    left = runtime.budgets.left(served)
    return window.size(served.batch, served.tally, left, served.reservation, served.in_full)
