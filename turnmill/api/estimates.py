"""Predicting a batch's cost and duration from a pilot, whose work the real run keeps."""

import random
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Unpack

from msgspec import Struct

from turnmill.agents.member import AnyAgent
from turnmill.api import entry
from turnmill.api.batch import DEFAULT_CONCURRENCY, Batch
from turnmill.api.deployment import Deployment
from turnmill.api.entry import RunOptions
from turnmill.api.extrapolation import Range, extrapolate
from turnmill.api.status import BatchStatus
from turnmill.api.submission import Source
from turnmill.api.transcripts import Transcript, TranscriptStep
from turnmill.errors import InputError, TurnmillError
from turnmill.ledger import batches, pilots
from turnmill.money import usd
from turnmill.providers import Tariff, Usage

_FIRST_ROWS, _MOST_ROWS = 30, 240
_CLOSE_ENOUGH = 0.1


class Estimate(Struct):
    """`cost_usd` is for the `rows` that are new or changed, pilot included. It is None if the
    price is unknown.

    `seconds` is for the rows that are left, and `limited_by` says what sets that pace.
    """

    batch: str
    rows: int
    pilot_rows: int
    pilot_cost_usd: float | None
    cost_usd: Range | None
    seconds: Range
    limited_by: str
    notes: list[str]


def estimate(
    agent: AnyAgent[Any], rows: Source, pilot: int | None = None, **options: Unpack[RunOptions]
) -> Estimate:
    """Run a random `pilot` of the rows, with read-only tools only, and predict the rest.

    By default the pilot grows until the cost is known to about a tenth.
    """
    confirm = entry.without_a_terminal(options)
    batch, _ = entry.enter(
        Deployment.from_environment(), agent, rows, options, confirm, rehearsal=True
    )
    return pilot_and_predict(batch, pilot, options.get("concurrency", DEFAULT_CONCURRENCY))


