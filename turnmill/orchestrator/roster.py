"""Which batches a worker serves now, and ringing for their steps."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from turnmill.agents.compatibility import can_finish
from turnmill.agents.definition import Definition, misfits
from turnmill.agents.member import AnyAgent
from turnmill.errors import TurnmillError
from turnmill.ledger import allowances, batches, control, holds, schedule
from turnmill.ledger.batches import Pause, StoredBatch
from turnmill.ledger.leases import Offer
from turnmill.ledger.session import Session
from turnmill.ledger.tallies import Tally
from turnmill.ledger.transaction import Transaction
from turnmill.ledger.work import Ring
from turnmill.orchestrator.broker import Broker, queue_name
from turnmill.orchestrator.recovery.adoption import Adoption
from turnmill.orchestrator.served import ServedBatch
from turnmill.orchestrator.tasks import LiveTasks
from turnmill.tools.results import raised

log = logging.getLogger(__name__)


class Roster:
    """`agents` are this worker's own code, keyed by queue."""

    def __init__(
        self,
        session: Session,
        broker: Broker,
        tasks: LiveTasks,
        agents: Mapping[str, AnyAgent[Any]],
        offer: Offer,
    ) -> None:
        self._session, self._broker, self._tasks = session, broker, tasks
        self._agents, self._offer = agents, offer
        self._served: dict[int, ServedBatch] = {}
        self._left_alone: set[tuple[int, str]] = set()
        # The active batches of this worker's agents that were begun by other versions of them.
        self.strangers: list[StoredBatch] = []
        self.adoption = Adoption(session, list(agents.values()), offer)

    def __iter__(self) -> Iterator[ServedBatch]:
        return iter(list(self._served.values()))

    def __len__(self) -> int:
        return len(self._served)

    def get(self, batch: int) -> ServedBatch | None:
        return self._served.get(batch)

    def serves(self, served: ServedBatch) -> bool:
        """False once the batch has been paused, ended or read afresh."""
        return self._served.get(served.batch.id) is served

    def candidates(self, tx: Transaction) -> list[tuple[StoredBatch, Tally]]:
        active = schedule.active(tx, {agent.name for agent in self._agents.values()})
        return [(batch, tally) for batch, tally in active if self._offer.includes(batch.id)]

    async def update(self, candidates: Sequence[tuple[StoredBatch, Tally]]) -> bool:
        """Serve those of the batches that fit this worker's code. True if one of them is new."""
        self.strangers = [batch for batch, _ in candidates if batch.queue not in self._agents]
        found, before = {}, dict(self._served)
        for batch, tally in candidates:
            # A batch may be deleted at any moment, and the others must not wait for the next round.
            with suppress(TurnmillError):
                if served := await self._take_up(batch, tally):
                    found[batch.id] = served
        for served in self:
            if served.batch.id not in found:
                self._drop(served)
        self._served = found
        return any(before.get(id) is not served for id, served in found.items())

    async def pause(self, served: ServedBatch, why: Pause) -> None:
        # A call that began before an earlier pause holds an old one, and must not undo a resume.
        if self.serves(served):
            self._drop(served)
            await self._pause(served.batch, why)

    def ring(self, rings: Sequence[Ring]) -> None:
        grouped = defaultdict(list)
        for ring in rings:
            grouped[ring.batch_id, ring.tool_queue].append(ring)
        for (batch, tool_queue), group in grouped.items():
            # A batch that is paused is rung for again when it is resumed.
            if served := self._served.get(batch):
                self._broker.ring(self._queue(served, tool_queue), served.batch.name, group)

    async def depths(self, served: ServedBatch, tool_queues: Sequence[str]) -> list[int] | None:
        """How many messages wait in each of a batch's queues, or None if the broker is away."""
        return await self._broker.depths([self._queue(served, each) for each in tool_queues])

    def _queue(self, served: ServedBatch, tool_queue: str) -> str:
        return queue_name(self._session.database.token, served.batch.queue, tool_queue)

    async def _take_up(self, batch: StoredBatch, tally: Tally) -> ServedBatch | None:
        session = self._session
        if tally.ended == batch.total:
            await session.write(schedule.close_if_done, batch.id)
            return None
        served = self._served.get(batch.id)
        if served and served.batch.queue != batch.queue:
            served = None  # Other workers took it over while this one went unheard.
        if served and served.batch.options != batch.options:
            # It was submitted again, perhaps with other prices, ceilings or addresses.
            self._drop(served)
            await session.flush()
            if served.batch.options.rehearsal and not batch.options.rehearsal:
                # This worker may have gone on holding calls until it heard.
                await session.write(holds.end_rehearsal, batch.id)
            await session.write(schedule.ring_soon, batch.id)
            served = None
        if served := served or await self._load(batch):
            served.batch, served.tally = batch, tally
        return served

    async def _load(self, batch: StoredBatch) -> ServedBatch | None:
        if (batch.id, batch.queue) in self._left_alone:
            return None
        try:
            definition = await self._session.read(batches.definition, batch.id)
            if agent := self._agents.get(batch.queue):
                if definition.priced().tariffs != definition.tariffs:
                    definition = await self._session.write(allowances.freeze_prices, batch.id)
                return ServedBatch(batch, definition, agent)
        except Exception as error:
            why = f"A worker could not load it: {raised(error).text}"
            await self._pause(batch, Pause("worker", why))
            return None
        self._left_alone.add((batch.id, batch.queue))
        mine = next(queue for queue, agent in self._agents.items() if agent.name == batch.agent)
        why = "; ".join(misfits(definition.interface, self._offer.agents[mine]))
        fits = can_finish(Definition.of(self._agents[mine]), definition)
        until = " while its own workers may serve it" if fits else ""
        level = logging.INFO if fits else logging.WARNING
        log.log(
            level, "Leaving batch %s alone%s: in this worker's code %s.", batch.name, until, why
        )
        return None

    async def _pause(self, batch: StoredBatch, why: Pause) -> None:
        with suppress(TurnmillError):  # It has been deleted.
            await self._session.write(control.pause, batch.id, why)
            log.warning("Pausing batch %s (%s).", batch.name, why.cause)

    def _drop(self, served: ServedBatch) -> None:
        if self.serves(served):
            del self._served[served.batch.id]
        self._tasks.cancel_parked(served.batch.id)
