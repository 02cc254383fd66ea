"""The tool step: one call to one tool, which happens twice only if the tool says that it may."""

import asyncio
import hashlib
import time
import uuid
from collections.abc import Sequence
from contextlib import AsyncExitStack

from turnmill import codec
from turnmill.agents.moves import Call
from turnmill.ledger import claims, ids, leases, workspaces
from turnmill.ledger.batches import Pause
from turnmill.ledger.session import Session
from turnmill.ledger.work import Commit, Failure, StoredStep, Take, Wait, Work
from turnmill.orchestrator import retries
from turnmill.orchestrator.served import ServedBatch
from turnmill.orchestrator.slots import Share
from turnmill.orchestrator.steps.reconcile import KEEPS_CRASHING
from turnmill.orchestrator.worker import Worker
from turnmill.tools import Tool, ToolContext, ToolError, ToolResult, Workspace
from turnmill.tools.results import raised

REHEARSAL = "This tool is not read-only, so it waits for the real run."


async def call_tool(worker: Worker, job: ServedBatch, id: str, name: str, crashes: int) -> bool:
    tool = job.tools[name]
    gated, seen = tool.fleet_concurrency or tool.per_minute, None
    if tool.approval or gated or job.options.rehearsal:
        # Decided before the claim, because a claim records that the call has started.
        seen = await worker.session.take(Take(id))
        if not seen:
            return False
        if hold := _hold(job, tool, seen.step):
            return await worker.commit(job, Commit(seen.step, hold))

    own, gate = worker.tool_slots(tool)
    async with AsyncExitStack() as until_committed:
        if not own.try_take():
            with worker.parking(id):
                await own.take()
        try:
            slots = worker.slots_for(crashes)
            if gated and seen:
                work = await _pass_gate(worker, seen.step, tool, gate, slots, until_committed)
            else:
                await until_committed.enter_async_context(slots)
                take = Take(id, worker.session.lease, load="row" if tool.wants_context else None)
                work = await worker.claim(take)
            if not work or not await _still_ours(worker, work):
                return False
            commit = await _run(worker, job, tool, work)
        finally:
            own.give()
        return await worker.commit(job, commit)


def _hold(job: ServedBatch, tool: Tool, step: StoredStep) -> Wait | None:
    if job.options.rehearsal and not tool.read_only:
        return Wait("rehearsal", note=REHEARSAL)
    if step.approved or not tool.approval:
        return None
    try:
        bound = tool.bind(codec.decode(step.input or b"", Call).arguments)
    except ToolError:
        return None  # It will not run anyway.
    try:
        needed = tool.needs_approval(bound)
    except (Exception, SystemExit) as error:
        return Wait("approval", note=f"The tool's approval rule raised {raised(error).text}")
    return Wait("approval", note="The tool asks for approval.") if needed else None


async def _pass_gate(
    worker: Worker,
    step: StoredStep,
    tool: Tool,
    gate: asyncio.Lock,
    slots: Share,
    held: AsyncExitStack,
) -> Work | None:
    session, limits = worker.session, (tool.name, tool.fleet_concurrency, tool.per_minute)
    with worker.parking(step.id):
        await gate.acquire()
    try:
        while not worker.draining:
            async with AsyncExitStack() as trying:
                await trying.enter_async_context(slots)
                found = await session.write(claims.claim_through_gate, session.lease, step, *limits)
                if not isinstance(found, float):
                    held.push_async_exit(trying.pop_all())
                    return found
            with worker.parking(step.id):
                await asyncio.sleep(found)
    finally:
        gate.release()
    return None


async def _still_ours(worker: Worker, work: Work) -> bool:
    """A process that was frozen after its claim may since have lost the step to a person."""
    if time.monotonic() - work.taken_at < leases.LEASE / 3:
        return True
    return await worker.session.read(claims.is_running, work.step)


async def _run(worker: Worker, job: ServedBatch, tool: Tool, work: Work) -> Commit:
    step = work.step
    if step.crashes >= retries.GIVE_UP_AFTER:
        words = codec.dumps(ToolResult(f"{tool.name}: {KEEPS_CRASHING}"))
        return Commit(step, records=[step.record(words, "crashed", effect=not step.repeatable)])
    call = codec.decode(step.input or b"", Call)
    try:
        bound = tool.bind(call.arguments)
    except ToolError as error:
        words = codec.dumps(ToolResult(str(error), "error"))
        return Commit(step, records=[step.record(words, "invalid", effect=False)])

    context, started_at = _context(worker, job, work, call), time.time()
    result = await tool.execute(bound, context)
    uncertain = result.outcome in ("raised", "timeout")
    if uncertain and tool.idempotent and step.failures + 1 < retries.TOOL_TRIES:
        wait = Wait("backoff", retries.backoff(step.failures), result.text)
        return Commit(step, wait, failure=Failure(result.text))

    await _watch(worker, job, tool, result)
    # A ToolError speaks for its own try, and not for an earlier one that nobody has looked into.
    tried_before = tool.idempotent and bool(step.failures or step.crashes)
    effect = not tool.read_only and (result.outcome != "error" or tried_before)
    record = step.record(codec.dumps(result), result.outcome, effect=effect)
    record.started_at, record.seconds = started_at, time.time() - started_at
    # A tool that timed out may still be writing, so its files are not to be trusted.
    files = None if result.outcome == "timeout" else context.workspace.changes
    return Commit(step, records=[record], files=files)


def _context(worker: Worker, job: ServedBatch, work: Work, call: Call) -> ToolContext:
    if work.row is None:
        return ToolContext({}, "", "")
    id = work.step.id
    # A retry can put another call at the same place, and that call must have another key.
    identity = codec.dumps([job.batch.token, id, call.tool, call.arguments])
    key = str(uuid.UUID(bytes=hashlib.sha256(identity).digest()[:16], version=4))
    workspace = Workspace(_Files(worker.session, ids.root_of(id)))
    return ToolContext(codec.loads(work.row), ids.run_of(id), key, workspace)


async def _watch(worker: Worker, job: ServedBatch, tool: Tool, result: ToolResult) -> None:
    subject = f"calls to {tool.name}"
    if result.outcome == "ok":
        job.breaker.succeeded(subject)
        return
    # A ToolError is often the row's own affair, so only its exact words count as one cause.
    cause = result.text if result.outcome == "error" else result.text.partition(":")[0]
    if streak := job.breaker.failed(subject, cause):
        # No guardrail has seen this text yet.
        guarded = any("/check:" in name for name in job.tools)
        last = "" if guarded else f" The last: {result.text[:500]}"
        message = f"{streak} {subject} in a row failed.{last}"
        await worker.pause(job, Pause("failures", message))


class _Files:
    def __init__(self, session: Session, run: str) -> None:
        self._session, self._run = session, run

    async def sizes(self) -> dict[str, int]:
        return await self._session.read(workspaces.sizes, self._run)

    async def fetch(self, paths: Sequence[str]) -> dict[str, bytes]:
        return await self._session.read(workspaces.fetch, self._run, paths)
