"""The infer step: get money, quota and a slot, then claim, call the model and commit."""

import time

from turnmill.errors import DefinitionError
from turnmill.ledger import ids
from turnmill.ledger.batches import Pause
from turnmill.ledger.work import Commit, End, StoredStep, Take, Wait
from turnmill.orchestrator import retries
from turnmill.orchestrator.model_calls import PreparedCall, answered, failed, prepare
from turnmill.orchestrator.quota.limiter import Limiter
from turnmill.orchestrator.quota.schedule import Need
from turnmill.orchestrator.served import ServedBatch
from turnmill.orchestrator.steps.reconcile import KEEPS_CRASHING, reconcile
from turnmill.orchestrator.worker import Worker
from turnmill.providers import Client, ProviderError, Reply
from turnmill.tools.results import raised

_PERMIT_LASTS = 1.0


async def infer(worker: Worker, job: ServedBatch, id: str, crashes: int) -> bool:
    kept = job.bookmarks.take(ids.run_of(id))
    seen = await worker.session.take(
        Take(id, load="history", bookmark=kept.bookmark if kept else None)
    )
    if not seen or not seen.history:
        return False
    try:
        question = await prepare(worker, job, id, seen.history, kept)
    except Exception as error:
        # An unclaimed step counts no crashes, so it would otherwise be rung for without end.
        why = f"The request could not be built: {raised(error).text}"
        return await worker.commit(job, Commit(seen.step, End(None, "agent", why)))
    if question is None:
        return await reconcile(worker, job, id, crashes)
    if job.options.economy:
        return await worker.commit(job, Commit(seen.step, Wait("pool", needs=question.worst)))
    try:
        client, limiter = worker.line(question.binding)
    except DefinitionError as error:
        await worker.pause(job, Pause("provider", str(error)))
        return False

    purse, worst, turn = worker.purse(job), question.worst, question.replay.turn
    if not purse.try_reserve(worst):
        with worker.parking(id):
            affordable = await purse.reserve(worst, turn)
        if not affordable:
            return await worker.commit(job, Commit(seen.step, Wait("budget", needs=worst)))
    spent, need, permitted = 0, _need(job, question), False
    try:
        while True:
            if not limiter.try_acquire(need, job.batch.id):
                with worker.parking(id):
                    await limiter.acquire(need, job.batch.id, job.batch.priority, turn)
            permitted, permitted_at = True, time.monotonic()
            async with worker.slot:
                if time.monotonic() - permitted_at > _PERMIT_LASTS:
                    # Calls that have all waited for slots must not then all start at once. The
                    # slot is given up too, or those that hold the permits could never get one.
                    permitted = False
                    limiter.release(need)
                    continue
                work = await worker.claim(Take(id, purse.lease, worst))
                if not work:
                    return False
                # Should this task die from here on, recovery counts all of it as possibly lost.
                spent = worst
                commit = await _call(worker, job, work.step, question, client, limiter, need)
                permitted = False
                limiter.release(need)
                accepted = await worker.commit(job, commit, question.replay)
                spent = commit.lost + ((commit.bill and commit.bill.cost) or 0)
                return accepted
    finally:
        if permitted:
            limiter.release(need)
        purse.settle(worst, spent)


def _need(job: ServedBatch, question: PreparedCall) -> Need:
    """Tokens that are read from the cache do not count against the limit on input."""
    request, binding = question.request, question.binding
    cached = binding.prefix_tokens
    for message in reversed(question.ask.messages):
        if isinstance(message, Reply):
            if usage := message.usage:
                cached = usage.cache_read_tokens + usage.cache_write_tokens
            break
    fresh = max(request.input_estimate - cached, request.input_estimate // 100)
    tokens = request.input_estimate + request.max_tokens
    return Need(fresh, tokens, binding.prefix, job.options.ceilings)


async def _call(
    worker: Worker,
    job: ServedBatch,
    step: StoredStep,
    question: PreparedCall,
    client: Client,
    limiter: Limiter,
    need: Need,
) -> Commit:
    if step.crashes >= retries.GIVE_UP_ON_INFER_AFTER:
        return Commit(step, End(None, "crashed", KEEPS_CRASHING))
    started_at = time.time()
    try:
        response = await client.send(question.request)
    except ProviderError as error:
        if limiter.failed(need, error):
            # It was too large for the quota, which is this row's trouble and not the fleet's.
            error.kind = "transient"
        return await failed(worker, job, step, question.binding, error)
    limiter.answered(need, response, time.time() - started_at)
    job.outages[question.binding.address].succeeded()
    return answered(step, question, response, started_at)
