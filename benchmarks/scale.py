"""A million rows to the end, and many worker processes on slow calls."""

import argparse
import time
from collections import Counter

from benchmarks.rig import AGENT, BUDGET, Rig, cpu, megabytes
from tests.proxy import Proxy

DEADLOCKS = "SELECT sum(deadlocks) FROM pg_stat_database"
LOCK_WAITS = r"""
SELECT substring(query FROM 'turnmill_\w+') FROM pg_stat_activity WHERE wait_event_type = 'Lock'
"""


def million(rows, workload):
    """Ten rows are refused by the endpoint, and then retried."""
    with Rig(workload) as rig:
        refused = range(rows // 20, rows, rows // 10)
        rig.finish("submit", AGENT, rig.rows(rows, set(refused)), *BUDGET)
        worker = rig.worker()
        rig.count("calls", 1)
        for tenth in range(1, 11):
            began, used = time.monotonic(), cpu(worker, *rig.servers)
            rig.count("answers", tenth * (rows // 10 - 1))
            seconds, used = time.monotonic() - began, cpu(worker, *rig.servers) - used
            redis = rig.redis.client.info("memory")["used_memory_rss"] / 1e6
            print(
                f"tenth {tenth}: {rows / 10 / seconds:.0f} rows/s, {1e4 * used / rows:.2f} CPU ms"
                f" a row, worker {megabytes(worker)} MB, Redis {redis:.0f} MB",
                flush=True,
            )
        rig.finish("wait", expect=1)
        rig.get("relent")
        calls, began = rig.get("stats")["calls"], time.monotonic()
        rig.finish("retry", "bench-rows")
        rig.count("calls", calls + 1)
        print(
            f"retry: the first call came {time.monotonic() - began:.1f} s after the command began"
        )
        print(rig.finish("wait"), rig.get("stats"))


def wide(processes, concurrency, delay, latency=10):
    with Rig(latency=latency) as rig, Proxy(rig.postgres) as database, Proxy(rig.redis) as broker:
        if delay:
            database.latency = broker.latency = delay
            name = rig.environment["TURNMILL_DATABASE_URL"].rpartition("/")[2]
            rig.environment["TURNMILL_DATABASE_URL"] = f"{database.url}/{name}"
            rig.environment["TURNMILL_BROKER_URL"] = broker.url
        worker = rig.worker("--concurrency", concurrency, processes=processes)
        runs = 2 * processes * concurrency
        rig.finish("submit", AGENT, rig.rows(runs), *BUDGET)
        parts = {"worker": worker, "database": rig.postgres.process, "broker": rig.redis.process}
        before = {name: cpu(process) for name, process in parts.items()}
        waits, looks, began = Counter(), 0, time.monotonic()
        with rig.connect() as watcher:
            while (counts := rig.get("stats"))["answers"] < runs:
                waits.update(table for (table,) in watcher.execute(LOCK_WAITS))
                looks += 1
                time.sleep(0.2)
        seconds = time.monotonic() - began
        used = {name: round(1000 * (cpu(p) - before[name]) / runs, 2) for name, p in parts.items()}
        rig.finish("wait")
        print(
            f"{processes} x {concurrency}, {1000 * delay:g} ms away: CPU ms a run {used}, "
            f"{counts['calls'] / runs} calls a run, {rig.sql(DEADLOCKS)} deadlocks, "
            f"{seconds:.0f} s, {counts['peak']} calls at once, sessions waiting for a lock "
            f"on average { {table: round(count / looks, 2) for table, count in waits.items()} }",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["million", "wide"])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--workload", default="single", choices=["single", "standard"])
    parser.add_argument("--concurrency", type=int, default=100)
    parser.add_argument("--processes", type=int, action="append")
    parser.add_argument("--delay", type=float, action="append", help="seconds, there and back")
    options = parser.parse_args()
    if options.name == "million":
        million(options.rows, options.workload)
    else:
        for delay in options.delay or (0, 0.002):
            for processes in options.processes or (1, 32):
                wide(processes, options.concurrency, delay)
