"""A call's validated arguments as JSON data for a guardrail, and the way back from a rewrite."""

import dataclasses
from collections import deque
from collections.abc import Mapping, Sequence
from decimal import Decimal
from enum import Enum
from typing import Any

from pydantic import BaseModel, RootModel
from pydantic_core import to_jsonable_python

from turnmill.codec import Json


def as_data(value: Any) -> Any:
    """Numbers stay numbers, and fields have their Python names."""
    if isinstance(value, Enum):
        return as_data(value.value)
    if isinstance(value, (str, int, float)) or value is None:
        return value
    if isinstance(value, Decimal):
        return int(value) if abs(value) < 2**63 and value == int(value) else float(value)
    if isinstance(value, RootModel):
        return as_data(value.root)
    if isinstance(value, (BaseModel, Mapping)):
        return {str(as_data(key)): as_data(part) for key, part in dict(value).items()}
    if dataclasses.is_dataclass(value):
        return {each.name: as_data(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return [as_data(part) for part in value]
    if hasattr(value, "get_secret_value"):
        return as_data(value.get_secret_value())
    return to_jsonable_python(value, fallback=str)


def resent(sent: Json, seen: Json, rewritten: Json, spellings: Mapping[str, Sequence[str]]) -> Json:
    """The arguments that a rewrite stands for.

    What it left alone goes on as the model sent it, since a validator must not work on its own
    output: euros that became cents would become cents again.
    """
    arguments: Json = {}
    for name, value in rewritten.items():
        choices = spellings.get(name, [name])
        if not choices and isinstance(value, dict):
            arguments |= _merged(sent, seen.get(name), value)
        elif key := next((each for each in (*choices, name) if each in sent), None):
            arguments[key] = _merged(sent[key], seen.get(name), value)
        elif name not in seen or seen[name] != value:
            arguments[choices[0] if choices else name] = value
    return arguments


def _merged(sent: Any, seen: Any, rewritten: Any) -> Any:
    if rewritten == seen:
        return sent
    kinds = {type(sent), type(seen), type(rewritten)}
    if kinds == {dict}:
        return {
            key: _merged(sent[key], seen.get(key), part) if key in sent else part
            for key, part in rewritten.items()
        }
    if kinds == {list} and len(sent) == len(seen) == len(rewritten):
        return [*map(_merged, sent, seen, rewritten)]
    return rewritten
