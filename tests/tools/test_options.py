import pytest

from turnmill import Agent
from turnmill.errors import DefinitionError
from turnmill.guardrails import guardrail
from turnmill.providers import ToolCall
from turnmill.tools import Tool, ToolContext, files, http, python


def look(context: ToolContext) -> dict:
    """Show the row."""
    return context.row


def test_only_a_tool_that_is_safe_to_repeat_has_retries():
    assert Tool(look).retries == 0
    assert Tool(look, read_only=True).retries == Tool(look, idempotent=True).retries == 2
    assert Tool(look, read_only=True, retries=0).retries == 0
    for options in [{"retries": 1}, {"read_only": True, "retries": -1}]:
        with pytest.raises(DefinitionError, match="retries"):
            Tool(look, **options)


def test_a_tools_own_output_limit_wins_over_the_agents():
    tools = [Tool(look), Tool(look, name="long", output_limit=900)]
    agent = Agent("a", tools=tools, tool_output_limit=50)
    assert [agent.call_for(ToolCall("1", each.name, {})).limit for each in tools] == [50, 900]


async def test_a_tool_that_says_it_does_not_read_the_row_cannot(call):
    call.values = {"id": 1}
    assert (await call(Tool(look))).text == '{"id":1}'
    assert (await call(Tool(look, reads_row=False))).text == "{}"


def test_only_the_users_code_reads_the_row():
    assert not any(each.reads_row for each in [*files(seed={}), *http(), *python()])
    assert all(each.reads_row for each in files(seed=lambda row: {}))
    for check, reads in [(lambda text: None, False), (lambda text, row: None, True)]:
        [made] = guardrail(on="input", name="check")(check).tools.values()
        assert (made.internal, made.reads_row) == (True, reads)
