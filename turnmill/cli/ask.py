"""A run with no agent file."""

from typing import Annotated

import typer
from typer import Argument, Option

from turnmill.cli import arguments as a
from turnmill.cli.run import deliver, destination, enter, options_in

commands = typer.Typer()


@commands.command()
def ask(
    context: typer.Context,
    input: a.Input,
    prompt: Annotated[str, Argument(help='The question, with columns in braces: "Sum up {Body}".')],
    out: a.Out,
    choices: Annotated[
        str | None, Option(metavar="A,B", help="The answer must be one of these.")
    ] = None,
    field: Annotated[
        list[str] | None,
        Option(
            metavar="NAME:TYPE",
            help="A column of the answer: str, int, float, bool, date, list or A,B. Repeatable.",
        ),
    ] = None,
    model: Annotated[str | None, Option(help="Such as anthropic:claude-haiku-4-5.")] = None,
    system: Annotated[str, Option(help="The system prompt.", show_default=False)] = "",
    max_tokens: Annotated[int, Option(metavar="N", min=1, help="The longest reply.")] = 8192,
    into: a.Into = None,
    budget: a.Budget = None,
    name: a.Name = None,
    key: a.Key = None,
    new: a.New = False,
    keep_results: a.KeepResults = False,
    max_age: a.MaxAge = None,
    limit: a.Limit = None,
    priority: a.Priority = None,
    rpm: a.Rpm = None,
    input_tpm: a.InputTpm = None,
    output_tpm: a.OutputTpm = None,
    economy: a.Economy = False,
    notify: a.Notify = None,
    notify_rows: a.NotifyRows = False,
    notify_content: a.NotifyContent = False,
    timeout: a.Timeout = None,
    concurrency: a.Concurrency = 500,
    encoding: a.Encoding = None,
    sheet: a.Sheet = None,
    query: a.Query = None,
    yes: a.Yes = False,
    json: a.Json = False,
) -> None:
    """Ask a model one question about every row. The same command again resumes."""
    from turnmill.api.questions import agent_for
    from turnmill.cli.progress import patience

    seconds = patience(timeout)
    agent = agent_for(
        prompt,
        input,
        choices=choices,
        fields=field or (),
        model=model,
        system=system,
        max_tokens=max_tokens,
    )
    to = destination(out, json, into)
    deliver(enter(agent, input, options_in(context), to), to, json, seconds)
