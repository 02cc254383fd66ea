"""The command that serves the console, the HTTP API and the ledger's metrics."""

from typing import Annotated

import typer
from typer import Argument, Option

commands = typer.Typer()


@commands.command()
def serve(
    agents: Annotated[
        list[str] | None,
        Argument(metavar="AGENT", help="Agents that the HTTP API takes rows for."),
    ] = None,
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to bind.")] = "127.0.0.1",
) -> None:
    """Serve the console, the HTTP API and /metrics. The token is TURNMILL_TOKEN, or a new one."""
    from turnmill.api.deployment import Deployment
    from turnmill.api.host import Host
    from turnmill.api.reexports import load_agent
    from turnmill.cli.terminal import say
    from turnmill.monitoring.logs import start_logging
    from turnmill.server.access import Access
    from turnmill.server.listener import Server

    deployment, access = Deployment.from_environment(), Access.from_environment()
    server = Server(Host(deployment, [*map(load_agent, agents or [])]), access, host, port)
    start_logging(verbose=False)
    if access.generated:
        say(f"TURNMILL_TOKEN is not set, so until it stops the token is: {access.token}")
    say(f"The console is ready at {server.url}")
    server.run()
