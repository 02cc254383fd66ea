import asyncio

import pytest

import turnmill
from turnmill import Agent, tool
from turnmill.errors import DefinitionError
from turnmill.simulator import call
from turnmill.tools import hooks


@pytest.fixture(autouse=True)
def own_hooks(monkeypatch):
    monkeypatch.setattr(hooks, "_at_start", [])
    monkeypatch.setattr(hooks, "_at_stop", [])


def test_hooks_run_round_the_work_on_the_loop_that_tools_use(stage):
    events = []

    @turnmill.on_worker_start
    async def open_pool():
        events.append(asyncio.get_running_loop())

    @tool(read_only=True)
    async def query() -> bool:
        """Query."""
        return events == [asyncio.get_running_loop()]

    turnmill.on_worker_stop(lambda: events.append("closed"))
    turnmill.on_worker_stop(lambda: 1 / 0)
    stage.simulate(lambda c: c.results[0].text if c.turn else call("query"))
    results = turnmill.run(Agent("a", tools=[query]), ["a", "b"]).results()
    assert [each.output for each in results] == ["true", "true"]
    assert events[1:] == ["closed"]


def test_a_start_hook_that_fails_stops_the_work_before_anything_is_spent(stage):
    @turnmill.on_worker_start
    def connect():
        raise ConnectionError("no route")

    simulator = stage.simulate("unused")
    with pytest.raises(DefinitionError, match="connect raised ConnectionError: no route"):
        turnmill.run(Agent("a"), ["a"])
    assert simulator.stats.calls == 0


async def test_workers_in_one_process_share_one_start_and_one_stop():
    events, lifespan = [], hooks._Lifespan()
    turnmill.on_worker_start(lambda: events.append("start"))
    turnmill.on_worker_stop(lambda: events.append("stop"))
    await asyncio.gather(lifespan.enter("first"), lifespan.enter("second"))
    await lifespan.leave("first")
    assert events == ["start"]
    await lifespan.leave("second")
    assert events == ["start", "stop"]
