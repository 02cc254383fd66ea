"""pgtask on PostgreSQL, with its worker in Rust: one task a run, and a checkpoint a call."""

import os
from itertools import count

import uvloop
from pgtask import Client, EnqueueRequest, TaskRegistry, Worker

from benchmarks.peers.calls import CONCURRENCY, RUNS, checkpointed_run

URL = os.environ["TURNMILL_DATABASE_URL"]
tasks = TaskRegistry(queue_name="default")


@tasks.task("run")
async def run(task, row):
    numbers = count()
    return await checkpointed_run(row, lambda action: task.step("call", action, next(numbers)))


async def main():
    client = await Client.connect(URL)
    await client.migrate()
    requests = [EnqueueRequest("run", row) for row in range(RUNS)]
    for start in range(0, RUNS, 500):
        await client.enqueue_many(requests[start : start + 500])
    await Worker(URL, tasks, concurrency=CONCURRENCY).run()


uvloop.run(main())
