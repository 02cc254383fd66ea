"""Run a batch on a fleet through seeded faults, and judge it by logs other than the ledger."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import turnmill
from tests.chaos.faults import AGENT, WORKERS, Fleet
from tests.chaos.judge import Judge, tool_calls
from tests.chaos.model import Model
from tests.proxy import Proxy
from tests.servers import PgBouncer, Postgres, Redis
from turnmill.agents.importer import load_agent
from turnmill.errors import ServerError
from turnmill.simulator import Simulator

# With no progress for this long, the rows that are left count as lost.
PATIENCE = 120


def parse():
    parser = argparse.ArgumentParser("make chaos ARGS=", description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--without-attempt-check",
        action="store_true",
        help="have the workers accept any commit, which must fail the run",
    )
    parser.add_argument(
        "--pooler", action="store_true", help="go through PgBouncer, in transaction mode"
    )
    return parser.parse_args()


def wait_for_rows(model, count, done=lambda: False):
    answered, moved_at = 0, time.monotonic()
    while answered < count and time.monotonic() < moved_at + PATIENCE and not done():
        time.sleep(0.2)
        if len(model.rows_answered) > answered:
            answered, moved_at = len(model.rows_answered), time.monotonic()


def decide(batch, held):
    """Do as a person would: look in the tool's own log, and supply the result or run it again."""
    with suppress(ServerError):
        if calls := batch.approvals():
            ran = tool_calls()
        for call in calls:
            done = ran[call.row, call.tool]
            held[call.id, call.since] = call
            batch.approve(call.id, result=done[0].receipt if done else None, by="chaos")


def settled(batch, held):
    decide(batch, held)
    with suppress(ServerError):
        return batch.status().state not in ("running", "waiting")
    return False


def main():
    options, began = parse(), time.monotonic()
    rows, folder = options.rows, Path(tempfile.mkdtemp(prefix="turnmill-chaos-"))
    os.chdir(folder)
    model, held = Model(rows, options.seed), {}
    with ExitStack() as stack:
        postgres, redis = stack.enter_context(Postgres()), stack.enter_context(Redis())
        front = stack.enter_context(PgBouncer(postgres, size=6)) if options.pooler else postgres
        proxy = stack.enter_context(Proxy(front))
        provider = stack.enter_context(Simulator(model, keep_bodies=False))
        url = postgres.new_database().replace(postgres.url, front.url)
        os.environ.update(provider.env, TURNMILL_DATABASE_URL=url, TURNMILL_BROKER_URL=redis.url)
        environment = {"TURNMILL_DATABASE_URL": url.replace(front.url, proxy.url)}
        if options.without_attempt_check:
            environment["CHAOS_WITHOUT_ATTEMPT_CHECK"] = "1"
        parts = folder, options.seed, model, postgres, proxy, redis, environment
        fleet = stack.enter_context(Fleet(*parts))
        for index in range(WORKERS):
            fleet.ready(index)
        batch = turnmill.submit(load_agent(str(AGENT)), map(str, range(1, rows + 1)))

        plan = fleet.plan(options.faults)
        for number, (name, index, length) in enumerate(plan, 1):
            due = int(0.9 * rows * number / len(plan))
            model.pace = due + 100 * WORKERS + rows // len(plan)
            # Work must have resumed since the last fault, or this one would find little to upset.
            wait_for_rows(model, max(due, min(len(model.rows_answered) + 20, rows - 1)))
            seconds, answered = time.monotonic() - began, len(model.rows_answered)
            print(f"{seconds:5.0f} s  {answered:6,} rows  fault {number}: {name}", flush=True)
            getattr(fleet, name)(index, length)
            # Never during a freeze: the worker may yet make the call, and a person must know that.
            if not any(stop.woke and stop.woke > time.time() - 5 for stop in fleet.stops):
                decide(batch, held)
        for index in range(WORKERS):
            fleet.ready(index)
        model.pace = rows
        model.finale.release()
        time.sleep(5)
        wait_for_rows(model, rows + 1, lambda: settled(batch, held))
        judge = Judge(model.calls, fleet.stops)
        judge.check(rows, batch.results(), held.values())

    faults = ", ".join(f"{n} {name}" for name, n in Counter(f[0] for f in plan).most_common())
    ran = Counter(tool for (_, tool), calls in tool_calls().items() for _ in calls)
    print(f"\n{rows:,} rows, seed {options.seed}, {time.monotonic() - began:.0f} s")
    print(f"Faults: {faults}; {proxy.commits_lost} commit replies lost")
    print(f"Model calls: {provider.stats.calls:,}, of which {provider.stats.answered:,} answered")
    print(f"Tool calls: {', '.join(f'{count:,} {tool}' for tool, count in sorted(ran.items()))}")
    print(f"Calls held and decided: {len(held)}")
    for offence, found in judge.offences.items():
        print(f"FAILED, {offence}: {len(found):,}, such as rows {found[:5]}")
    if judge.offences:
        sys.exit(f"The logs are in {folder}")
    shutil.rmtree(folder)
    print("PASSED: no row lost, no wrong result, no committed call repeated, no side effect twice")


main()
