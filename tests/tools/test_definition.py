import enum
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from turnmill.errors import DefinitionError
from turnmill.tools import ServerTool, Tool, ToolContext, ToolError, files, flatten, tool


class Speed(enum.Enum):
    slow = "slow"
    fast = "fast"


class Line(BaseModel):
    price: float


@dataclass
class Fee:
    price: float


@tool(approval=lambda amount, speed: amount > 100 or speed is Speed.fast)
def refund(
    context: ToolContext,
    amount: float,
    currency: Literal["EUR", "USD"] = "EUR",
    speed: Speed = Speed.slow,
) -> str:
    """Refund an order.

    Args:
        amount: How much to pay back.
    """
    return f"{amount} {currency}"


def test_the_schema_comes_from_hints_and_docstring():
    schema = refund.schema
    assert refund.description == "Refund an order."
    assert schema["required"] == ["amount"]
    assert schema["additionalProperties"] is False
    assert [*schema["properties"]] == ["amount", "currency", "speed"]
    assert schema["properties"]["amount"]["description"] == "How much to pay back."
    assert schema["properties"]["currency"]["enum"] == ["EUR", "USD"]
    assert not jsonschema.Draft202012Validator(schema).is_valid({"amount": 1, "speed": "warp"})


def test_a_tool_is_still_a_function():
    assert refund(None, 5, currency="USD") == "5 USD"


def test_any_name_and_a_field_default_work_as_arguments():
    @tool(description="Odd names.")
    def odd(schema: str, _id: int, model_config: int = Field(3, gt=0)): ...

    assert odd.bind({"schema": "s", "_id": 1}) == {"schema": "s", "_id": 1, "model_config": 3}
    with pytest.raises(ToolError, match="greater than 0"):
        odd.bind({"schema": "s", "_id": 1, "model_config": 0})


def untyped(order): ...
def starred(*orders: str): ...
def keywords(**orders: str): ...
def opaque(order: subprocess.Popen): ...
def unresolved(order: "Missing"): ...  # noqa: F821
def fine(order: str): ...
def generator(order: str):
    yield order


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (fine, {"description": None}, "no description"),
        (untyped, {}, "order of tool untyped has no type"),
        (starred, {}, r"\*orders"),
        (keywords, {}, r"\*\*orders"),
        (opaque, {}, "JSON cannot carry"),
        (unresolved, {}, "Missing"),
        (generator, {}, "generator"),
        (fine, {"name": "look up"}, "cannot be the name"),
        (fine, {"name": "x\n"}, "cannot be the name"),
        (fine, {"approval": lambda amount: True}, "takes `amount`"),
        (fine, {"approval": "yes"}, "approval="),
        (fine, {"timeout": 0}, "above 0"),
        (fine, {"timeout": float("nan")}, "above 0"),
        (fine, {"concurrency": 1.5}, "whole number"),
        (fine, {"queue": "a b"}, "queue"),
        (fine, {"readonly": True}, "unknown option readonly"),
    ],
)
def test_a_tool_that_cannot_work_is_refused_when_defined(function, options, message):
    with pytest.raises(DefinitionError, match=message):
        tool(**{"description": "Does it.", **options})(function)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "amount: Field required"),
        ({"amount": "lots"}, "amount: Input should be a valid number"),
        ({"amount": 1, "currency": "GBP"}, "'EUR' or 'USD'"),
        ({"amount": 1, "context": {}}, "context: Extra inputs"),
        ('{"amount": 1', "not a valid JSON object"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(ToolError, match=message):
        refund.bind(arguments)


@pytest.mark.parametrize("number", [float("nan"), float("-inf"), "nan", "Infinity", "1e999"])
@pytest.mark.parametrize("name", ["plain", "lines", "fee", "prices"])
def test_numbers_that_are_not_finite_never_reach_a_rule(name, number):
    @tool(description="Pay.")
    def pay(
        plain: float = 0,
        lines: tuple[Line, ...] = (),
        fee: Fee | None = None,
        prices: dict[str, float] | None = None,
    ): ...

    value = {"plain": number, "lines": [{"price": number}]}.get(name, {"price": number})
    with pytest.raises(ToolError, match="finite"):
        pay.bind({name: value})


def test_a_huge_decimal_is_finite_and_deep_nesting_is_refused():
    @tool(description="Keep.")
    def keep(value: Any = None, price: Decimal = Decimal(0)): ...

    assert keep.bind({"price": "1e999"})["price"] == Decimal("1e999")
    nested = []
    for _ in range(5000):
        nested = [nested]
    with pytest.raises(ToolError, match="nested"):
        keep.bind({"value": nested})


def test_a_rule_sees_validated_values_and_defaults():
    assert refund.needs_approval(refund.bind({"amount": "101"}))
    assert refund.needs_approval(refund.bind({"amount": 1, "speed": "fast"}))
    assert not refund.needs_approval(refund.bind({"amount": 100}))


async def test_a_tool_can_be_made_from_a_schema(call):
    async def add(**arguments):
        return arguments["a"] + arguments["b"]

    properties = {"a": {"type": "number"}, "b": {"type": "number", "default": 2}}
    made = Tool(add, description="Add.", schema={"properties": properties, "required": ["a"]})
    assert (await call(made, a=1)).text == "3"
    assert "a: 'x' is not of type 'number'" in (await call(made, a="x")).text
    assert "finite" in (await call(made, a=float("nan"))).text


def test_flatten_keeps_order_and_refuses_mistakes():
    server = ServerTool({"type": "t", "name": "search"})
    assert flatten([[refund], (server,)]) == [refund, server]
    for items, message in [
        ([refund, [refund]], "Two tools are named refund"),
        ([fine], "Put @tool"),
        ([Fee], "is a class"),
        ([files], r"files\(\)"),
        (["refund"], "not a tool"),
    ]:
        with pytest.raises(DefinitionError, match=message):
            flatten(items)


def test_importing_the_package_loads_no_heavy_library():
    code = "import sys, turnmill.tools; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"aiohttp", "sqlalchemy", "jsonschema", "mcp", "playwright", "cloudpickle"}
