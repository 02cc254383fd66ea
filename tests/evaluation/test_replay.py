from pathlib import Path

import pytest

import turnmill
from turnmill.simulator import call


@pytest.fixture
def recorded(stage, shop, refunding):
    """The provider of a finished batch, whose second row calls no tool."""
    simulator = stage.simulate(lambda talk: refunding[talk.turn] if "7" in talk.prompt else "Hi.")
    stage.cli("run", "agent.py", stage.rows(["Refund 7.", "Hello."]), "-o", "out.jsonl")
    Path("refunded").unlink()
    return simulator


def test_unchanged_code_replays_with_no_call_no_key_and_no_effect(stage, recorded, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    assert "2 of 2 rows replay as recorded" in stage.cli("replay", "agent.py").out
    assert recorded.stats.calls == 4
    assert not Path("refunded").exists()
    assert [batch.name for batch in turnmill.list_batches()] == ["shop-rows"]


@pytest.mark.parametrize(
    ("changes", "step", "what", "now"),
    [
        ({'{"total": 40}': '{"total": 4000}'}, "1-1:1.0", "result of look_up", '{"total":4000}'),
        ({"[look_up, refund]": "[look_up]"}, "1-1:3.0", "step", "refuse refund"),
        ({"amount > 100": "amount > 1"}, "1-1:3.0", "arguments of refund", "need approval"),
        ({"amount: float": "amount: bytes"}, "1-1:3.0", "arguments of refund", "are refused"),
        ({"max_tokens=500": "max_iterations=1"}, "1-1:2.0", "step", "ask the model, saying"),
        (
            {'{"total": 40}': "1 / 0", "[look_up, refund]": "[look_up]"},
            "1-1:1.0",
            "result of look_up",
            "ZeroDivisionError",
        ),
    ],
)
def test_the_first_divergence_is_found(stage, shop, recorded, changes, step, what, now):
    shop(changes)
    [found] = stage.json("replay", "agent.py", expect=1)["divergences"]
    assert (found["row"], found["step"], found["what"]) == (1, step, what)
    assert found["now"].startswith(now)


def test_a_new_prompt_and_a_stricter_output_diverge(stage, shop, recorded):
    shop({"max_tokens=500": 'prompt="Customer: {prompt}"'})
    printed = stage.cli("replay", "agent.py", "shop-rows", "--limit", 1, expect=1).out
    assert "recorded: Refund 7.\n  now:      Customer: Refund 7." in printed
    assert "0 of 1 rows" in printed

    shop({"max_tokens=500": "output=int", "run a shop": "run a store"})
    replayed = stage.json("replay", "agent.py", expect=1)
    assert [each["what"] for each in replayed["divergences"]] == ["end", "end"]
    assert "the system prompt differs" in replayed["changes"]


def test_another_agents_batch_is_refused(stage, shop, recorded):
    shop({'"shop"': '"bakery"'})
    assert "was run by shop, not bakery" in stage.cli("replay", "agent.py", expect=2).err


def test_retry_redoes_the_rows_that_a_replay_found_to_diverge(stage, ledger):
    source = """
        from turnmill import Agent, tool

        @tool(read_only=True)
        async def price(item: str) -> int:
            "Look a price up."
            return {prices}[item]

        agent = Agent("till", tools=[price])
    """

    def script(said):
        return said.results[0].text if said.turn else call("price", item=said.prompt)

    simulator = stage.simulate(script)
    run = "run", "agent.py", stage.rows(["tea", "jam"]), "-o", "out.jsonl"
    stage.write("agent.py", source.format(prices={"tea": 1, "jam": 2}))
    stage.cli(*run)
    stage.write("agent.py", source.format(prices={"tea": 1, "jam": 200}))
    assert "turnmill replay" in stage.cli("retry", "till-rows", "--diverged").err
    assert "--diverged" in stage.cli("replay", "agent.py", expect=1).err
    stage.cli("replay", "agent.py", "--limit", 1)
    assert stage.json("retry", "till-rows", "--diverged")["rows"] == 1
    stage.cli(*run)
    assert ([row["output"] for row in stage.read()], simulator.stats.calls) == (["1", "200"], 6)
    assert stage.json("retry", "till-rows", "--diverged")["rows"] == 0
