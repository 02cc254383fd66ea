import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import turnmill
from turnmill import AsyncBatch, Batch
from turnmill.simulator import Hold, Turn


async def outputs(batch):
    return [result.output async for result in batch.results()]


async def test_waiting_batches_leave_the_hosts_loop_and_executor_free(agent, model):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    hold = Hold()
    model.script = lambda conversation: Turn(conversation.prompt.upper(), hold=hold)
    running = asyncio.gather(*(turnmill.run_async(agent, [text]) for text in "abc"))
    while hold.arrived < 3:
        await asyncio.sleep(0.01)
    await asyncio.to_thread(hold.release)
    assert [await outputs(batch) for batch in await running] == [["A"], ["B"], ["C"]]


async def test_results_arrive_as_rows_end(agent, model):
    hold = Hold()
    model.script = lambda c: Turn(c.prompt, hold=hold if c.prompt == "slow" else None)
    batch = await turnmill.submit_async(agent, ["slow", "quick"])
    arriving = batch.as_completed()
    assert (await anext(arriving)).output == "quick"
    with pytest.raises(TimeoutError):
        await batch.wait(timeout=0.01)
    hold.release()
    assert [result.output async for result in arriving] == ["slow"]
    assert (await batch.result(1)).output == (await batch.transcript(1)).prompt


async def test_a_cancelled_run_stops_working_and_can_be_continued(agent, model):
    model.latency, rows = 0.05, list(map(str, range(200)))
    running = asyncio.create_task(turnmill.run_async(agent, rows, concurrency=1))
    while not model.stats.calls:
        await asyncio.sleep(0.01)
    running.cancel()
    await asyncio.wait([running])
    status = turnmill.find().status()
    assert running.cancelled() and status.workers == 0 and status.ended_rows < 200
    assert await outputs(await turnmill.run_async(agent, rows)) == rows
    assert model.stats.calls == 200


async def test_the_blocking_form_works_under_a_running_loop(agent):
    assert turnmill.run(agent, ["a"]).result(1).output == "A"


def test_every_method_has_an_async_form():
    methods = {name for name in dir(Batch) if name[0] != "_" and callable(getattr(Batch, name))}
    assert methods - set(dir(AsyncBatch)) == {"completions", "ended_since", "halt", "looks"}
