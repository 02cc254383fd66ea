"""Commands for the tool calls that wait for a person."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from turnmill.cli import arguments as a
from turnmill.errors import InputError

if TYPE_CHECKING:
    from turnmill.ledger.holds import Verdict

commands = typer.Typer()

Ids = Annotated[list[str] | None, Argument(metavar="ID", help="From `turnmill approvals`.")]
All = Annotated[bool, Option("--all", help="Every held call of --batch.")]
Tool = Annotated[str | None, Option(metavar="NAME", help="With --all: only calls to this tool.")]
By = Annotated[str | None, Option(help="Who decides. [default: your login name]")]


@commands.command()
def approvals(batch: a.InBatch = None, json: a.Json = False) -> None:
    """List the tool calls that wait for a person."""
    from turnmill.api.approvals import held_calls
    from turnmill.api.entry import find
    from turnmill.cli.advice import say_next
    from turnmill.cli.story import action
    from turnmill.cli.terminal import Entry, plain, report, report_json, say

    found = find(batch)
    calls = held_calls(found.deployment.database, found.id if batch else None)
    if json:
        report_json(calls)
        return
    if not calls:
        say("No tool call is waiting.")
        return
    # Arguments are never shortened: a person must see all that they approve.
    for call in calls:
        report(Entry("Call", plain(call.id, "bold").append(f"  row {call.row} of {call.batch}")))
        report(Entry("Action", plain(action(call.tool, call.arguments)), "cyan"))
        report(Entry("Why", plain(call.why), "yellow"))
        report("")
    name = shlex.quote(calls[0].batch)
    say(f"Approve or reject calls by their ids, or together with --all --batch {name}.")
    say_next(f"turnmill approve {calls[0].id}")


@commands.command()
def approve(
    ids: Ids = None,
    all: All = False,
    batch: a.InBatch = None,
    tool: Tool = None,
    result: Annotated[
        str | None, Option(help="Run nothing, and give the model this as the call's result.")
    ] = None,
    by: By = None,
    json: a.Json = False,
) -> None:
    """Let held calls run, or supply their result."""
    verdict: Verdict = "approved" if result is None else "supplied"
    _decide(ids, all, batch, tool, verdict, result or "", by, json)


@commands.command()
def reject(
    ids: Ids = None,
    all: All = False,
    batch: a.InBatch = None,
    tool: Tool = None,
    reason: Annotated[str, Option(help="What the model is told.")] = "",
    by: By = None,
    json: a.Json = False,
) -> None:
    """Refuse held calls."""
    _decide(ids, all, batch, tool, "rejected", reason, by, json)


def _decide(
    ids: list[str] | None,
    all: bool,
    batch: str | None,
    tool: str | None,
    verdict: "Verdict",
    text: str,
    by: str | None,
    json: bool,
) -> None:
    from turnmill.api.approvals import decide, owner
    from turnmill.api.entry import find
    from turnmill.cli.advice import advise
    from turnmill.cli.terminal import counted, report_json, say

    if bool(ids) == all or (all and not batch) or (tool and not all):
        raise InputError("Give either ids, or --all --batch BATCH [--tool NAME].")
    found = find(batch)
    wanted = ids or [call.id for call in found.approvals() if tool in (None, call.tool)]
    decided = decide(
        found.deployment.database, wanted, verdict, text, by, found.id if batch else None
    )
    if json:
        report_json({verdict: decided})
    say(f"{verdict.capitalize()}: {counted(len(decided), 'call')}.")
    if ids and (missed := sorted(set(ids) - set(decided))):
        raise InputError(
            f"Not waiting, perhaps because already decided: {', '.join(missed)}. "
            "List those that are: turnmill approvals"
        )
    if decided:
        found = find(owner(found.deployment.database, decided[0]), found.deployment)
        advise(found, found.status())
