"""Starting new rows as the window allows."""

from turnmill.ledger import reports, schedule
from turnmill.ledger.transaction import Transaction
from turnmill.orchestrator.budget import window
from turnmill.orchestrator.economy.sender import MOST_ROWS
from turnmill.orchestrator.runtime import Runtime
from turnmill.orchestrator.served import ServedBatch


async def admit(
    runtime: Runtime, served: ServedBatch, rivals: list[ServedBatch], capacity: int
) -> None:
    """`capacity` is how many steps the batch's workers can hold, which its `rivals` share."""
    batch, running = served.batch, served.tally.running
    session, tasks = runtime.session, runtime.tasks
    if batch.admitted == batch.total or batch.options.rehearsal:
        return
    if batch.options.economy:
        # Rows that wait for a wave take no slots, so many more may run than there are slots.
        share = min(MOST_ROWS, _demand(served)) if len(tasks) < tasks.capacity else 0
    else:
        direct = (rival for rival in rivals if not rival.batch.options.economy)
        demands = {rival.batch.id: (rival.batch.priority, _demand(rival)) for rival in direct}
        share = window.fair_shares(capacity, demands)[batch.id]
    shut = batch.budget is not None and share <= running
    if shut and not tasks.any_of(batch.id) and await session.read(_is_blocked_by_dear_rows, served):
        share = running + 1
    if share > running:
        most = tasks.concurrency
        runtime.roster.ring(
            await session.write(schedule.admit, session.lease, batch.id, share, most)
        )


def _is_blocked_by_dear_rows(tx: Transaction, served: ServedBatch) -> bool:
    stalled = window.is_stalled(reports.step_groups(tx, served.batch.id))
    return stalled and window.has_room(tx, served.batch, served.tally)


def _demand(served: ServedBatch) -> int:
    return window.size(served.batch, served.tally, served.reservation)