def pilot_and_predict(batch: Batch[Any], pilot: int | None, concurrency: int) -> Estimate:
    if pilot is not None and pilot < 1:
        raise InputError(f"The pilot needs at least one row, not {pilot}.")
    database = batch.deployment.database
    stored = database.read(batches.get, batch.id)
    left = database.read(pilots.candidates, stored)
    if not left:
        nothing, notes = Range(0, 0, 0), list(_notes(batch.status(), 0))
        return Estimate(batch.name, 0, 0, 0, nothing, nothing, "having no row to start", notes)
    most = min(len(left), pilot or max(_FIRST_ROWS, min(_MOST_ROWS, len(left) // 10)))
    # Seeded by the batch, so that asking again pays for no other rows.
    chosen = random.Random(stored.token).sample(left, most)
    size = most if pilot else min(most, _FIRST_ROWS)
    while True:
        database.write(pilots.start, batch.id, chosen[:size])
        try:
            status = batch.wait()
        finally:
            batch.stop()
        if status.state in ("paused", "cancelled", "out_of_budget"):
            raise TurnmillError(" ".join(["The pilot could not finish.", *status.reasons]))
        found = _predict(batch, status, chosen[:size], len(left), concurrency)
        cost = found.cost_usd
        if size == most or not cost or cost.high - cost.likely <= _CLOSE_ENOUGH * cost.likely:
            return found
        size = min(most, 2 * size)


def _predict(
    batch: Batch[Any], status: BatchStatus, rows: list[int], total: int, concurrency: int
) -> Estimate:
    stories = [batch.transcript(row) for row in rows]
    tariffs = {model.name: batch.definition.tariff(model) for model in batch.definition.models}
    sizes, all_sizes = batch.deployment.database.read(pilots.sizes, batch.id, rows)
    warming = _cache_warming(stories, tariffs)
    measured = [_measure(story) for story in stories]

    def rest(values: list[float]) -> Range:
        return extrapolate(sizes, values, total - len(rows), all_sizes - sum(sizes))

    cost = None
    if status.cost_usd is not None:
        # The real run warms the cache once more. Its other rows pay what a warm one does.
        steady = rest([row["cost"] - extra for row, extra in zip(measured, warming, strict=True)])
        again = max(warming) if len(rows) < total else 0
        cost = steady.scaled(1, sum(row["cost"] for row in measured) + again)
    slots = concurrency * max(1, status.workers)
    paces = {
        f"a concurrency of {slots:,}": rest([m["seconds"] for m in measured]).scaled(1 / slots)
    }
    for quota in status.quota:
        name = f"the limit of {quota.per_minute:,.0f} {quota.limit.replace('_', ' ')} a minute"
        amounts = [row[f"{quota.model} {quota.limit}"] for row in measured]
        paces[name] = rest(amounts).scaled(60 / quota.per_minute)
    limited_by = max(paces, key=lambda name: paces[name].likely)
    seconds = paces[limited_by].scaled(1, max(row["seconds"] for row in measured))
    notes = list(_notes(status, len(rows)))
    return Estimate(batch.name, total, len(rows), status.cost_usd, cost, seconds, limited_by, notes)


def _measure(story: Transcript) -> dict[str, float]:
    """A row's cost, time, and use of each model's limits."""
    calls = [step for step in _all_steps(story.steps) if step.usage]
    # A row that is held at a tool has at least one more call to make, much like its last.
    calls += calls[-1:] if story.result.status == "waiting" else []
    found: dict[str, float] = defaultdict(float)
    found["seconds"] = sum(step.seconds or 0 for step in _all_steps(story.steps))
    for call in calls:
        usage, model = call.usage or Usage(), call.name.partition(":")[2]
        found["cost"] += call.cost_usd or 0
        found[f"{model} requests"] += 1
        found[f"{model} input_tokens"] += usage.input_tokens + usage.cache_write_tokens
        found[f"{model} output_tokens"] += usage.output_tokens
        found[f"{model} tokens"] += usage.all_input_tokens + usage.output_tokens
    return found


def _cache_warming(stories: list[Transcript], tariffs: dict[str, Tariff | None]) -> list[float]:
    """What each row paid to write a shared prefix that the other rows only read."""
    openers = [list(_first_calls("", story.steps)) for story in stories]
    prefixes: dict[str, int] = {}
    for member, _, usage in (call for row in openers for call in row):
        if read := usage.cache_read_tokens:
            prefixes[member] = min(read, prefixes.get(member, read))

    def extra(member: str, model: str, usage: Usage) -> float:
        tokens, prices = min(prefixes.get(member, 0), usage.cache_write_tokens), tariffs.get(model)
        if usage.cache_read_tokens or not prices:
            return 0
        written, read = Usage(cache_write_tokens=tokens), Usage(cache_read_tokens=tokens)
        return usd(prices.cost(written) - prices.cost(read))

    return [sum(extra(*call) for call in row) for row in openers]


def _first_calls(member: str, steps: list[TranscriptStep]) -> Iterator[tuple[str, str, Usage]]:
    yield from [(member, step.name, step.usage) for step in steps if step.usage][:1]
    for step in steps:
        yield from _first_calls(f"{member}/{step.name}", step.steps)


def _all_steps(steps: list[TranscriptStep]) -> Iterator[TranscriptStep]:
    for step in steps:
        yield step
        yield from _all_steps(step.steps)


def _notes(status: BatchStatus, rows: int) -> Iterator[str]:
    if status.came_as and (unfinished := status.came_as.unfinished):
        yield f"{unfinished:,} rows that have started go on where they are, and are not priced."
    if held := status.rows["waiting"]:
        yield (
            f"{held:,} of the {rows:,} pilot rows stopped at a tool that is not read-only. One "
            "more model call is counted for each, so rows that need several will cost more."
        )
    for error in status.errors:
        yield f"{error.rows:,} pilot rows failed, such as row {error.example_row}: {error.message}"
    if status.cost_usd is None:
        yield "The cost is unknown, because the model has no known price or reported no usage."
