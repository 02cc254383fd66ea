"""Starting new rows as the window allows."""

from turnmill.ledger import reports, schedule
from turnmill.ledger.allowances import EXPOSURE
from turnmill.ledger.tallies import totals
from turnmill.ledger.transaction import Transaction
from turnmill.orchestrator.budget import window
from turnmill.orchestrator.runtime import Runtime
from turnmill.orchestrator.served import ServedBatch
from turnmill.providers.batch_apis import MOST_REQUESTS

# Of the money left, the part that the calls in flight aim to stay within. A wave outlives a crash,
# so it may take more, and leaves only what its rows will need afterwards.
_AIM, _WAVE_AIM = 0.85 * EXPOSURE, 0.5


async def admit(
    runtime: Runtime, served: ServedBatch, rivals: list[ServedBatch], capacity: int
) -> None:
    """`capacity` is how many steps the batch's workers can hold, which its `rivals` share."""
    batch, running, left = served.batch, served.tally.running, runtime.budgets.left(served)
    session, tasks = runtime.session, runtime.tasks
    _set_pace(served, left, capacity)
    if batch.admitted == batch.total or batch.options.rehearsal:
        return
    if batch.options.economy:
        # Rows that wait for a wave take no slots, so many more may run than there are slots.
        share = min(MOST_REQUESTS, _demand(runtime, served)) if len(tasks) < tasks.capacity else 0
    else:
        direct = (rival for rival in rivals if not rival.batch.options.economy)
        demands = {r.batch.id: (r.batch.priority, _demand(runtime, r)) for r in direct}
        share = min(window.fair_shares(capacity, demands)[batch.id], demands[batch.id][1])
    if left is not None and not tasks.any_of(batch.id):
        has_room = await session.read(_has_room_if_stalled, served)
        if has_room is not None:
            share = max(share, running + 1) if has_room else 0
    if share > running:
        most = tasks.concurrency
        runtime.roster.ring(
            await session.write(schedule.admit, session.lease, batch.id, share, most)
        )


def _set_pace(served: ServedBatch, left: int | None, capacity: int) -> None:
    pace, batch, economy = served.pace, served.batch, served.batch.options.economy
    most = MOST_REQUESTS if economy else capacity
    pace.calls = max(1, min(most, window.unfinished(batch, served.tally)))
    aim = _WAVE_AIM if economy else _AIM
    pace.money = None if left is None else int(aim * left / pace.calls)
    kept = served.tally.kept
    pace.progress = max(0, served.tally.ended - kept) / max(1, batch.total - kept)


def _has_room_if_stalled(tx: Transaction, served: ServedBatch) -> bool | None:
    if not window.is_stalled(reports.step_groups(tx, served.batch.id)):
        return None
    return window.has_room(tx, served.batch, totals(tx, [served.batch.id])[served.batch.id])


def _demand(runtime: Runtime, served: ServedBatch) -> int:
    left = runtime.budgets.left(served)
    return window.size(served.batch, served.tally, left, served.reservation, served.in_full)
