"""What a budget costs in time and money, what a kill writes off, and OpenAI's limit on tokens."""

import argparse
import contextlib
import os
import random
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import turnmill
from tests.servers import until
from tests.stage import Process
from turnmill.agents.importer import load_agent
from turnmill.orchestrator.budget.sizing import Sizing
from turnmill.simulator import Limits, Simulator, Turn, call

AGENT = '''
from turnmill import Agent, tool

@tool(read_only=True)
async def look(topic: str) -> str:
    """Look something up."""
    return "It was sent on Monday."

agent = Agent(name="spender", tools=[look])
'''
LENGTHS = {
    "even": lambda dice: dice.randint(60, 140),
    "long tail": lambda dice: 1 + int(dice.lognormvariate(4.1, 1)),
}


def script(lengths):
    def reply(conversation):
        tokens = lengths(random.Random(f"{conversation.prompt} {conversation.turn}"))
        calls = [call("look", topic="order")] if conversation.turn < 2 else []
        return Turn("So.", calls, output_tokens=min(8000, tokens))

    return reply


@contextlib.contextmanager
def folder(*arguments, **settings):
    """A simulator, and an empty ledger."""
    with (
        tempfile.TemporaryDirectory() as path,
        contextlib.chdir(path),
        Simulator(*arguments, keep_bodies=False, **settings) as provider,
        patch.dict(os.environ, provider.env),
    ):
        Path("agent.py").write_text(AGENT)
        yield provider


def span(provider):
    return max(each.finished for each in provider.requests) - provider.requests[0].time


def pace(name, options):
    rows, found = [f"row {n}" for n in range(options.rows)], []
    for _ in range(2):
        budget = 2 * found[0][0] if found else None
        with folder(script(LENGTHS[name]), options.latency) as provider:
            agent = load_agent("agent.py")
            batch = turnmill.run(agent, rows, budget=budget, concurrency=options.concurrency)
            assert batch.status().rows["succeeded"] == len(rows)
            found.append((provider.stats.bill, span(provider), provider.stats.calls))
    (bill, seconds, calls), (bill_within, seconds_within, calls_within) = found
    print(
        f"{name}: ${bill:.2f} in {seconds:.0f} s. With twice that as a budget, "
        f"{seconds_within / seconds:.2f} times as long and {bill_within / bill - 1:.1%} dearer, "
        f"with {calls_within - calls} of {calls:,} replies cut."
    )


def kill(options):
    with folder(script(LENGTHS["even"]), options.latency) as provider:
        Path("rows.csv").write_text("prompt\n" + "".join(f"row {n}\n" for n in range(options.rows)))
        budget = options.rows / 400
        command = ["run", "agent.py", "rows.csv", "-o", "out.csv", "--budget", budget]
        process = Process([*command, "--concurrency", options.concurrency], Path("log"), {})
        try:
            until(lambda: provider.stats.bill > budget / 10 and provider.stats.in_flight > 9, 600)
        finally:
            process.kill_all()
        status = turnmill.find().status()
        share = status.reserved_usd / (budget - status.cost_usd)
        print(f"A kill writes off {share:.0%} of the ${budget - status.cost_usd:.2f} that is left.")


def token_limit(options):
    """Counted after the first seconds, in which the full bucket is emptied."""
    rates = []
    for lowering in False, True:
        as_given = patch.object(Sizing, "max_tokens", lambda _, request, turn: request.max_tokens)
        limits = Limits(tokens=options.tokens)
        with (
            folder(script(LENGTHS["long tail"]), options.latency, limits=limits) as provider,
            contextlib.nullcontext() if lowering else as_given,
        ):
            agent = turnmill.Agent("a", model="openai:gpt-5", tools=[*_tools()])
            rows = [f"row {n}" for n in range(20_000)]
            batch = turnmill.submit(agent, rows, concurrency=options.concurrency)
            until(lambda: provider.stats.answered)
            time.sleep(options.seconds)
            before = provider.stats.answered
            time.sleep(options.seconds)
            rates.append((provider.stats.answered - before) * 60 / options.seconds)
            batch.stop()
    print(
        f"Under {options.tokens:,} tokens a minute: {rates[0]:,.0f} calls a minute with "
        f"max_tokens as given, and {rates[1]:,.0f} with it lowered."
    )


def _tools():
    return load_agent("agent.py").tools.values()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*LENGTHS, "kill", "tokens"])
    parser.add_argument("--rows", type=int, default=4000, help="of three calls each")
    parser.add_argument("--concurrency", type=int, default=500)
    parser.add_argument("--latency", type=float, default=3.0)
    parser.add_argument("--tokens", type=int, default=500_000, help="OpenAI's limit a minute")
    parser.add_argument("--seconds", type=float, default=30, help="over which that is measured")
    options = parser.parse_args()
    for part in options.parts:
        if part in LENGTHS:
            pace(part, options)
        else:
            {"kill": kill, "tokens": token_limit}[part](options)
