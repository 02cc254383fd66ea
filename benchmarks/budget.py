"""Seeded trials of budgets and caps against the simulator's bill, most of them with kills."""

import argparse
import os
import random
from collections import defaultdict
from contextlib import suppress
from unittest.mock import patch

import psutil

import turnmill
from benchmarks.rig import Rig
from tests.servers import until
from turnmill.agents.importer import load_agent
from turnmill.simulator import Simulator, Turn, call

AGENTS = '''
import os
from turnmill import Agent, Cascade, Model, tool

SONNET, GPT = "anthropic:claude-sonnet-5-6", "openai:gpt-5"

@tool(read_only=True)
async def look(topic: str) -> str:
    """Look something up."""
    return topic * 500

def spender(name, model=SONNET):
    return Agent(name, model=model, system="Follow the rules. " * 400, tools=[look])

other_key = Model(SONNET, base_url=os.environ["ANTHROPIC_BASE_URL"], api_key_env="OTHER_KEY")
plain, on_openai, capped = spender("plain"), spender("on_openai", GPT), spender("capped")
routes = spender("routes", [SONNET, other_key])
stages = [spender("small", "anthropic:claude-haiku-5-5"), spender("large", GPT)]
cascade = Cascade("cascade", stages=stages, accept=lambda answer: answer == "Sure.")
'''
# Each kind of trial's agent. Where replies are short, `max_tokens` is lowered.
KINDS = {
    "long replies": "plain",
    "short replies": "plain",
    "routes": "routes",
    "cascade": "cascade",
    "Anthropic waves": "plain",
    "OpenAI waves": "on_openai",
    "cap": "capped",
}
# A batch stops within a call or two, at their worst, of its ceiling.
UNSPENT = 0.45


def script(conversation):
    dice = random.Random(f"{conversation.prompt}{conversation.turn}")
    calls = [call("look", topic="abc")] if dice.random() < 0.6 and conversation.turn < 4 else []
    typical = 4.5 if conversation.prompt.startswith("short") else 7.3
    tokens = min(8000, 20 + int(dice.lognormvariate(typical, 1)))
    latency = min(1, dice.lognormvariate(-2.5, 0.8))
    return Turn(dice.choice(["Sure.", "Maybe."]), calls, output_tokens=tokens, latency=latency)


def submit(kind, seed, agent, ceiling):
    def rows(part):
        return [f"{kind} {seed} {part} {row}" for row in range(2000)]

    if kind != "cap":
        return [turnmill.submit(agent, rows(0), budget=ceiling, economy="waves" in kind)]
    # Earlier trials have spent part of this month, and were deleted.
    used = sum(cap.used_usd for cap in turnmill.list_caps())
    turnmill.set_cap(used + ceiling, agent=agent.name)
    return [turnmill.submit(agent, rows(part), economy=part == 2) for part in range(3)]


def trial(kind, seed, agent, provider, fleet, most):
    dice, billed = random.Random(seed), provider.stats.bill
    ceiling, kills = round(dice.uniform(0.4, 1) * most, 2), dice.randint(1, 2) if seed % 6 else 0
    provider.surcharged = seed % 2 == 1
    batches = submit(kind, seed, agent, ceiling)

    def settled():
        return all(batch.status().settled for batch in batches)

    for share in sorted(dice.uniform(0.05, 0.8) for _ in range(kills)):
        mark = billed + share * ceiling
        until(lambda mark=mark: provider.stats.bill > mark or settled(), 600, interval=0.05)
        with suppress(psutil.NoSuchProcess):
            dice.choice(until(fleet.workers)).kill()
    until(lambda: settled() and settled() and not provider.stats.in_flight, 900, interval=0.2)
    statuses, bill = [batch.status() for batch in batches], provider.stats.bill - billed
    cost = sum(status.cost_usd for status in statuses)
    lost = sum(status.possibly_lost_usd for status in statuses)
    about = kind, seed, ceiling, bill, statuses
    assert {(status.state, status.reserved_usd) for status in statuses} == {("out_of_budget", 0)}
    assert cost - 1e-5 <= bill <= min(ceiling, cost + lost + 1e-5), about
    assert kills or (bill >= ceiling - UNSPENT and not lost), about
    for batch in batches:
        batch.delete()
    return kills, bill / ceiling


def measure(workers, options):
    found = defaultdict(list)
    with Rig() as rig, Simulator(script, keep_bodies=False, api_key=None) as provider:
        rig.environment |= provider.env | {"OTHER_KEY": "sk-another-key"}
        (path := rig.folder / "agents.py").write_text(AGENTS)
        specs = {name: f"{path}:{name}" for name in KINDS.values()}
        fleet = rig.turnmill("worker", *specs.values(), "--processes", workers)
        fleet.wait_for("is ready", workers)
        with patch.dict(os.environ, rig.environment):
            for kind in options.kind or KINDS:
                agent = load_agent(specs[KINDS[kind]])
                for seed in range(options.first, options.first + options.trials):
                    kills, share = trial(kind, seed, agent, provider, fleet, options.most)
                    found[bool(kills)].append(share)
                spans = (
                    f"{min(shares):.1%} to {max(shares):.1%} in {len(shares)} {name}"
                    for killed, name in ((True, "with kills"), (False, "without"))
                    if (shares := found.pop(killed, None))
                )
                print(f"{workers} workers, {kind}: billed {', '.join(spans)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=6, help="of each kind, for each fleet")
    parser.add_argument("--first", type=int, default=0, help="seed; every sixth has no kill")
    parser.add_argument("--most", type=float, default=8, help="dollars in the largest ceiling")
    parser.add_argument("--kind", choices=KINDS, action="append")
    parser.add_argument("--workers", type=int, action="append")
    options = parser.parse_args()
    for workers in options.workers or (1, 4):
        measure(workers, options)
