"""`try` and `diff`."""

import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

import turnmill
from turnmill import Agent
from turnmill.api.trials import draw
from turnmill.errors import InputError
from turnmill.rows import Row
from turnmill.simulator import Fault, call

AGENT = '''
from pathlib import Path
from turnmill import Agent, tool

@tool(approval=lambda amount: amount > 100)
def refund(order: str, amount: int) -> str:
    """Refund an order."""
    with Path("refunds").open("a") as log:
        log.write("x")
    return "paid"

agent = Agent("desk", system="{system}", prompt="{{id}}", tools=[refund], key="id")
'''
TICKETS = [{"id": str(n), "exported": "Monday"} for n in range(40)]


def desk(conversation):
    if not conversation.turn:
        amount = 900 if conversation.system == "generous" else 20
        return call("refund", order=conversation.prompt, amount=amount)
    return f"{conversation.system} {conversation.results[0].text}"


def test_a_try_does_nothing_and_the_next_one_shows_what_an_edit_changed(stage):
    simulator = stage.simulate(desk)
    stage.write("agent.py", AGENT.format(system="mean"))
    first = stage.json("try", "agent.py", stage.rows(TICKETS), "--sample", 3)
    ids = [row["result"]["input"]["id"] for row in first["rows"]]
    assert [row["calls"] for row in first["rows"]] == [
        [{"tool": "refund", "arguments": {"order": id, "amount": 20}, "needs_approval": False}]
        for id in ids
    ]
    assert (first["input_rows"], first["since"]) == (40, None)
    assert first["cost_usd"] == pytest.approx(simulator.stats.bill)

    stage.write("agent.py", AGENT.format(system="generous"))
    stage.rows(row | {"exported": "Tuesday"} for row in reversed(TICKETS))
    second = stage.spawn("try", "agent.py", "rows.jsonl", "--sample", 3, COLUMNS="200")
    assert second.wait() == 0, second.output
    for id in ids:
        assert f'refund {{"order": "{id}", "amount": 900}}, once approved' in second.output
    for words in "Before    mean Done.", "system prompt differs", "0 the same, 3 changed":
        assert words in second.output
    assert not Path("refunds").exists()


def test_a_real_run_keeps_nothing_of_a_try_nor_a_try_of_a_real_run(stage):
    stage.simulate(desk)
    stage.write("agent.py", AGENT.format(system="mean"))
    rows = stage.rows(TICKETS[:3])
    tried = stage.json("try", "agent.py", rows)
    stage.cli("run", "agent.py", rows, "-o", "out.jsonl")
    assert {(row["output"], row["version"]) for row in stage.read()} == {
        ("mean paid", tried["version"])
    }
    assert {row["result"]["output"] for row in stage.json("try", "agent.py", rows)["rows"]} == {
        "mean Done."
    }
    assert Path("refunds").read_text() == "xxx"
    assert stage.json("status")["name"] == "desk-rows"
    assert "ticket" in stage.cli("try", "agent.py", rows, "--key", "ticket", expect=2).err
    assert "not a try" in stage.cli("try", "agent.py", rows, "--name", "desk-rows", expect=2).err
    stage.cli("run", "agent.py", rows, "-o", "o.jsonl", "--name", tried["batch"], expect=2)


def test_a_real_tool_is_never_approved_by_a_try(stage):
    stage.simulate(desk)
    stage.write("agent.py", AGENT.format(system="generous"))
    tried = stage.json("try", "agent.py", stage.rows(TICKETS[:1]), "--real", "refund")
    assert "rejected" in tried["rows"][0]["result"]["output"]
    assert not Path("refunds").exists()


@given(st.sets(st.integers(0, 99), min_size=1), st.integers(1, 20), st.randoms())
def test_a_sample_holds_when_rows_move_or_others_go(ids, size, dice):
    rows = [Row({"id": id, "noise": dice.random()}, "") for id in ids]
    sample, total = draw(rows, size, 0, ["id"])
    assert (len(sample), total) == (min(size, len(ids)), len(ids))
    others = [row for row in rows if row in sample or dice.random() < 0.5]
    dice.shuffle(others)
    again = draw([Row({"id": row.data["id"]}, "") for row in others], size, 0, ["id"])[0]
    assert {row.data["id"] for row in again} == {row.data["id"] for row in sample}


class Route(BaseModel):
    team: str
    number: int


def sorter(conversation):
    number, later = int(conversation.prompt), conversation.system.startswith("later")
    if number == (1 if later else 2):
        return Fault.invalid()
    return {"team": "sales" if later and number % 10 == 0 else "billing", "number": number}


def test_two_batches_are_compared_by_key_or_else_by_content(stage, ledger):
    stage.simulate(sorter)
    monday = [{"id": n, "day": "Monday"} for n in range(30)]
    tuesday = [{"ID": str(n), "day": "Tuesday"} for n in range(1, 33)]
    random.Random(1).shuffle(tuesday)
    for name, rows in ("earlier", monday), ("later", tuesday):
        turnmill.run(Agent(name, system=name, prompt="{id}", output=Route), rows, name=name)

    found = turnmill.diff("earlier", "later", key="id", limit=None)
    assert (found.same, found.changed, found.fixed, found.broken) == (25, 2, 1, 1)
    assert (found.only_before, found.only_after) == (1, 3)
    assert found.agent_changes == ["the system prompt differs"]
    assert sorted(int(row.key["id"]) for row in found.rows) == [1, 2, 10, 20]
    said = stage.cli("diff", "earlier", "later", "--key", "id", "--limit", 1).out
    assert "2 billing -> sales" in said and "3 more differ" in said
    assert "--key" in stage.cli("diff", "earlier", "later").out
    with pytest.raises(InputError, match="do not both have the column 'ticket'"):
        turnmill.diff("earlier", "later", key="ticket")


def test_rows_that_look_alike_are_paired_one_to_one(stage):
    stage.simulate("Same.")
    turnmill.run(Agent("a"), ["x", "x", "y", "x"], name="one")
    found = turnmill.diff("one", turnmill.run(Agent("a"), ["y", "x", "y", "x"], name="two"))
    assert (found.same, found.only_before, found.only_after) == (3, 1, 1)
