"""From a table to a table: the CPU of a one-call row with the sink and without, and peak memory.

    python -m benchmarks.tables [--rows N] [--only table]

Each line is one `turnmill run` with no fleet, from its start to its exit, on a PostgreSQL ledger.
The source, the sink and the ledger share one server, whose CPU is counted.
"""

import argparse
import os
import sys
import time

import psycopg

from benchmarks import workload
from benchmarks.rig import AGENT, BUDGET, Rig, cpu

QUERY = "SELECT id, prompt FROM tickets ORDER BY id"


def measure(rows, to_table):
    with Rig("single") as rig:
        url = rig.postgres.new_database()
        with psycopg.connect(url) as connection:
            connection.execute("CREATE TABLE tickets (id bigint PRIMARY KEY, prompt text)")
            with connection.cursor().copy("COPY tickets FROM STDIN") as copy:
                for row in range(rows):
                    copy.write_row((row, workload.prompt(row)))
        out = [url, "--into", "answers"] if to_table else [rig.folder / "out.jsonl"]
        run = "run", AGENT, url, "--query", QUERY, "--key", "id", *BUDGET, "-o", *out
        server, began = cpu(rig.postgres.process), time.monotonic()
        process = rig.turnmill(*run, TURNMILL_BROKER_URL="")
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, process.output
        server, seconds = cpu(rig.postgres.process) - server, time.monotonic() - began
        if to_table:
            with psycopg.connect(url) as connection:
                done = "SELECT count(*) FROM answers WHERE _status = 'succeeded'"
                assert connection.execute(done).fetchone() == (rows,)
    each = 1000 * (usage.ru_utime + usage.ru_stime + server) / rows
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    print(
        f"{rows:,} rows to a {'table' if to_table else 'file'}: {each:.2f} CPU ms a row, "
        f"{1000 * server / rows:.2f} of them PostgreSQL's, {megabytes:.0f} MB, {seconds:.0f} s",
        flush=True,
    )
    return each


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--only", choices=["file", "table"])
    options = parser.parse_args()
    kinds = [options.only] if options.only else ["file", "table"]
    figures = [measure(options.rows, kind == "table") for kind in kinds]
    if not options.only:
        print(f"The sink adds {figures[1] / figures[0] - 1:.0%}.")
