"""The simulator's bill for one job, done in each of the ways that lower it."""

import argparse
import random

from pydantic import BaseModel

import turnmill
from benchmarks.reservations import folder
from turnmill import Agent, Cascade, Model
from turnmill.simulator import Turn

SONNET, HAIKU = "anthropic:claude-sonnet-5-6", "anthropic:claude-haiku-5-5"
POLICY = "Route each ticket to the team that can close it. " * 160
HARD, CHANGED = 0.15, 0.05


class Label(BaseModel):
    team: str
    sure: bool


def script(conversation):
    sure = "haiku" not in conversation.model or random.Random(conversation.prompt).random() > HARD
    return Turn(f'{{"team": "billing", "sure": {str(sure).lower()}}}', output_tokens=80)


def router(model, name="router"):
    return Agent(name, model=model, system=POLICY, prompt="{body}", output=Label, key="id")


def tickets(count, changed=0.0):
    for number in range(count):
        news = " It happened again." * (number < changed * count)
        yield {"id": number, "body": f"Order {number}: {'I was charged twice. ' * 38}{news}"}


def main(count):
    stages = [router(HAIKU, "small"), router(SONNET, "large")]
    cascade = Cascade("router", stages=stages, accept=lambda label: label.sure, key="id")
    bills = {}

    def run(name, agent, rows, **options):
        before = provider.stats.bill
        status = turnmill.run(agent, rows, budget=1000, **options).status()
        bills[name] = provider.stats.bill - before
        assert status.rows["succeeded"] == count
        assert abs(status.cost_usd - bills[name]) < 1e-4
        print(f"| {name} | ${bills[name]:,.2f} | {bills[name] / bills['plain']:.0%} |", flush=True)

    with folder(script) as provider:
        run("plain", router(Model(SONNET, cache=False)), tickets(count))
    with folder(script) as provider:
        run("cached", router(SONNET), tickets(count))
        run("cached, on the second day", router(SONNET), tickets(count, CHANGED))
    with folder(script) as provider:
        run("cached, in economy mode", router(SONNET), tickets(count), economy=True)
    with folder(script) as provider:
        run("cached and cascaded", cascade, tickets(count))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    main(parser.parse_args().rows)
