"""Finding out that a tool cannot work on this machine, before any model call is paid for."""

from collections.abc import Collection, Sequence
from typing import Any

from turnmill.agents.member import AnyAgent


def check_tools(agents: Sequence[AnyAgent[Any]], queues: Collection[str] | None = None) -> None:
    """Call the `preflight` of each tool's function that has one, in `queues` or in any queue."""
    for _, member in (pair for agent in agents for pair in agent.walk()):
        for tool in member.tools.values():
            served = queues is None or (tool.queue or "default") in queues
            if served and (preflight := getattr(tool.function, "preflight", None)):
                preflight()
