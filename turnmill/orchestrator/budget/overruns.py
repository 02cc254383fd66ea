"""A reply that cost more than its worst case, as a page or a search that nobody bounds may."""

import logging
from contextlib import suppress

from turnmill.errors import TurnmillError
from turnmill.ledger import allowances
from turnmill.ledger.work import Commit
from turnmill.money import dollars
from turnmill.orchestrator.runtime import Runtime
from turnmill.orchestrator.served import ServedBatch

log = logging.getLogger(__name__)

_HEADROOM = 1.25


async def mind_overrun(runtime: Runtime, served: ServedBatch, commit: Commit) -> None:
    """Make every later reservation large enough for such a reply, before its money comes free."""
    cost, reserved = (commit.bill and commit.bill.cost) or 0, commit.step.reserved
    if not 0 < reserved < cost or runtime.budgets.left(served) is None:
        return
    batch, pricings = served.batch, [each.sizing.pricing for each in served.bindings]
    margin = batch.options.margin * _HEADROOM * cost / reserved
    if all(margin <= pricing.margin for pricing in pricings):
        return
    log.warning(
        "A call of batch %s cost %s, where %s was reserved. From now on more is reserved.",
        batch.name,
        dollars(cost),
        dollars(reserved),
    )
    for pricing in pricings:
        pricing.margin = margin
    # Every worker reads the batch afresh when its options change, and rings again for its steps.
    runtime.tasks.cancel_parked(batch.id)
    with suppress(TurnmillError):  # It has been deleted.
        await runtime.session.write(allowances.widen_margin, batch.id, margin)
