"""How long each page of the console takes on a batch of a million ended rows.

    python -m benchmarks.console [ROWS]

Twenty rows are run against the simulator, and two of them fail. SQL then repeats them, with their
transcripts, up to the full size. A real `turnmill serve` is timed over HTTP, on each database.
"""

import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from statistics import median

import httpx2
import psutil
from sqlalchemy import Table, text

import turnmill
from tests.servers import Postgres
from turnmill.ledger import ids, tables
from turnmill.ledger.database import Database
from turnmill.simulator import Conversation, Simulator, Turn, call
from turnmill.tools import files

SEED = 20
REPEATS = 9
TARGET_MS = 300


def script(conversation: Conversation) -> Turn:
    if conversation.turn == 0:
        return Turn("I will take a note.", [call("write_file", path="note.txt", content="Noted.")])
    stop = {"Row 7": "refusal", "Row 15": "max_tokens"}.get(conversation.prompt)
    return Turn("An answer of about the usual length. " * 5, stop_reason=stop)


def fill(total: int) -> None:
    with Simulator(script) as simulator:
        os.environ.update(simulator.env)
        agent = turnmill.Agent(name="notes", tools=[files()])
        batch = turnmill.run(agent, [f"Row {n}" for n in range(1, SEED + 1)], name="big")
    database, copies = batch.deployment.database, total // SEED

    def moved(column: str) -> str:
        return f"'{batch.id}-' || (CAST(substr({column}, {len(str(batch.id)) + 2}) AS INTEGER) + n)"

    later = {name: f"{name} + n / 500.0" for name in ("started_at", "ended_at")}
    repeat(database, tables.rows, total, key='"key" + n')
    repeat(database, tables.runs, total, id=moved("id"), row_key="row_key + n", **later)
    repeat(database, tables.records, total, run_id=moved("run_id"))
    counters = [column for column in tables.tallies.c if not column.primary_key]
    with database.writing() as tx:
        tx.execute(tables.tallies.update().values({c: c * copies for c in counters}))
        tx.execute(tables.batches.update().values(total=total, admitted=total))
        last = tables.runs.select().where(tables.runs.c.id == ids.root_run(batch.id, total))
        assert tx.all(last), "The number of rows must be a multiple of 20."
        if tx.on_postgres:
            # Autovacuum would have gathered statistics many times while a real batch ran.
            tx.execute(text("ANALYZE"))
    database.close()


def repeat(database: Database, table: Table, total: int, **changed: str) -> None:
    """Copy a table's rows at every offset `n`."""
    names = ", ".join(f'"{column.name}"' for column in table.c)
    values = ", ".join(changed.get(column.name, f'"{column.name}"') for column in table.c)
    offsets = f"SELECT {SEED} UNION ALL SELECT n + {SEED} FROM o WHERE n + {2 * SEED} <= {total}"
    with database.writing() as tx:
        tx.execute(text(f"CREATE TEMPORARY TABLE seed AS SELECT * FROM {table.name}"))
        copy = f"WITH RECURSIVE o(n) AS ({offsets}) SELECT {values} FROM o CROSS JOIN seed"
        tx.execute(text(f"INSERT INTO {table.name} ({names}) {copy}"))
        tx.execute(text("DROP TABLE seed"))


@contextmanager
def signed_in() -> Iterator[httpx2.Client]:
    token = os.environ["TURNMILL_TOKEN"] = secrets.token_hex()
    command = [sys.executable, "-m", "turnmill", "serve", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if "is ready" in line).split()[-1]
            with httpx2.Client(base_url=url, follow_redirects=True, timeout=60) as client:
                secret = re.search(r'name="csrf" value="([^"]+)"', client.get("/login").text)[1]
                client.post("/login", data={"csrf": secret, "token": token}).raise_for_status()
                yield client
        finally:
            server.terminate()


def cpu_ms() -> float:
    """What the server and the database have used, which a busy machine inflates less."""
    seconds = 0.0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:4])
    return 1000 * seconds


def measure(label: str, url: str, total: int) -> bool:
    os.environ["TURNMILL_DATABASE_URL"] = url
    fill(total)
    rows, late = "/batches/big/rows", total - 1000
    paths = [
        *("/", "/batches/big", rows, f"{rows}?after={late}"),
        *(f"{rows}?status={s}" for s in ("succeeded", "failed", "cancelled", "waiting", "pending")),
        *(f"{rows}?kind=refused&after={late}", f"{rows}?kind=absent"),
        *(f"{rows}/{total}", f"{rows}/1/file?path=note.txt", "/batches/big/rate"),
        *("/approvals", "/evaluations", "/reference", "/api/batches/big", "/metrics"),
    ]
    print(f"\n{f'{label}, {total:,} rows':<50}{'first':>8}{'median':>8}{'worst':>8}{'CPU':>8}  ms")
    medians = []
    with signed_in() as client:
        for path in paths:
            times, before = [], cpu_ms()
            for _ in range(REPEATS):
                start = time.perf_counter()
                client.get(path).raise_for_status()
                times.append(1000 * (time.perf_counter() - start))
            medians.append(median(times))
            figures = times[0], medians[-1], max(times), (cpu_ms() - before) / REPEATS
            print(f"{path:<50}", *(f"{figure:8.0f}" for figure in figures), sep="", flush=True)
    return max(medians) < TARGET_MS


def main() -> None:
    total = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    os.environ["TURNMILL_BROKER_URL"] = ""
    with tempfile.TemporaryDirectory() as folder:
        met = measure("SQLite", f"sqlite:///{folder}/ledger.db", total)
    with Postgres() as postgres:
        met &= measure("PostgreSQL", postgres.new_database(), total)
    sys.exit(0 if met else f"A page's median is over the target of {TARGET_MS} ms.")


if __name__ == "__main__":
    main()
