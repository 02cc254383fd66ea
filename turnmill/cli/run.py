"""Commands that start a batch."""

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import typer

from turnmill.cli import arguments as a

if TYPE_CHECKING:
    from turnmill.api.batch import Batch
    from turnmill.api.deployment import Deployment
    from turnmill.api.entry import RunOptions

commands = typer.Typer()


@commands.command()
def run(
    context: typer.Context,
    agent: a.Agent,
    input: a.Input,
    out: a.Out,
    budget: a.Budget = None,
    name: a.Name = None,
    new: a.New = False,
    limit: a.Limit = None,
    priority: a.Priority = None,
    rpm: a.Rpm = None,
    input_tpm: a.InputTpm = None,
    output_tpm: a.OutputTpm = None,
    economy: a.Economy = False,
    concurrency: a.Concurrency = 500,
    encoding: a.Encoding = None,
    sheet: a.Sheet = None,
    yes: a.Yes = False,
    json: a.Json = False,
) -> None:
    """Run an agent over a file and write the results. The same command again resumes."""
    from turnmill.cli.progress import follow

    options = options_in(context)
    follow(enter(agent, input, options, out), out, json)


@commands.command()
def submit(
    context: typer.Context,
    agent: a.Agent,
    input: a.Input,
    budget: a.Budget = None,
    name: a.Name = None,
    new: a.New = False,
    limit: a.Limit = None,
    priority: a.Priority = None,
    rpm: a.Rpm = None,
    input_tpm: a.InputTpm = None,
    output_tpm: a.OutputTpm = None,
    economy: a.Economy = False,
    encoding: a.Encoding = None,
    sheet: a.Sheet = None,
    yes: a.Yes = False,
) -> None:
    """Record a batch for workers, and print its name."""
    options = options_in(context)
    print(enter(agent, input, options, None).name)


def options_in(context: typer.Context) -> "RunOptions":
    """Those of a command's options that the Python API takes under the same names."""
    from turnmill.api.entry import RunOptions

    given = {k: v for k, v in context.params.items() if k in RunOptions.__annotations__}
    return cast(RunOptions, given)


def enter(
    reference: str, input: Path, options: "RunOptions", out: Path | None, *, rehearsal: bool = False
) -> "Batch[Any]":
    from turnmill.api import entry
    from turnmill.api.deployment import Deployment
    from turnmill.api.reexports import check_capacity, load_agent
    from turnmill.cli.terminal import ask, say

    deployment, yes = Deployment.from_environment(), options.get("yes", False)
    # Only the batch's name may reach standard output, whatever the agent's file prints.
    with redirect_stdout(sys.stderr):
        agent = load_agent(reference)
    if out:
        check_out(deployment, out, input, yes)
    batch, made = entry.enter(
        deployment,
        agent,
        str(input),
        options,
        lambda question: ask(question.text, yes=yes, risky=question.risky),
        to_work_here=rehearsal or out is not None,
        rehearsal=rehearsal,
        check_size=partial(check_capacity, out) if out else lambda rows: None,
    )
    for note in made.notes:
        say(note)
    if made.continued:
        more = f", with {made.added:,} more rows" if made.added else ""
        say(f"Continuing batch {batch.name}{more}.")
    return batch


def check_out(deployment: "Deployment", out: Path, input: Path | None, yes: bool) -> None:
    from turnmill.api.reexports import check_destination
    from turnmill.cli.terminal import ask

    check_destination(out, input)
    if out.exists() and out.stat().st_size and not deployment.has_written(out):
        ask(f"{out} exists, and was not written from this ledger. It would be replaced.", yes=yes)
