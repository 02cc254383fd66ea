"""What becomes of a model call that the provider did not answer."""

from turnmill.ledger.batches import Pause
from turnmill.ledger.work import Commit, End, Failure, StoredStep, Wait
from turnmill.orchestrator import retries
from turnmill.orchestrator.roster import Roster
from turnmill.orchestrator.served import ModelBinding, ServedBatch
from turnmill.providers import ProviderError


async def failed(
    roster: Roster,
    served: ServedBatch,
    step: StoredStep,
    binding: ModelBinding,
    error: ProviderError,
) -> Commit:
    message, throttled = str(error), error.kind == "throttled"
    failure = Failure(message, counts=error.kind in ("transient", "row"), throttled=throttled)
    commit = Commit(step, failure=failure, lost=step.reserved if error.maybe_billed else 0)
    if throttled:
        # The limiter makes it wait, along with every other call.
        commit.then = Wait("backoff", 0, message)
        return commit
    delay = max(min(error.retry_after or 0, 600), retries.backoff(step.failures))
    commit.then = Wait("backoff", delay, message)
    outage = served.outages[binding.address]
    down_for = outage.failed(step.id) if error.kind == "transient" else None
    known_good = outage.has_answered or (len(served.outages) == 1 and served.tally.model_calls > 0)
    never_reached = error.unreachable and not known_good and step.failures >= 2
    if error.kind == "account" or never_reached or (down_for or 0) > outage.PATIENCE:
        await roster.pause(served, Pause("provider", message))
        commit.then, failure.counts = Wait("due", 0), False
    elif down_for is not None and not step.failures and known_good:
        # No row is to blame for an outage, so it uses up nobody's tries.
        delay = max(delay, retries.jittered(down_for / 2))
        commit.then, failure.counts = Wait("backoff", delay, message), False
    elif error.kind == "row" or step.failures + 1 >= retries.MODEL_TRIES:
        commit.then = End(None, "provider", message)
    return commit
