"""Restate. Its server is a child of this process, and so is measured with it."""

import asyncio
import os
import subprocess
from contextlib import suppress
from pathlib import Path

import aiohttp
import restate
import uvloop
from granian.constants import HTTPModes, Interfaces
from granian.server.embed.asyncio import Server

from benchmarks.peers.calls import infer, opening, run_all, tool_calls, tool_step
from tests.servers import free_port

# scripts/install-restate puts it there.
PROGRAM = Path(__file__).parents[2] / ".cache/restate/restate-server"
service = restate.Service("agent")


@service.handler()
async def run(context: restate.Context, row: int) -> str:
    messages = opening(row)
    while calls := tool_calls(reply := await context.run_typed("infer", infer, messages=messages)):
        pending = [context.run_typed("tool", tool_step, call=call) for call in calls]
        await restate.gather(*pending)
        messages += [reply, {"role": "user", "content": [await each for each in pending]}]
    return reply["content"][0]["text"]


def start_server():
    """Returns the addresses of its admin API and its ingress."""
    node, admin, ingress = (f"127.0.0.1:{free_port()}" for _ in range(3))
    settings = {
        "RESTATE_BASE_DIR": os.environ["SCRATCH"],
        "RESTATE_DISABLE_TELEMETRY": "true",
        "RESTATE_LOG_FILTER": "error",
        "RESTATE_DEFAULT_NUM_PARTITIONS": "1",
        "RESTATE_BIND_ADDRESS": node,
        "RESTATE_ADVERTISED_ADDRESS": f"http://{node}",
        "RESTATE_ADMIN__BIND_ADDRESS": admin,
        "RESTATE_INGRESS__BIND_ADDRESS": ingress,
    }
    subprocess.Popen([PROGRAM, "--no-logo"], env=os.environ | settings)
    return f"http://{admin}", f"http://{ingress}"


async def main():
    (admin, ingress), port = start_server(), free_port()
    handlers = Server(
        restate.app([service]),
        port=port,
        interface=Interfaces.ASGINL,
        http=HTTPModes.http2,
        log_enabled=False,
    )
    serving = asyncio.create_task(handlers.serve())
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(raise_for_status=True, connector=connector) as session:
        for _ in range(60):
            await asyncio.sleep(1)
            with suppress(aiohttp.ClientError):
                await session.post(f"{admin}/deployments", json={"uri": f"http://127.0.0.1:{port}"})
                break
        await asyncio.sleep(2)  # The ingress hears of the service a little later.

        async def invoke(row):
            async with session.post(f"{ingress}/agent/run", json=row) as response:
                await response.read()

        await run_all(invoke)
    await serving


uvloop.run(main())
