"""Predicting a batch's cost and duration from a pilot, whose work the real run keeps."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Unpack

from msgspec import Struct

from turnmill.agents.member import AnyAgent
from turnmill.agents.recall import STORE
from turnmill.agents.teams.cascade import Cascade
from turnmill.api import entry, pace
from turnmill.api.batch import DEFAULT_CONCURRENCY, Batch
from turnmill.api.cascades import CascadeEstimate, SideRuns, compare
from turnmill.api.deployment import Deployment
from turnmill.api.entry import RunOptions
from turnmill.api.extrapolation import Range, extrapolate
from turnmill.api.status import BatchStatus, Progress
from turnmill.api.submission import Source
from turnmill.api.transcripts import Transcript, TranscriptStep, walk
from turnmill.errors import InputError, TurnmillError
from turnmill.ledger import batches, pilots
from turnmill.money import usd
from turnmill.providers import Model, Tariff, Usage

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
    cascade: CascadeEstimate | None = None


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
    with entry.keeping_folder():
        return pilot_and_predict(batch, pilot, options.get("concurrency", DEFAULT_CONCURRENCY))


def pilot_and_predict(batch: Batch[Any], pilot: int | None, concurrency: int) -> Estimate:
    if pilot is not None and pilot < 1:
        raise InputError(f"The pilot needs at least one row, not {pilot}.")
    database = batch.deployment.database
    stored = database.read(batches.get, batch.id)
    left = database.read(pilots.candidates, stored)
    if not left:
        nothing, notes = Range(0, 0, 0), list(_notes(batch.status(), []))
        return Estimate(batch.name, 0, 0, 0, nothing, nothing, "having no row to start", notes)
    most = min(len(left), pilot or max(_FIRST_ROWS, min(_MOST_ROWS, len(left) // 10)))
    chosen = _draw(stored.token, left, most)
    size = most if pilot else min(most, _FIRST_ROWS)
    while True:
        database.write(pilots.start, batch.id, chosen[:size])
        try:
            status = batch.wait()
        finally:
            batch.stop()
        if status.state in ("paused", "cancelled", "out_of_budget"):
            raise TurnmillError(" ".join(["The pilot could not finish.", *status.reasons]))
        sample = _Sample(batch, chosen[:size], len(left))
        stories = [batch.transcript(row) for row in chosen[:size]]
        cost = None if status.cost_usd is None else sample.cost(stories)
        if size == most or not cost or cost.high - cost.likely <= _CLOSE_ENOUGH * cost.likely:
            break
        size = min(most, 2 * size)
    cascade = None
    if isinstance(batch.agent, Cascade):
        stories, cascade = _weigh(batch.agent, sample, stories, SideRuns(batch, concurrency))
        cost = cost and sample.cost(stories)
    seconds, limited_by = sample.duration(stories, status, concurrency)
    notes = list(_notes(status, stories))
    figures = status.cost_usd, cost, seconds, limited_by
    return Estimate(batch.name, len(left), size, *figures, notes, cascade)


def start_pilot(batch: Batch[Any]) -> None:
    """Start the smallest pilot, for whatever works on the batch, and do not wait for it."""
    database = batch.deployment.database
    stored = database.read(batches.get, batch.id)
    left = database.read(pilots.candidates, stored)
    database.write(pilots.start, batch.id, _draw(stored.token, left, min(len(left), _FIRST_ROWS)))


def predict(
    batch: Batch[Any], status: BatchStatus, rows: list[int], total: int, concurrency: int
) -> Estimate:
    """From a pilot that has come to rest. It runs nothing."""
    sample, stories = _Sample(batch, rows, total), [batch.transcript(row) for row in rows]
    cost = None if status.cost_usd is None else sample.cost(stories)
    figures = status.cost_usd, cost, *sample.duration(stories, status, concurrency)
    return Estimate(batch.name, total, len(rows), *figures, list(_notes(status, stories)))


def _draw(token: str, rows: Sequence[int], size: int) -> list[int]:
    """Seeded by the batch, so that asking again pays for no other rows."""
    return random.Random(token).sample(rows, size)


class _Sample:
    """The pilot's rows among the `total` that are to run. Stories come in the order of `rows`."""

    def __init__(self, batch: Batch[Any], rows: list[int], total: int) -> None:
        self._batch, definition = batch, batch.definition
        self._tariffs = {model.name: definition.tariff(model) for model in definition.models}
        self._sizes, all_sizes = batch.deployment.database.read(pilots.sizes, batch.id, rows)
        self._others, self._others_size = total - len(rows), all_sizes - sum(self._sizes)

    def cost(self, stories: list[Transcript]) -> Range:
        """Of all the rows."""
        steady, besides = self._costs(stories)
        return self._rest(steady).scaled(1, besides)

    def saving(self, stories: list[Transcript], dearer: list[Transcript]) -> Range:
        """A row's two costs rise and fall together, so it is their difference that is sampled."""
        (steady, besides), (high, more) = self._costs(stories), self._costs(dearer)
        gaps = [other - one for one, other in zip(steady, high, strict=True)]
        # Only values that are not negative can be extrapolated.
        lift = max(0, -min(gaps))
        lifted = self._rest([gap + lift for gap in gaps])
        return lifted.scaled(1, more - besides - lift * self._others)

    def duration(
        self, stories: list[Transcript], status: BatchStatus, concurrency: int
    ) -> tuple[Range, str]:
        measured, workers = [*map(_measure, stories)], max(1, status.workers)
        seconds, slots = [row["seconds"] for row in measured], concurrency * workers
        calls = self._rest([row["calls"] for row in measured])
        paces = [
            (f"a concurrency of {slots:,}", pace.by_slots(self._rest(seconds), calls, slots)),
            ("the workers' CPU", pace.by_cpu(calls, workers)),
        ]
        for (family, thing), (per_minute, at_once) in self._limits().items():
            name = f"the limit of {per_minute:,.0f} {thing.replace('_', ' ')} a minute"
            amounts = [row[f"{family} {thing}"] for row in measured]
            paces.append((name, pace.by_quota(self._rest(amounts), per_minute, at_once)))
        return pace.duration(paces, seconds, self._others)

    def _limits(self) -> dict[tuple[str, str], tuple[float, float]]:
        """What each model's routes allow between them, a minute and at once."""
        database = self._batch.deployment.database
        families = {model.id: model.family for model in self._batch.definition.models}
        with database.reading() as tx:
            progress = Progress(tx, database, self._batch.id)
            quotas, ceilings = progress.quotas, progress.options.ceilings
        found: dict[tuple[str, str], tuple[float, float]] = {}
        for quota in quotas:
            for thing, limit in quota.limits(ceilings).items():
                bucket = quota.output if thing == "output_tokens" else quota.meters.get(thing)
                # A ceiling of the user's own spaces its calls evenly.
                at_once = bucket.capacity if bucket and bucket.limit == limit else 0
                before = found.get(key := (families.get(quota.model, ""), thing), (0, 0))
                found[key] = before[0] + limit, before[1] + at_once
        return found

    def _costs(self, stories: list[Transcript]) -> tuple[list[float], float]:
        """What each row would pay with a warm cache, and what the batch pays beside the others."""
        costs = [_measure(story)["cost"] for story in stories]
        warming = _cache_warming(stories, self._tariffs)
        # The real run warms the cache once more.
        again = max(warming) if self._others else 0
        return [cost - extra for cost, extra in zip(costs, warming, strict=True)], sum(
            costs
        ) + again

    def _rest(self, values: list[float]) -> Range:
        return extrapolate(self._sizes, values, self._others, self._others_size)


