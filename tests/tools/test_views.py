import json
from decimal import Decimal
from typing import Annotated

from pydantic import AfterValidator, Field

from turnmill import Agent, tool
from turnmill.guardrails import Block, Rewrite, guardrail
from turnmill.testing import call


@tool(read_only=True)
def pay(
    amount: Annotated[Decimal, Field(alias="amountEur"), AfterValidator(lambda euros: euros * 100)],
    to: list[str],
    note: Annotated[str, Field(alias="memo")] = "none",
) -> list:
    """Pay."""
    return [int(amount), to, note]


def test_a_guardrail_sees_what_the_function_gets_and_a_rewrite_is_validated_once(agent_bench):
    seen = []

    @guardrail(on="call")
    def policy(value):
        seen.append(value.copy())
        if value["amount"] > 10_000:
            return Block("Too much.")
        value["note"] = "checked"
        return Rewrite(value)

    script = [call("pay", amountEur="500", to=["a"]), call("pay", amountEur=2, to='["b"]'), "Done."]
    agent_bench.run(Agent("a", tools=[pay], guardrails=[policy]), "Go", script)
    assert seen == [
        {"amount": 50_000, "to": ["a"], "note": "none"},
        {"amount": 200, "to": ["b"], "note": "none"},
    ]
    assert "Too much." in agent_bench.requests[1].results[0].text
    assert json.loads(agent_bench.requests[2].results[0].text) == [200, ["b"], "checked"]
