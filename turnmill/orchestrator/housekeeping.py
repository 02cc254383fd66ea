"""What every worker does between steps, so that there is no scheduler to deploy."""

import asyncio
import logging
from contextlib import suppress

from turnmill.errors import TurnmillError
from turnmill.ledger import caps, leases
from turnmill.ledger.batches import StoredBatch
from turnmill.ledger.leases import Offer, WorkerInfo
from turnmill.ledger.tallies import Tally
from turnmill.ledger.transaction import Transaction
from turnmill.orchestrator.alarm import Alarm
from turnmill.orchestrator.budget.admission import admit
from turnmill.orchestrator.economy.sender import WaveSenders
from turnmill.orchestrator.recovery.leases import Membership
from turnmill.orchestrator.recovery.redelivery import Redelivery
from turnmill.orchestrator.recovery.takeover import Takeover
from turnmill.orchestrator.runtime import Runtime

log = logging.getLogger(__name__)

_BUSY_INTERVAL = 0.5
_IDLE_INTERVAL = 1.0
_LEAST_INTERVAL = 0.01
# A worker that can neither admit nor recover would otherwise look healthy for ever.
_MOST_FAILED_ROUNDS = 20


class Housekeeping:
    def __init__(
        self, runtime: Runtime, membership: Membership, alarm: Alarm, offer: Offer
    ) -> None:
        self._runtime, self._membership = runtime, membership
        self._alarm, self._offer = alarm, offer
        self._redelivery = Redelivery(runtime.session, runtime.tasks, runtime.roster, membership)
        self._senders = WaveSenders(runtime)
        self._takeover = Takeover(runtime.session)
        self._surveyed: asyncio.Future[None] | None = None

    async def run(self) -> None:
        """Ends only when it is cancelled, or with the error that keeps failing its rounds."""
        runtime, failures = self._runtime, 0
        try:
            while True:
                self._alarm.reset()
                try:
                    await self._round()
                    failures = 0
                except Exception:
                    if (failures := failures + 1) == _MOST_FAILED_ROUNDS:
                        raise
                    log.exception("Housekeeping failed, and will be tried again.")
                await asyncio.sleep(_LEAST_INTERVAL if runtime.tasks else 0)
                await self._alarm.wait(_BUSY_INTERVAL if runtime.roster else _IDLE_INTERVAL)
        finally:
            self._senders.stop()

    async def look_again(self) -> None:
        """Wait until the roster has been read from the ledger afresh."""
        if self._surveyed is None:
            self._surveyed = asyncio.get_running_loop().create_future()
        self._alarm.wake()
        await asyncio.shield(self._surveyed)

    async def _round(self) -> None:
        runtime, redelivery = self._runtime, self._redelivery
        took_up = await self._update_roster()
        recovered = await self._membership.recover()
        await redelivery.defer()
        await runtime.budgets.rebalance(runtime.roster)
        moved = await self._takeover.catch_up(list(runtime.roster))
        if self._alarm.take_due() or took_up or recovered or moved:
            redelivery.scan_soon()
        if runtime.tasks.draining:
            return
        await runtime.roster.adoption.adopt(runtime.roster.strangers, self._membership.peers)
        await redelivery.ring_due()
        # A worker for a tool's own queue starts no rows and sends no waves.
        mine = [s for s in runtime.roster if self._offer.serves(s.batch.id, s.batch.queue)]
        self._senders.start_for(mine)
        for served in mine if self._offer.admits else ():
            with suppress(TurnmillError):  # It has been deleted.
                await admit(runtime, served, mine, self._membership.capacity_for(served.batch))

    async def _update_roster(self) -> bool:
        surveyed, self._surveyed = self._surveyed, None
        try:
            self._membership.peers, candidates = await self._runtime.session.read(self._survey)
            return await self._runtime.roster.update(candidates)
        finally:
            if surveyed:
                surveyed.set_result(None)

    def _survey(self, tx: Transaction) -> tuple[list[WorkerInfo], list[tuple[StoredBatch, Tally]]]:
        database = self._runtime.session.database
        self._runtime.budgets.caps_left = caps.left(tx)
        return leases.list_workers(tx, database), self._runtime.roster.candidates(tx)
