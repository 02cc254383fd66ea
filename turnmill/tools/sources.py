"""What a tool is made from, before its options are applied."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

from turnmill.codec import Json
from turnmill.tools import signatures
from turnmill.tools.arguments import Arguments
from turnmill.tools.docstrings import read_docstring
from turnmill.tools.options import ToolOptions, check_name
from turnmill.tools.signatures import Invoke


@dataclass(frozen=True)
class ToolSource:
    """`options` are those that it came with. An `unbound` one is a method with no instance yet."""

    function: Any
    name: str
    description: str
    arguments: Arguments
    invoke: Invoke = signatures.call_by_name
    options: ToolOptions = field(default_factory=ToolOptions)
    is_async: bool = False
    unbound: bool = False


def of_callable(function: Callable[..., Any], name: str | None, schema: Json | None) -> ToolSource:
    name = signatures.name_of(function) if name is None else name
    check_name("a tool", name)
    description, notes = read_docstring(signatures.docstring_of(function))
    unbound = signatures.needs_instance(function)
    # Any instance will do to read the parameters that follow it.
    shown = MethodType(getattr(function, "__func__", function), object()) if unbound else function
    invoke: Invoke = signatures.call_by_name
    if schema is None:
        arguments, invoke = signatures.from_signature(name, shown, notes)
    else:
        from turnmill.tools.json_schemas import from_schema

        arguments = from_schema(name, schema, fill_defaults=True)
    waits = signatures.is_async(shown)
    return ToolSource(
        function, name, description, arguments, invoke, is_async=waits, unbound=unbound
    )


def of_schema(
    function: Any,
    name: str,
    description: str,
    schema: Json,
    invoke: Invoke = signatures.call_by_name,
) -> ToolSource:
    """A function that stands for a service, which is passed only what the model sent."""
    from turnmill.tools.json_schemas import from_schema

    arguments = from_schema(name, schema, fill_defaults=False)
    waits = signatures.is_async(function)
    return ToolSource(function, name, description, arguments, invoke, is_async=waits)
