"""Sending a batch's model calls through Message Batches, in waves.

One worker at a time sends a batch's waves. Two that overlap do no harm: the ledger lets only one of
them begin a wave, and accepts each result once.
"""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate, takewhile

from turnmill.errors import DefinitionError, TurnmillError
from turnmill.ledger import allowances, leases, reports, waves
from turnmill.ledger.batches import Pause
from turnmill.ledger.transaction import Transaction
from turnmill.ledger.waves import Wave
from turnmill.ledger.work import Commit, StoredStep, Wait
from turnmill.orchestrator.economy.collector import AT_ONCE, Collector, custom_id
from turnmill.orchestrator.model_calls import prepare
from turnmill.orchestrator.retries import Outage
from turnmill.orchestrator.runtime import Runtime
from turnmill.orchestrator.served import ServedBatch
from turnmill.providers import MessageBatches, ProviderError

log = logging.getLogger(__name__)

MOST_ROWS = MessageBatches.MAX_REQUESTS
_MOST_BYTES = 64_000_000
_QUIET_FOR = 0.5
_GATHER_AT_MOST = 60.0
_PATIENCE_IF_NEVER_REACHED = 2.0


class WaveSender:
    def __init__(self, runtime: Runtime, served: ServedBatch) -> None:
        self._runtime, self._session, self._served = runtime, runtime.session, served
        self._batch = served.batch.id
        self._collector = Collector(runtime, served)
        self._ask_at: dict[str, float] = {}
        self._failing_since: dict[str, float] = {}
        self._pool_size = 0
        self._gathering_since = time.monotonic()

    async def run(self) -> None:
        while self._runtime.roster.serves(self._served) and not self._runtime.tasks.draining:
            began, rest = time.monotonic(), _QUIET_FOR
            try:
                await self._round()
            except (ProviderError, DefinitionError) as error:
                if isinstance(error, DefinitionError) or error.kind in ("account", "row"):
                    await self._runtime.roster.pause(self._served, Pause("provider", str(error)))
                else:
                    rest = min(error.retry_after or 2.0, Outage.PATIENCE)
            except TurnmillError:
                return  # The batch was deleted.
            except Exception:
                log.exception("Sending the waves of %s failed.", self._served.batch.name)
                rest = 10.0
            await asyncio.sleep(max(rest, min(5, 5 * (time.monotonic() - began))))

    async def _round(self) -> None:
        alive, open_waves, pool_size, moving = await self._session.read(self._survey)
        me, leader = self._session.lease, min(alive, default=None)
        for wave in open_waves:
            # Only the worker that is creating a wave knows when it has stopped trying.
            keeper = wave.keeper if wave.remote_id is None and wave.keeper in alive else leader
            if keeper == me and time.monotonic() >= self._ask_at.get(wave.id, 0):
                age = time.time() - wave.created_at
                self._ask_at[wave.id] = time.monotonic() + min(60, age / 10)
                with self._trying(wave.id):
                    await self._collector.follow(self._api(wave.account), wave)
        # Each wave may take hours, so wait for the steps that are about to join it.
        quiet = not moving and pool_size == self._pool_size
        self._pool_size = pool_size
        if leader != me or not pool_size or not all(wave.remote_id for wave in open_waves):
            self._gathering_since = time.monotonic()
        elif quiet or time.monotonic() - self._gathering_since > _GATHER_AT_MOST:
            await self._launch(bool(open_waves))
            self._gathering_since = time.monotonic()

    def _survey(self, tx: Transaction) -> tuple[set[str], list[Wave], int, bool]:
        everyone, queue = leases.list_workers(tx, self._session.database), self._served.batch.queue
        alive = {w.id for w in everyone if w.alive and w.offer.serves(self._batch, queue)}
        groups = reports.step_groups(tx, self._batch)
        pool_size = sum(group.count for group in groups if group.reason == "pool")
        moving = any(group.reason in (None, "due") for group in groups)
        return alive, waves.of_batch(tx, self._batch), pool_size, moving

    async def _launch(self, others_open: bool) -> None:
        session = self._session
        account, bodies, terms = await self._encode(await self._affordable(others_open))
        if not account:
            return
        wave = await session.write(waves.begin, session.lease, self._batch, account, terms)
        if not wave:
            return
        api = self._api(account)
        with self._trying("creation", not (others_open or self._served.tally.model_calls)):
            try:
                remote_id = await api.create({custom_id(wave, id): b for id, b in bodies.items()})
            except ProviderError as error:
                if error.unreachable or not (error.maybe_billed or error.kind == "transient"):
                    await session.write(waves.withdraw, wave)
                raise
        if not await session.write(waves.resolve, wave, remote_id):
            # It was called off meanwhile, by somebody who could not know its id.
            with suppress(ProviderError):
                await api.cancel(remote_id)

    async def _affordable(self, others_open: bool) -> list[StoredStep]:
        """The front of the pool, as far as the budget reaches."""
        pool = (await self._session.read(waves.pooled, self._batch))[:MOST_ROWS]
        money = await self._session.read(allowances.unclaimed, self._batch)
        if money is None:
            return pool
        fits = sum(1 for _ in takewhile(money.__ge__, accumulate(s.reserved for s in pool)))
        if not fits and not others_open and (self._served.money_left or 0) <= money:
            short = (step for step in pool if step.reserved > money)
            commits = (Commit(step, Wait("budget", needs=step.reserved)) for step in short)
            await asyncio.gather(
                *(self._runtime.commit(self._served, commit) for commit in commits)
            )
        return pool[:fits]

    async def _encode(
        self, pool: list[StoredStep]
    ) -> tuple[str | None, dict[str, bytes], dict[str, bytes]]:
        """As many requests to one account as a wave holds, and the terms of each."""
        account, bodies, terms, size = None, {}, {}, 0
        for start in range(0, len(pool), AT_ONCE):
            some = [step.id for step in pool[start : start + AT_ONCE]]
            for step, history in await self._session.read(waves.with_histories, some):
                call = await prepare(self._session, self._served, step.id, history)
                if call is None or call.worst > step.reserved:
                    # The code has changed since it joined the pool.
                    await self._runtime.commit(self._served, Commit(step, Wait("due", 0)))
                    continue
                own = self._runtime.connections.client(call.binding).account
                if (account := account or own) == own:
                    bodies[step.id], terms[step.id] = call.request.body, call.ask.terms
                    if (size := size + len(call.request.body)) > _MOST_BYTES:
                        return account, bodies, terms
        return account, bodies, terms

    @contextmanager
    def _trying(self, what: str, never_reached: bool = False) -> Iterator[None]:
        """Make trouble that does not pass the account's, which pauses the batch."""
        try:
            yield
        except ProviderError as error:
            if what not in self._failing_since:
                log.warning("A Message Batch of %s is held up: %s", self._served.batch.name, error)
            failing_for = time.monotonic() - self._failing_since.setdefault(what, time.monotonic())
            absent = never_reached and error.unreachable
            patience = _PATIENCE_IF_NEVER_REACHED if absent else Outage.PATIENCE
            if error.kind == "transient" and failing_for > patience:
                error.kind = "account"
            raise
        self._failing_since.pop(what, None)

    def _api(self, account: str) -> MessageBatches:
        for binding in self._served.bindings.values():
            if (client := self._runtime.connections.client(binding)).account == account:
                return MessageBatches(client)
        raise DefinitionError(
            "A Message Batch of this batch was sent with another key or address. "
            "Use that one until it has ended."
        )


class WaveSenders:
    """One sender for each batch in economy mode, started again if it has ended."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def start_for(self, served_batches: Iterable[ServedBatch]) -> None:
        self._tasks = {id: task for id, task in self._tasks.items() if not task.done()}
        for served in served_batches:
            if served.batch.options.economy and served.batch.id not in self._tasks:
                sender = WaveSender(self._runtime, served)
                self._tasks[served.batch.id] = asyncio.create_task(sender.run())

    def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()
