"""Seeded trials of the budget against the simulator's bill, most of them with kills."""

import argparse
import os
import random
from contextlib import suppress
from unittest.mock import patch

import psutil

import turnmill
from benchmarks.rig import Rig
from tests.servers import until
from turnmill.agents.importer import load_agent
from turnmill.simulator import Simulator, Turn, call

AGENT = '''
from turnmill import Agent, tool

@tool(read_only=True)
async def look(topic: str) -> str:
    """Look something up."""
    return topic * 500

agent = Agent(name="spender", system="Follow the rules. " * 400, tools=[look])
'''


def script(conversation):
    dice = random.Random(f"{conversation.prompt}{conversation.turn}")
    calls = [call("look", topic="abc")] if dice.random() < 0.6 and conversation.turn < 4 else []
    tokens = min(8000, 20 + int(dice.lognormvariate(7.3, 1)))
    return Turn("So.", calls, output_tokens=tokens, latency=min(1, dice.lognormvariate(-2.5, 0.8)))


def trial(seed, agent, provider, fleet, workers):
    dice, billed = random.Random(seed), provider.stats.bill
    budget, kills = round(dice.uniform(5, 12), 2), dice.randint(1, 2) if seed % 6 else 0
    until(lambda: not turnmill.list_batches() or turnmill.find().status().workers == workers)
    batch = turnmill.submit(agent, [f"{seed} {row}" for row in range(1000)], budget=budget)
    for share in sorted(dice.uniform(0.05, 0.8) for _ in range(kills)):
        mark = billed + share * budget
        until(lambda mark=mark: provider.stats.bill > mark or batch.status().settled)
        with suppress(psutil.NoSuchProcess):
            dice.choice(until(fleet.workers)).kill()
    status = batch.wait()
    until(lambda: not provider.stats.in_flight)
    bill = provider.stats.bill - billed
    assert status.state == "out_of_budget", status
    assert bill <= budget, (seed, bill, budget)
    assert status.cost_usd - 1e-6 <= bill <= status.cost_usd + status.possibly_lost_usd + 1e-6
    assert kills or (bill >= 0.9 * budget and not status.possibly_lost_usd), (seed, bill, budget)
    assert status.reserved_usd == 0
    return kills, bill / budget


def measure(workers, seeds):
    with Rig() as rig, Simulator(script, keep_bodies=False) as provider:
        rig.environment |= provider.env
        (rig.folder / "agent.py").write_text(AGENT)
        fleet = rig.turnmill("worker", rig.folder / "agent.py", "--processes", workers)
        fleet.wait_for("is ready", workers)
        with patch.dict(os.environ, rig.environment):
            agent = load_agent(str(rig.folder / "agent.py"))
            found = [trial(seed, agent, provider, fleet, workers) for seed in seeds]
    for name, killed in ("with kills", True), ("without", False):
        shares = [share for kills, share in found if bool(kills) == killed] or [0]
        span = f"{min(shares):.1%} to {max(shares):.1%}"
        print(f"{workers} workers, {len(shares)} trials {name}: billed {span} of the budget")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=60, help="for each size of fleet")
    parser.add_argument("--workers", type=int, action="append")
    options = parser.parse_args()
    for workers in options.workers or (1, 4):
        measure(workers, range(options.trials))
