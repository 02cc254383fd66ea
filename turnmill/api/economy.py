"""What a user is told about waves, and stopping those that are no longer wanted."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from turnmill.agents.definition import Definition
from turnmill.errors import DefinitionError, InputError
from turnmill.ledger import batches, waves
from turnmill.ledger.batches import BatchOptions
from turnmill.ledger.database import Database
from turnmill.ledger.tallies import Tally
from turnmill.ledger.waves import Wave
from turnmill.orchestrator.budget.window import affordable, first_reservation
from turnmill.providers import Client, Model, ProviderError
from turnmill.providers.batch_apis import batch_api, has_batch_api, max_requests


def check(definition: Definition) -> None:
    for model in definition.models:
        if not has_batch_api(model):
            raise InputError(
                f"--economy uses Anthropic's or OpenAI's batch API, and {model.name} has neither."
            )


def forecast(definition: Definition, rows: int, budget: int | None) -> str:
    first = most = min(map(max_requests, definition.models), default=rows)
    if budget is not None and (
        reservation := first_reservation(definition, BatchOptions(economy=True))
    ):
        first = min(first, affordable(budget, Tally(0), reservation))
    pace = "Each wave can take up to 24 hours."
    if rows <= first:
        return f"Economy mode: all {rows:,} rows go together, in one wave a model turn. {pace}"
    more = " A higher --budget makes the first waves larger." if first < most else ""
    return (
        f"Economy mode: {first:,} of {rows:,} rows fit in the first wave, so this takes several "
        f"waves a model turn. {pace}{more}"
    )


def call_off(database: Database, batch: int) -> list[str]:
    """Cancel a cancelled batch's waves, and count all they may bill as possibly lost.

    Returns a sentence for each one that the provider could not be told to cancel.
    """
    unwanted = database.read(waves.of_batch, batch)
    if not unwanted:
        return []
    models = database.read(batches.definition, batch).models
    # On a thread of its own, because the caller's may be running a loop.
    with ThreadPoolExecutor(1) as thread:
        cancelled = thread.submit(asyncio.run, _cancel(models, unwanted)).result()
    for wave in unwanted:
        database.write(waves.close, wave)
    return [
        f"The provider's batch {wave.remote_id or 'that was being created'} could not be cancelled "
        "from here. Cancel it in the provider's console."
        for wave in unwanted
        if wave.id not in cancelled
    ]


async def _cancel(models: list[Model], unwanted: list[Wave]) -> set[str]:
    cancelled = set()
    for model in models:
        try:
            client = Client(model, 1)
        except DefinitionError:
            continue
        for wave in unwanted:
            if (
                wave.remote_id
                and wave.went_to(client.account, model.name)
                and wave.id not in cancelled
            ):
                with suppress(ProviderError):
                    await batch_api(client).cancel(wave.remote_id)
                    cancelled.add(wave.id)
        await client.close()
    return cancelled
