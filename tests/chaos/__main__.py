"""Run nightly batches on a fleet through seeded faults, and judge them by logs of their own."""

import argparse
import multiprocessing
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.chaos.run import run


def parse():
    parser = argparse.ArgumentParser("make chaos ARGS=", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, nargs="+", default=[1], help="several run side by side")
    add("--faults", type=int, default=100, help="for each seed")
    add("--rows", type=int, default=80, help="in each night's export")
    add("--concurrency", type=int, default=10, help="of each worker")
    add("--lease", type=float, default=6, help="in seconds")
    add("--pooler", action="store_true", help="go through PgBouncer, in transaction mode")
    for safeguard in "attempt-check", "record-of-effects", "booking-losses":
        flag = {"action": "store_const", "dest": "without", "const": safeguard}
        add(f"--without-{safeguard}", **flag, help="a negative control, which must fail the run")
    return parser.parse_args()


def main():
    options, began = parse(), time.monotonic()
    with ProcessPoolExecutor(len(options.seed), multiprocessing.get_context("fork")) as processes:
        reports = list(processes.map(partial(run, options), options.seed))
    figures = defaultdict(Counter)
    for heading, counts in (pair for report in reports for pair in report.figures.items()):
        figures[heading] += counts
    faults = figures["Faults"].total()
    print(f"\n{faults:,} faults, seeds {options.seed}, {time.monotonic() - began:.0f} s")
    for heading, counts in figures.items():
        listed = ", ".join(f"{round(n, 2):,} {name}" for name, n in counts.most_common())
        print(f"{heading}: {listed or 'none'}")
    for report in reports:
        for offence, found in report.offences.items():
            print(f"FAILED at seed {report.seed}, {offence}: {len(found):,}, such as {found[:5]}")
    if folders := [str(report.folder) for report in reports if report.offences]:
        sys.exit(f"The logs are in {', '.join(folders)}")
    print("PASSED: no row lost, no wrong result, no effect twice, nothing paid for off the books")


main()
