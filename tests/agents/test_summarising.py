import re
import sqlite3
from contextlib import closing

import pytest

import turnmill
from turnmill import Agent, Model, tool
from turnmill.agents.definition import Definition
from turnmill.agents.summariser import INSTRUCTIONS
from turnmill.simulator import Fault, call

WINDOW = 4000
SMALL = Model("anthropic:claude-sonnet-5-6", context_window=WINDOW)


@tool(read_only=True)
async def page(n: int, size: int = 0) -> str:
    """Read a page."""
    # Sizes vary, so that summaries cut at every kind of place.
    return f"{'é ' * (size or n * 37 % 400)}page {n}."


def last_page(conversation):
    said = (m.text + " ".join(result.text for result in m.results) for m in conversation.messages)
    return max(map(int, re.findall(r"page (\d+)\.", " ".join(said))), default=0)


def reader(pages, size=0):
    def script(conversation):
        seen = last_page(conversation)
        if conversation.system == INSTRUCTIONS:
            return f"Read up to page {seen}."
        assert conversation.prompt.startswith("Read the book")
        if seen >= pages or not conversation.tools_allowed:
            return f"read {seen}"
        return [call("page", n=seen + 1, size=size)] * (1 + (seen % 7 == 3))

    return script


def agent(**options):
    return Agent("a", **{"model": SMALL, "tools": [page], "max_tokens": 500} | options)


def summaries(simulator):
    return [r for r in simulator.requests if INSTRUCTIONS in str(r.body).replace("\\'", "'")]


@pytest.mark.timeout(600)
def test_200_turns_stay_inside_a_small_window_and_storage_grows_linearly(stage):
    simulator = stage.simulate(reader(200), thinking=True, context_window=WINDOW)
    result = turnmill.run(agent(max_iterations=201), ["Read the book"]).result(1)
    assert (result.output, simulator.stats.invalid) == ("read 200", 0)
    assert len(summaries(simulator)) > 10
    assert result.model_calls == 201 + len(summaries(simulator))
    assert result.cost_usd == pytest.approx(simulator.stats.bill)

    with closing(sqlite3.connect(".turnmill/ledger.db")) as ledger:
        query = "SELECT length(result) FROM turnmill_records WHERE run_id = '1-1' ORDER BY turn"
        records = [size for (size,) in ledger.execute(query)]
        query = (
            "SELECT length(opening) FROM turnmill_runs WHERE opening NOT NULL ORDER BY started_at"
        )
        openings = [size for (size,) in ledger.execute(query)]
    for sizes in records, openings:
        half = len(sizes) // 2
        assert sum(sizes[-half:]) < 1.3 * sum(sizes[:half])


@pytest.mark.parametrize("name", ["openai:gpt-5", "openai-chat:gpt-5"])
def test_one_result_that_overflows_the_window_is_summarised_in_parts(stage, name):
    simulator = stage.simulate(reader(1, size=10_000), thinking=True, context_window=WINDOW)
    made = agent(
        model=Model(name, context_window=WINDOW),
        summarise=Model("anthropic:claude-haiku-5-5", context_window=WINDOW),
        tool_output_limit=100_000,
    )
    assert turnmill.run(made, ["Read the book"]).result(1).output == "read 1"
    assert simulator.stats.invalid == 0 and len(summaries(simulator)) > 1
    assert {request.model for request in summaries(simulator)} == {"claude-haiku-5-5"}


def test_limits_count_across_segments_and_a_retry_continues_in_the_last(stage):
    simulator = stage.simulate(reader(12, size=900), thinking=True, context_window=WINDOW)
    result = turnmill.run(agent(max_iterations=8), ["Read the book"]).result(1)
    assert (result.error.kind, result.output) == ("max_iterations", "read 8")
    assert summaries(simulator)

    batch = turnmill.run(agent(max_iterations=20), ["Read the book"])
    batch.retry()
    batch.wait()
    assert (batch.result(1).output, batch.result(1).tool_calls) == ("read 12", 14)

    spendthrift = agent(max_iterations=20, max_run_tokens=9000)
    result = turnmill.run(spendthrift, ["Read the book again"]).result(1)
    assert result.error.kind == "max_run_tokens"
    assert result.input_tokens + result.output_tokens < 9000 + WINDOW


def test_a_doubt_outlives_a_summary(stage):
    @tool
    def pay() -> str:
        """Pay."""
        raise TimeoutError("x" * 12_000)

    simulator = stage.simulate(lambda c: "notes" if c.system == INSTRUCTIONS else call("pay"))
    [held] = turnmill.run(agent(tools=[pay]), ["go"]).approvals()
    assert held.reason == "doubt" and summaries(simulator)


def test_long_earlier_messages_are_summarised_and_a_failed_summary_can_be_retried(stage):
    simulator = stage.simulate(Fault.invalid("No."), thinking=True, context_window=WINDOW)
    chat = [{"role": role, "content": "word " * 200} for role in ["user", "assistant"] * 10]
    chat[0]["content"] = "We are on page 9."
    batch = turnmill.run(agent(history="chat"), [{"prompt": "Read the book", "chat": chat}])
    assert batch.result(1).error.kind == "summary"

    simulator.script = reader(9)
    batch.retry()
    batch.wait()
    assert (batch.result(1).output, batch.result(1).tool_calls) == ("read 9", 0)


def test_the_summariser_is_no_part_of_an_agents_identity():
    plain = Definition.of(Agent("a"))
    assert len(plain.models) == 1
    for other in False, "openai:gpt-5-mini":
        changed = Definition.of(Agent("a", summarise=other))
        assert changed.queue == plain.queue and not list(changed.changes_since(plain))
    moved = Definition.of(Agent("a", model="openai:gpt-5"))
    assert list(moved.changes_since(plain)) == ["the model differs"]
