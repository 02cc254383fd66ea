"""Absurd on PostgreSQL: one task a run, and a checkpoint for each call."""

import os
from functools import partial

import psycopg
import uvloop
from absurd_sdk import AsyncAbsurd
from absurdctl import BUNDLED_SCHEMA_SQL

from benchmarks.peers.calls import CONCURRENCY, RUNS, checkpointed_run

URL = os.environ["TURNMILL_DATABASE_URL"]
app = AsyncAbsurd(URL)


@app.register_task(name="run")
async def run(row, context):
    return await checkpointed_run(row, partial(context.step, "call"))


async def main():
    with psycopg.connect(URL, autocommit=True) as connection:
        connection.execute(BUNDLED_SCHEMA_SQL)
    await app.create_queue()
    for row in range(RUNS):
        await app.spawn("run", row)
    await app.start_worker(concurrency=CONCURRENCY)


uvloop.run(main())