def _weigh(
    cascade: Cascade[Any], sample: _Sample, stories: list[Transcript], side: SideRuns
) -> tuple[list[Transcript], CascadeEstimate]:
    """Returns the stories too, with an end to those that had stopped at a tool."""
    if held := [story for story in stories if story.result.status == "waiting"]:
        ended = iter(side.run(cascade, held, "faked"))
        stories = [next(ended) if story.result.status == "waiting" else story for story in stories]
    alone = side.run(cascade.last_alone(), stories, "last-stage")
    found = compare(cascade, stories, alone)
    found.comparison_cost_usd = side.cost_usd
    if all(story.result.cost_usd is not None for story in (*stories, *alone)):
        found.last_stage_cost_usd = sample.cost(alone)
        found.saving_usd = sample.saving(stories, alone)
    return stories, found


def _is_cut_short(story: Transcript) -> bool:
    """One that only waits to store its exchange has its answer."""
    return story.result.status == "waiting" and story.steps[-1].name != STORE


def _measure(story: Transcript) -> dict[str, float]:
    """A row's cost, time, and use of each model's limits."""
    calls = [step for step in walk(story.steps) if step.kind == "infer" and step.started_at]
    # A row that is held at a tool has at least one more call to make, much like its last.
    calls += calls[-1:] if _is_cut_short(story) else []
    found: dict[str, float] = defaultdict(float)
    tools = [step for step in walk(story.steps) if step.kind == "tool"]
    found["seconds"] = sum(step.seconds or 0 for step in (*calls, *tools))
    found["calls"] = len(calls) + len(tools)
    for call in calls:
        usage, model = call.usage or Usage(), Model(call.name).family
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


def _notes(status: BatchStatus, stories: list[Transcript]) -> Iterator[str]:
    if status.came_as and (unfinished := status.came_as.unfinished):
        yield f"{unfinished:,} rows that have started go on where they are, and are not priced."
    if held := sum(map(_is_cut_short, stories)):
        yield (
            f"{held:,} of the {len(stories):,} pilot rows stopped at a tool that is not "
            "read-only. One more model call is counted for each, so rows that need several will "
            "cost more."
        )
    # The batch's own errors would include those of the rows that it keeps.
    failed = defaultdict(list)
    for result in sorted((story.result for story in stories), key=lambda result: result.row):
        if result.error:
            failed[result.error.kind].append(f"row {result.row}: {result.error.message}")
    for alike in failed.values():
        yield f"{len(alike):,} pilot rows failed, such as {alike[0]}"
    if status.cost_usd is None:
        yield "The cost is unknown, because the model has no known price or reported no usage."
