"""A keyed export that comes back every night with a few rows changed, on both databases.

    python -m benchmarks.nights [--rows N] [--nights N] [--database sqlite]

Each night is a real `turnmill run` on a file in another order, with a new "exported" column. It is
timed to its first model call, and its peak memory is read at that moment. The first night's results
are written straight into the ledger.
"""

import argparse
import csv
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psycopg

from benchmarks.files import apart, finish_rows
from tests.servers import Postgres, until
from turnmill.simulator import Simulator

AGENT = """
from turnmill import Agent, tool

@tool
def refund(order_id: str) -> str:
    "Pay money back."

agent = Agent("support", key="id", prompt="Ticket from {customer}: {body}", tools=[refund])
"""
BODY = "My order {} has not arrived, and the tracking page has said the same thing for {} days."


def write_export(path: Path, count: int, night: int) -> None:
    """Each night after the first edits another hundredth of the rows."""
    order = list(range(count))
    random.Random(night).shuffle(order)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "customer", "body", "exported"])
        for n in order:
            days = 8 if n % 100 < night - 1 else 7
            writer.writerow([f"{n:07}", f"Customer {n % 9973}", BODY.format(n, days), night])


def ledger_megabytes(url: str) -> float:
    if url.startswith("sqlite"):
        return Path(url.removeprefix("sqlite:///")).stat().st_size / 1e6
    with psycopg.connect(url) as connection:
        return connection.execute("SELECT pg_database_size(current_database())").fetchone()[0] / 1e6


def night(folder: Path, url: str, provider: Simulator, number: int, rows: int) -> None:
    apart(write_export, folder / "tickets.csv", rows, number)
    command = ["submit"] if number == 1 else ["run", "-o", "answers.jsonl"]
    calls, began = provider.stats.calls, time.monotonic()
    size = ledger_megabytes(url) if number > 1 else 0
    with subprocess.Popen(
        [sys.executable, "-m", "turnmill", *command, "agent.py", "tickets.csv", "--yes"],
        cwd=folder,
        env=os.environ | provider.env | {"TURNMILL_DATABASE_URL": url, "TURNMILL_BROKER_URL": ""},
        stdout=subprocess.DEVNULL,
        stderr=(folder / "log").open("w"),
    ) as process:
        until(lambda: provider.stats.calls > calls or process.poll() is not None, timeout=3600)
        first_call, peak = time.monotonic() - began, ""
        if number > 1 and process.returncode is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = f"{int(re.search(r'VmHWM:.*?([0-9]+)', status)[1]) / 1000:.0f}"
    if process.returncode:
        sys.exit((folder / "log").read_text())
    whole, paid = time.monotonic() - began, provider.stats.calls - calls
    if number == 1:
        apart(finish_rows, url, "support-tickets")
    growth = ledger_megabytes(url) - size
    cells = url.partition(":")[0], number, f"{first_call:.1f}", peak, paid, f"{whole:.1f}"
    print(f"| {' | '.join(map(str, cells))} | {growth:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--nights", type=int, default=3)
    parser.add_argument("--database", choices=["sqlite", "postgresql"], action="append")
    options = parser.parse_args()
    print("| Ledger | Night | First call, s | Peak MB | Rows paid for | Whole, s | Growth, MB |")
    print("|---" * 7 + "|")
    for database in options.database or ["sqlite", "postgresql"]:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (folder / "agent.py").write_text(AGENT)
            provider = stack.enter_context(Simulator("It is on its way."))
            url = f"sqlite:///{folder}/ledger.db"
            if database == "postgresql":
                url = stack.enter_context(Postgres(durable=True)).new_database()
            for number in range(1, options.nights + 1):
                night(folder, url, provider, number, options.rows)


if __name__ == "__main__":
    main()
