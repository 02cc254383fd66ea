"""What a user is told about Message Batches, and stopping those that are no longer wanted."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from turnmill.agents.definition import Definition
from turnmill.errors import DefinitionError, InputError
from turnmill.ledger import batches, waves
from turnmill.ledger.database import Database
from turnmill.ledger.tallies import Tally
from turnmill.ledger.waves import Wave
from turnmill.orchestrator.budget.window import affordable, first_reservation
from turnmill.providers import Client, MessageBatches, Model, ProviderError


def check(definition: Definition) -> None:
    for model in definition.models:
        if model.format != "anthropic":
            raise InputError(
                f"--economy uses Anthropic's Message Batches, which {model.name} does not have."
            )


def forecast(definition: Definition, rows: int, budget: int | None) -> str:
    first = later = MessageBatches.MAX_REQUESTS
    if budget is not None and (reservation := first_reservation(definition, economy=True)):
        first = min(first, affordable(budget, Tally(0), reservation))
        later = min(later, max(first, budget // reservation))
    groups = 1 + math.ceil(max(0, rows - first) / later)
    pace = "Each wave can take up to 24 hours."
    if groups == 1:
        return f"Economy mode: all {rows:,} rows go together, in one wave a model turn. {pace}"
    return (
        f"Economy mode: {first:,} rows fit in the first wave and at most {later:,} in later ones, "
        f"so this takes at least {groups:,} waves a model turn. {pace} "
        "A higher --budget or a lower max_tokens makes the waves larger."
    )


def call_off(database: Database, batch: int) -> list[str]:
    """Cancel a cancelled batch's Message Batches, and count all they may bill as possibly lost.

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
        f"The Message Batch {wave.remote_id or 'that was being created'} could not be cancelled "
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
            if wave.remote_id and wave.account == client.account and wave.id not in cancelled:
                with suppress(ProviderError):
                    await MessageBatches(client).cancel(wave.remote_id)
                    cancelled.add(wave.id)
        await client.close()
    return cancelled
