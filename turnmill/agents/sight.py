"""What an agent can see of a row. A row has changed only if that has."""

import hashlib
import inspect
from collections.abc import Sequence
from typing import Any

from turnmill import codec
from turnmill.agents.member import AnyAgent
from turnmill.agents.moves import Opening
from turnmill.agents.prompts import BadRow, as_text
from turnmill.agents.teams.fan_out import FanOut
from turnmill.agents.teams.team import Team
from turnmill.codec import Json
from turnmill.rows import find_column
from turnmill.rows.number_formats import display


def cell_text(row: Json, name: str) -> str:
    """A column's value, the same whether a workbook or a CSV file held it."""
    column = find_column(row, name)
    value = None if column is None else row[column]
    return as_text(int(value) if isinstance(value, float) and value.is_integer() else value)


class Sight:
    """A template is judged by the values that it names, and a function by the text that it gives.

    So a release that renders a cell differently changes no row.
    """

    def __init__(self, agent: AnyAgent[Any]) -> None:
        members = [member for _, member in agent.walk()]
        self._agent, self._columns = agent, agent.columns
        self.renders = callable(agent.prompt.source)
        # Such a team's opening is the whole row, of which its members take their own columns.
        self._passes_row = isinstance(agent, Team) and agent.passes_on and not agent.needs_prompt
        self._whole = (
            any(tool.reads_row for member in members for tool in member.tools.values())
            or any(callable(member.prompt.source) for member in members[1:])
            or (self._passes_row and any(isinstance(m, FanOut) and m.merger for m in members))
        )
        self.opening_tells_all = not self._whole and {*self._columns} <= {*agent.prompt.fields}
        # Tells one prompt function from its edited self.
        self.source = _source_digest(agent.prompt.source) if self.renders else None

    @property
    def shape(self) -> str:
        """Two sights of the same shape see the same."""
        return codec.dumps([self._whole, self._columns, self.source]).decode()

    def of(self, row: Json, opening: Opening) -> bytes:
        names = sorted(row) if self._whole else self._columns
        text = opening.text if self.renders else opening.document
        return codec.dumps([names, _values(row, names), text, opening.attachments])

    def prompt(self, row: bytes, opening: bytes) -> bytes:
        """What stands for the row's prompt, when rows have no key."""
        by_columns = self._passes_row and self._columns
        return codec.dumps(_values(codec.loads(row), self._columns)) if by_columns else opening

    def reopened(self, row: Json, stored: Opening) -> Opening:
        """A stored row's opening, with the text that today's prompt function gives it."""
        try:
            text = self._agent.open(row).text if self.renders else stored.text
        except BadRow:
            text = ""
        return Opening(text, stored.history, stored.attachments, document=stored.document)


def is_reformatted(row: Json, then: Opening, now: Opening) -> bool:
    """Whether a sheet shows one of the same numbers otherwise, as $10 and then as €10.

    A format on one side alone is no change, since other files hold the same number without one.
    """
    return any(
        display(row[column], then.formats[column]) != display(row[column], code)
        for column, code in now.formats.items()
        if then.formats.get(column, code) != code and type(row[column]) in (int, float)
    )


def _values(row: Json, names: Sequence[str]) -> list[str]:
    return [cell_text(row, name) for name in names]


def _source_digest(function: Any) -> str:
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):  # It was typed at a prompt, or is a callable object.
        source = ""
    return hashlib.sha256(source.encode()).hexdigest()[:10]
