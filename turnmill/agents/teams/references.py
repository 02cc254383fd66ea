"""JSON data whose texts are templates, such as {"amount": "{order.total}"}."""

from collections.abc import Iterator
from typing import Any

from turnmill import codec
from turnmill.agents.prompts import BadRow, Prompt
from turnmill.codec import Json
from turnmill.errors import DefinitionError
from turnmill.rows.columns import spellings


class Template:
    """A text that is only one field stands for that field's value, whatever its type."""

    def __init__(self, data: Any, owner: str) -> None:
        try:
            self.data = codec.loads(codec.dumps(data))
        except TypeError as error:
            raise DefinitionError(f"The arguments of {owner} must be JSON data: {error}.") from None
        self._prompts = {text: Prompt(text, owner) for text in _texts(self.data)}
        fields = (field for prompt in self._prompts.values() for field in _paths(prompt))
        # The steps and columns that it refers to.
        self.names = list(dict.fromkeys(field.partition(".")[0] for field in fields))

    def fill(self, scope: Json) -> Any:
        """Raises BadRow."""
        return self._fill(self.data, scope)

    def _fill(self, data: Any, scope: Json) -> Any:
        if isinstance(data, dict):
            return {key: self._fill(part, scope) for key, part in data.items()}
        if isinstance(data, list):
            return [self._fill(part, scope) for part in data]
        if not isinstance(data, str):
            return data
        prompt = self._prompts[data]
        values = {field: _follow(field, scope) for field in _paths(prompt)}
        whole = len(values) == 1 and data[1:-1] in values
        return values[data[1:-1]] if whole else prompt.fill(values)


def _paths(prompt: Prompt) -> list[str]:
    """A reference ends where a format begins."""
    return [spellings(field)[-1] for field in prompt.fields]


def _texts(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list):
        for part in data.values() if isinstance(data, dict) else data:
            yield from _texts(part)


def _follow(field: str, scope: Json) -> Any:
    value: Any = scope
    for key in field.split("."):
        try:
            # A stage's typed output, and a table's cell, arrive as JSON text.
            value = codec.loads(value.encode()) if isinstance(value, str) else value
            value = value[int(key)] if isinstance(value, list) else value[key]
        except (LookupError, TypeError, ValueError, RecursionError):
            raise BadRow(f"The plan refers to {{{field}}}, but there is no {key!r}.") from None
    return value
