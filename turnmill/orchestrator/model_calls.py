"""A model call from its request to its commit, less the sending, of which there are two ways."""

import time

from msgspec import Struct, structs

from turnmill import codec
from turnmill.agents.moves import Ask, Opening
from turnmill.ledger import ids, workspaces
from turnmill.ledger.session import Session
from turnmill.ledger.work import Bill, Commit, History, Record, StoredStep
from turnmill.media import Media
from turnmill.orchestrator import retries
from turnmill.orchestrator.replay import Replay
from turnmill.orchestrator.served import ModelBinding, ServedBatch
from turnmill.providers import Request, Response, Said, Usage


class PreparedCall(Struct):
    """A call that is ready to be made. `worst` is the most that it can cost."""

    replay: Replay
    ask: Ask
    binding: ModelBinding
    request: Request
    worst: int


async def prepare(
    session: Session, served: ServedBatch, id: str, history: History, kept: Replay | None = None
) -> PreparedCall | None:
    """None if the run's next move is not this model call after all."""
    opening, media = codec.decode(history.opening, Opening), []
    if opening.attachments and not history.continues:
        digests = [digest for _, digest in opening.attachments]
        stored = await session.read(workspaces.attachments, served.batch.id, digests)
        media = [Media(kind, stored[digest]) for kind, digest in opening.attachments]
    replay = served.replay(history, media, kept)
    ask = replay.move
    if not isinstance(ask, Ask) or replay.turn != ids.place_of(id)[0]:
        return None
    binding, economy = served.bindings[history.member], served.batch.options.economy
    request = binding.wire.encode(
        binding.setup,
        [*ask.messages, Said("user", ask.note)] if ask.note else ask.messages,
        max_tokens=ask.max_tokens,
        use_tools=not ask.closing,
        may_stream=not economy,
    )
    if request.ceiling is None and served.batch.budget is not None:
        raise ValueError("its cost has no bound, as with a damaged PDF, so no budget can cover it")
    # With no budget, this is only what a lost call is booked at.
    ceiling = request.ceiling or Usage(request.input_estimate, request.max_tokens)
    served.reservation = worst = (
        binding.tariff.cost(ceiling, economy=economy) if binding.tariff else 0
    )
    return PreparedCall(replay, ask, binding, request, worst)


def answered(step: StoredStep, call: PreparedCall, response: Response, started_at: float) -> Commit:
    """The reply's commit, with the move that follows from it."""
    commit = recorded(step, call.binding, call.ask, response, started_at)
    # If the user's code is what crashes, the paid reply must be safe before that code sees it.
    if step.crashes < retries.APART_AFTER:
        call.replay.answer(response.reply)
        commit.then, records = call.replay.then()
        commit.records += records
    return commit


def recorded(
    step: StoredStep,
    binding: ModelBinding,
    ask: Ask,
    response: Response,
    started_at: float,
    economy: bool = False,
) -> Commit:
    """The commit of the reply alone, which no code of the agent's has a say in."""
    bill = _bill(binding, response.reply.usage, economy)
    terms = ask.terms if ask.note or ask.rationed else None
    place = ids.run_of(step.id), *ids.place_of(step.id)
    record = Record(*place, "infer", binding.setup.model.name, terms, response.raw, cost=bill.cost)
    record.started_at, record.seconds = started_at, time.time() - started_at
    # A reply that does not say what it used may have used all that was reserved.
    return Commit(step, None, [record], bill, step.reserved if bill.cost is None else 0)


def _bill(binding: ModelBinding, usage: Usage | None, economy: bool) -> Bill:
    if not binding.tariff or not usage:
        return Bill(usage or Usage(), None)
    cost, saved = binding.tariff.cost(usage, economy=economy), 0
    if usage.cache_read_tokens or usage.cache_write_tokens:
        uncached = structs.replace(
            usage, input_tokens=usage.all_input_tokens, cache_read_tokens=0, cache_write_tokens=0
        )
        saved = binding.tariff.cost(uncached, economy=economy) - cost
    return Bill(usage, cost, saved)
