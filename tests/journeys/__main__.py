"""Drive the real commands through seeded mixes of kills, edits, decisions and outages."""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.journeys.journey import Journey, Offence
from tests.servers import Postgres

# A kill costs a whole lease on PostgreSQL, so most journeys do not go there.
_ON_POSTGRES_EVERY = 4


def main():
    parser = argparse.ArgumentParser("make journeys ARGS=", description=__doc__)
    parser.add_argument("--journeys", type=int, default=40)
    parser.add_argument("--moves", type=int, default=30)
    parser.add_argument("--seed", type=int, default=1, help="of the first journey")
    options, failed = parser.parse_args(), []
    with Postgres() as postgres:
        for seed in range(options.seed, options.seed + options.journeys):
            began, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix="turnmill-journey-"))
            url = None if seed % _ON_POSTGRES_EVERY else postgres.new_database()
            journey = Journey(folder, seed, database_url=url)
            try:
                journey.travel(options.moves)
            except Offence as offence:
                failed.append(seed)
                print(f"FAILED, seed {seed}:\n{offence}", flush=True)
                continue
            shutil.rmtree(folder)
            print(
                f"Seed {seed}: {journey.design.team}{', economy' * journey.economy}, "
                f"{journey.design.model}{' and a spare' * bool(journey.design.spare)}, "
                f"{len(journey.diary.kills)} kills, {journey.model.calls} model calls, "
                f"{time.monotonic() - began:.0f} s",
                flush=True,
            )
    if failed:
        sys.exit(f"FAILED: seeds {failed}")
    print("PASSED: no effect twice, no wrong result, no overspend, no hang")


if __name__ == "__main__":
    main()
