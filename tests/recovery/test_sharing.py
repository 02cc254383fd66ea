"""Batches and tools that share a fleet."""

import asyncio
import time
from collections import Counter

import turnmill
from tests.recovery import shop
from tests.servers import until

LIMITED = """
from tests.recovery import shop

agent = shop.agent_with(
    shop.make("pair", fleet_concurrency=2),
    shop.make("paced", per_minute=300),
    shop.make("render", queue="gpu"),
)
"""


def test_batches_share_a_worker_by_priority_and_a_small_one_does_not_wait(stage):
    async def script(conversation):
        await asyncio.sleep(0.2)
        return "done"

    provider = stage.simulate(script, keep_bodies=False)
    for name, priority in ("low", 1), ("high", 4):
        rows = stage.rows([name] * 5000, f"{name}.jsonl")
        stage.cli("submit", shop.FILE, rows, "--name", name, "--priority", priority, "--yes")
    stage.worker(shop.FILE, "--concurrency", 20)
    until(lambda: provider.stats.answered >= 150)
    shares = Counter(request.prompt for request in provider.requests)
    assert 2 < shares["high"] / shares["low"] < 8

    stage.cli("submit", shop.FILE, stage.rows(["small"] * 10), "--name", "small")
    assert turnmill.find("small").wait().rows["succeeded"] == 10
    assert turnmill.find("high").status().rows["pending"] > 3000


def test_tool_limits_hold_across_workers_and_a_queue_has_its_own(stage, request):
    stage.use_fleet()
    stage.simulate(shop.script())
    stage.write("limited.py", LIMITED)
    path = {"PYTHONPATH": str(request.config.rootpath)}
    plans = ["render:ok", *["pair:wait"] * 5, *["paced:ok"] * 10]
    stage.cli("submit", "limited.py", stage.rows(shop.rows(*plans)))
    batch = turnmill.find()
    assert "No worker for agent shop" in batch.status().reasons[0]
    common = stage.worker("limited.py", "--concurrency", 8, **path)
    until(lambda: any("--queue gpu" in reason for reason in batch.status().reasons))
    assert shop.started("render") == []

    other = shop.agent_with(shop.make("unheard_of"))
    misfit = turnmill.submit(other, shop.rows("look:ok"), name="misfit")
    common.wait_for("Leaving batch misfit alone")
    assert "leaves it alone" in misfit.status().reasons[1]

    both = stage.worker("limited.py", "--queue", "gpu", "--queue", "default", **path)
    until(lambda: len(shop.started("paced")) == 10 and shop.started("render"))
    time.sleep(0.5)
    assert len(shop.started("pair")) == 2
    shop.let_go()
    assert batch.wait().rows["succeeded"] == len(plans)
    assert shop.started("render")[0]["pid"] == both.workers()[0].pid
    starts = [call["at"] for call in shop.started("paced")]
    assert starts[-1] - starts[0] > 7 * 0.2
    assert misfit.status().rows["pending"] == 1
