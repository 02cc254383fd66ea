"""The command that sets and shows monthly caps."""

from typing import Annotated

import typer
from typer import Argument, Option

from turnmill.cli import arguments as a
from turnmill.errors import InputError

commands = typer.Typer()


@commands.command()
def cap(
    usd: Annotated[
        float | None, Argument(metavar="[USD]", help="The cap. Without it, caps are shown.")
    ] = None,
    agent: Annotated[
        str | None, Option(metavar="NAME", help="Cap only this agent's batches.")
    ] = None,
    lift: Annotated[bool, Option("--lift", help="Remove the cap.")] = False,
    json: a.Json = False,
) -> None:
    """Limit what all batches together can be billed in each calendar month."""
    from turnmill.api.caps import has_batches, list_caps, set_cap
    from turnmill.cli.terminal import plain, report, report_json, say
    from turnmill.money import money

    if lift and usd is not None:
        raise InputError("Give either a new cap or --lift.")
    if lift and all(each.agent != agent for each in list_caps()):
        raise InputError(f"There is no cap on {agent or 'all agents'}. See them: turnmill cap")
    if lift or usd is not None:
        set_cap(usd, agent=agent)
    if usd and agent and not has_batches(agent):
        say(f"No batch here is of an agent named {agent}, so check the spelling.", "yellow")
    found = list_caps()
    if json:
        report_json(found)
    elif not found:
        say("There is no monthly cap. To set one: turnmill cap USD")
    for each in () if json else found:
        use = f"{money(each.used_usd)} of {money(each.cap_usd)} in {each.month}"
        report(plain(f"{each.agent or 'All agents'}: {use}"))
