"""Which routes have answered a run, and what it had done when it last changed route."""

from functools import lru_cache

from turnmill import codec
from turnmill.agents.handover import ALREADY_MADE
from turnmill.agents.moves import Call
from turnmill.digests import canonical
from turnmill.ledger.work import Record
from turnmill.providers import Model, Reply, wire_format
from turnmill.tools import ToolResult


@lru_cache(maxsize=256)
def model_of(route: str) -> Model:
    """A route is a model's name and, for all but an agent's first, a line that tells it apart."""
    return Model(route.partition("\n")[0])


def reply_of(record: Record) -> Reply:
    return wire_format(model_of(record.name)).parse(record.result)


class Speakers:
    """`routes` has one entry for each reply in the run's current segment."""

    def __init__(self) -> None:
        self.routes: list[str] = []
        self._effects: list[Record] = []
        self._inherited: list[Record] = []

    def replied(self, route: str) -> None:
        if self.routes and route != self.routes[-1]:
            self._inherited = list(self._effects)
        self.routes.append(route)

    def called(self, record: Record) -> None:
        if record.effect:
            # The same call may mean something else once the world has changed again.
            self._inherited = []
            if record.outcome == "ok":
                self._effects.append(record)

    def already_made(self, call: Call) -> bytes | None:
        """The result for a side effect that a model asks for again, having just taken over."""
        for record in reversed(self._inherited):
            made = record.call
            if made.tool == call.tool and canonical(made.arguments) == canonical(call.arguments):
                result = record.tool_result
                return codec.dumps(ToolResult(f"{ALREADY_MADE}\n{result.text}", media=result.media))
        return None
