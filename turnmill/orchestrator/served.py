"""A batch as one worker sees it: the frozen definition, beside the code that fits it."""

import hashlib
from typing import Any

from msgspec import structs

from turnmill import codec
from turnmill.agents.definition import Definition
from turnmill.agents.member import AnyAgent
from turnmill.agents.moves import Opening
from turnmill.ledger.batches import BatchOptions, StoredBatch
from turnmill.ledger.repeats import Lineup
from turnmill.ledger.tallies import Tally
from turnmill.ledger.work import History
from turnmill.media import Media
from turnmill.orchestrator.breaker import RowBreaker, ToolBreaker
from turnmill.orchestrator.budget.pricing import Pricing
from turnmill.orchestrator.budget.sizing import Pace, Sizing
from turnmill.orchestrator.budget.window import first_reservation
from turnmill.orchestrator.outage import Outage
from turnmill.orchestrator.replay import Replay
from turnmill.orchestrator.replay_cache import ReplayCache
from turnmill.providers import Client, Said, Setup, Tariff, cacheable_prefix, wire_format
from turnmill.providers.counting import TokenCounter


class ModelBinding:
    """A member's frozen setup, and what follows from it."""

    def __init__(
        self, setup: Setup, tariff: Tariff | None, options: BatchOptions, pace: Pace
    ) -> None:
        self.setup = setup = structs.replace(setup, batched=options.economy)
        self.wire = wire_format(setup.model)
        self.sizing = Sizing(setup.model, Pricing(setup, tariff, options.margin), pace)
        self._counter: TokenCounter | None = None
        self.address = setup.model.address
        # The start that all its calls share, if that is long enough to be cached.
        self.prefix, self.prefix_tokens = "", 0
        if cacheable_prefix(setup):
            bare = self.wire.encode(setup, [Said("user", "?")], max_tokens=1)
            self.prefix = hashlib.sha256(bare.body).hexdigest()[:12]
            self.prefix_tokens = bare.input_estimate

    def counter(self, client: Client) -> TokenCounter:
        self._counter = self._counter or TokenCounter(client)
        return self._counter


class ServedBatch:
    def __init__(self, batch: StoredBatch, definition: Definition, agent: AnyAgent[Any]) -> None:
        definition = _with_own_headers(definition, agent)
        self.members = dict(definition.impose_on(agent).walk())
        self.tools = {
            f"{path}/{name}": tool
            for path, member in self.members.items()
            for name, tool in member.tools.items()
        }
        reruns = (path for path, member in self.members.items() if member.reruns)
        self.lineup = Lineup(frozenset(self.tools), frozenset(reruns))
        # The tools of memories whose embeddings are paid for, with the model and its prices.
        self.embedders = {
            f"{path}/{name}": (model, definition.tariff(model))
            for path, member in self.members.items()
            if (memory := member.memory) and (model := memory.paid_embedder)
            for name in (*memory.steps, *(tool.name for tool in memory.tools))
        }
        self.pace = Pace()
        self.bindings = {
            path: ModelBinding(m.setup, definition.tariff(m.setup.model), batch.options, self.pace)
            for path, m in definition.members.items()
            if m.setup
        }
        self.row_breaker = RowBreaker()
        self.tool_breakers = {name: ToolBreaker() for name in self.tools}
        self.replays = ReplayCache()
        # One model may be down while another answers.
        self.outages = {binding.address: Outage() for binding in self.bindings.values()}
        # As housekeeping last read them.
        self.batch, self.tally = batch, Tally(batch.id)
        # About what a call must reserve in full, and what the latest calls have reserved.
        self.in_full = self.reservation = first_reservation(definition, batch.options)

    def replay(self, history: History, media: list[Media], kept: Replay | None = None) -> Replay:
        if kept and history.continues:
            kept.catch_up(history.records)
            return kept
        binding, opening = self.bindings.get(history.member), codec.decode(history.opening, Opening)
        parse = binding.wire.parse if binding else None
        return Replay(self.members[history.member], parse, history, opening, media)


def _with_own_headers(definition: Definition, agent: AnyAgent[Any]) -> Definition:
    """The values of a model's headers are never stored, so a worker brings its own."""
    members = dict(definition.members)
    for path, own in agent.walk():
        if own.setup and path in members and (setup := members[path].setup):
            setup = structs.replace(setup, model=setup.model.with_headers_of(own.setup.model))
            members[path] = structs.replace(members[path], setup=setup)
    return structs.replace(definition, members=members)
