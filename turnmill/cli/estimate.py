"""The command that says what a batch will take."""

import math
import shlex
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from turnmill.cli import arguments as a
from turnmill.cli.run import enter, options_in

if TYPE_CHECKING:
    from turnmill.api.batch import Batch

commands = typer.Typer()
_NAME_THE_ROWS = ("name", "limit", "encoding", "sheet")


@commands.command()
def estimate(
    context: typer.Context,
    agent: a.Agent,
    input: a.Input,
    pilot: Annotated[
        int | None, Option(metavar="N", min=1, help="Rows to try. [default: 30 to 240, as needed]")
    ] = None,
    budget: a.Budget = None,
    name: a.Name = None,
    key: a.Key = None,
    new: a.New = False,
    keep_results: a.KeepResults = False,
    max_age: a.MaxAge = None,
    repeat_side_effects: a.RepeatSideEffects = False,
    limit: a.Limit = None,
    rpm: a.Rpm = None,
    concurrency: a.Concurrency = 500,
    encoding: a.Encoding = None,
    sheet: a.Sheet = None,
    query: a.Query = None,
    yes: a.Yes = False,
    json: a.Json = False,
) -> None:
    """Predict cost and duration from a random pilot, whose work the real run keeps."""
    from turnmill.api.estimates import pilot_and_predict
    from turnmill.cli.terminal import plain, report, report_json, say
    from turnmill.durations import roughly
    from turnmill.money import money

    options = options_in(context)
    batch = enter(agent, input, options, None, rehearsal=True)
    say(" ".join(["Running a pilot, with read-only tools only.", *_absent_workers(batch)]))
    found = pilot_and_predict(batch, pilot, concurrency)
    if json:
        report_json(found)
        return
    cost, time, budget_hint = found.cost_usd, found.seconds, ""
    lines = [f"Rows      {found.rows:,}, of which the pilot ran {found.pilot_rows:,}"]
    if cost:
        low, likely, high = map(money, (cost.low, cost.likely, cost.high))
        spent = money(found.pilot_cost_usd)
        lines.append(f"Cost      about {likely} ({low} to {high}), with {spent} already spent")
        budget_hint = f" --budget {math.ceil(1.1 * cost.high + 1)}"
    low, likely, high = map(roughly, (time.low, time.likely, time.high))
    lines.append(f"Duration  about {likely} ({low} to {high}), set by {found.limited_by}")
    report(plain("\n".join([*lines, *found.notes])))
    same = [f"--{k}={v}" for k, v in options.items() if v and k in _NAME_THE_ROWS]
    same += [f"--key={column}" for column in key or ()]
    say(f"Next: turnmill run {shlex.join([agent, str(input), *same])} -o results.csv{budget_hint}")


def _absent_workers(batch: "Batch[Any]") -> list[str]:
    waits = batch.deployment.broker_url and not batch.status().workers
    return ["It waits for a worker, and none is running."] if waits else []
