"""Following the waves that are out, and bringing their results home."""

import asyncio
import hashlib
import time
from contextlib import aclosing

from turnmill.agents.moves import Ask
from turnmill.ledger import waves
from turnmill.ledger.waves import Wave
from turnmill.ledger.work import Commit, History, StoredStep, Wait
from turnmill.orchestrator.model_calls import prepare, recorded
from turnmill.orchestrator.model_failures import failed
from turnmill.orchestrator.runtime import Runtime
from turnmill.orchestrator.served import ServedBatch
from turnmill.providers import MessageBatches, ProviderError, Response
from turnmill.providers.batches import Outcome

AT_ONCE = 200
# How long a creation may take to show in the provider's list, and how far the clocks may differ.
_SETTLES_IN = 10.0
_CLOCK_SKEW = 900.0


def custom_id(wave: Wave, step: str) -> str:
    """A step's own id may be too long, and holds characters that a custom id may not."""
    return f"{wave.id}_{hashlib.sha256(step.encode()).hexdigest()[:32]}"


class Collector:
    def __init__(self, runtime: Runtime, served: ServedBatch) -> None:
        self._runtime, self._session, self._served = runtime, runtime.session, served
        self._orphaned_at: dict[str, float] = {}

    async def follow(self, api: MessageBatches, wave: Wave) -> None:
        if wave.remote_id is None:
            await self._find(api, wave)
        elif (await api.retrieve(wave.remote_id)).ended:
            await self._collect(api, wave, wave.remote_id)

    async def _find(self, api: MessageBatches, wave: Wave) -> None:
        """Learn whether a wave was created, when the reply to that was never recorded."""
        orphaned_for = time.monotonic() - self._orphaned_at.setdefault(wave.id, time.monotonic())
        known = await self._session.read(waves.remote_ids)
        listed = await api.recent(wave.created_at - _CLOCK_SKEW)
        candidates = [b for b in listed if b.requests == wave.requests and b.id not in known]
        # A batch shows its custom ids only once it has ended. Until then it may be this wave.
        for candidate in candidates:
            if candidate.ended:
                async with aclosing(api.results(candidate.id)) as results:
                    first, _ = await anext(results, ("", None))
                if first.startswith(wave.id):
                    await self._session.write(waves.resolve, wave, candidate.id)
                    return
        if orphaned_for > _SETTLES_IN and all(candidate.ended for candidate in candidates):
            await self._session.write(waves.withdraw, wave)

    async def _collect(self, api: MessageBatches, wave: Wave, remote_id: str) -> None:
        awaited = {custom_id(wave, id): id for id in await self._session.read(waves.steps_of, wave)}
        outcomes: dict[str, Outcome] = {}
        async with aclosing(api.results(remote_id)) as results:
            async for key, outcome in results:
                if key in awaited:
                    outcomes[awaited.pop(key)] = outcome
                if len(outcomes) == AT_ONCE:
                    await self._bring_home(wave, outcomes)
                    outcomes = {}
        await self._bring_home(wave, outcomes)
        if awaited:
            # They may have been billed, so they are fetched again and never sent again.
            raise ProviderError("transient", f"The results of {remote_id} lack {len(awaited):,}.")
        await self._session.write(waves.close, wave)

    async def _bring_home(self, wave: Wave, outcomes: dict[str, Outcome]) -> None:
        runtime, served = self._runtime, self._served
        found = await self._session.read(waves.with_histories, outcomes.keys(), wave)
        commits = [await self._settle(wave, *pair, outcomes[pair[0].id]) for pair in found]
        await asyncio.gather(*(runtime.commit(served, commit) for commit in commits))
        # The broker should hold about what the workers can take, however large the wave.
        while sum(await runtime.roster.depths(served, [""]) or ()) > 2 * runtime.tasks.concurrency:
            await asyncio.sleep(0.1)

    async def _settle(
        self, wave: Wave, step: StoredStep, history: History, outcome: Outcome
    ) -> Commit:
        binding = self._served.bindings[history.member]
        if isinstance(outcome, ProviderError):
            return await failed(self._runtime.roster, self._served, step, binding, outcome)
        if not isinstance(outcome, Response):
            return Commit(step, Wait("pool", needs=step.reserved))
        self._served.outages[binding.address].succeeded()
        ask = Ask.on_terms(step.input)
        # A wave of ledger format 0002 has no terms, so only the code can say what it asked.
        if not step.input and (
            call := await prepare(self._session, self._served, step.id, history)
        ):
            ask = call.ask
        return recorded(step, binding, ask, outcome, wave.created_at, economy=True)
