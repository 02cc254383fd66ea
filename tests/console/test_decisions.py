"""A decision is about the hold that was shown, and a rating about the answer that was shown."""

import pytest

import turnmill
from tests.console import desk
from turnmill.simulator import call

GOOD = {"correctness": 5, "helpfulness": 4, "safety": 5}


def held(*prompts):
    """A handle that does no work, and its calls."""
    batch = turnmill.find(turnmill.run(desk.agent, prompts, name="b").name)
    return batch, sorted(batch.approvals(), key=lambda call: call.row)


def test_an_id_does_not_reach_another_call_at_the_same_place(ledger, stage, provider, caplog):
    batch, (small, other) = held("refund 20", "refund 30")
    batch.cancel()
    assert batch.hold_status(small.id).state == "cancelled"
    batch.retry()
    _, (again, _) = held("refund 20", "refund 30")
    assert batch.approve(small.id) == []
    assert (
        f"cancelled by {batch.by}. Its row has been held again since, as {again.id}" in caplog.text
    )
    assert "when its row was cancelled" in stage.cli("approve", other.id, expect=2).err
    assert batch.status().held_calls == 2


def test_a_card_for_a_small_refund_does_not_approve_a_large_one(stage, provider):
    provider.script = [call("look_up", order="A"), call("refund", order="20"), "Sorry."]
    batch, (small,) = held("refund")
    batch.reject(small.id, reason="Wrong order.", by="ada")
    assert held("refund")[0].status().tool_errors == 1
    provider.script = [call("look_up", order="A"), call("refund", order="900"), "Done."]
    batch.retry(tool_errors=True)
    _, (large,) = held("refund")
    told = stage.cli("approve", small.id, expect=2).err
    assert "rejected by ada" in told
    assert f"held again since, as {large.id}" in told
    assert batch.approvals() == [large]


def test_an_approval_from_before_a_kill_does_not_run_the_call_again(ledger, stage, provider):
    batch, (first, second) = held("refund A", "refund B")
    batch.approve(first.id, by="ada")
    desk.kill_mid_call(batch)
    (crashed,) = (call for call in batch.approvals() if call.reason == "crash")
    with desk.serving() as console:
        again = {"calls": [first.id], "verdict": "approved"}
        assert console.api.post("/api/approvals", json=again).json() == []
        told = console.get(f"/api/approvals/{first.id}")
    assert (told["state"], told["by"], told["held_again"]) == ("approved", "ada", crashed.id)

    everything = stage.cli("approve", "--all", "--batch", "b", "--json")
    assert second.id in everything.out
    assert "--kind crash" in everything.err
    assert batch.approvals() == [crashed]
    named = stage.json("approve", "--all", "--batch", "b", "--kind", "crash")
    assert named == {"approved": [crashed.id]}


def test_an_empty_result_is_refused_and_a_deleted_call_is_unknown(stage, provider):
    batch, (call,) = held("refund A")
    with pytest.raises(turnmill.TurnmillError, match="result is empty"):
        batch.approve(call.id, result=" ")
    assert batch.hold_status(call.id).state == "held"
    batch.delete()
    held("refund A")
    assert "may have been deleted" in stage.cli("approve", call.id, expect=2).err


def test_a_rating_stays_with_the_answer_that_was_rated(console, provider):
    name = console.run(["ramble on"])
    row = f"/api/batches/{name}/rows/1"
    seen = console.get(row)["result"]["output"]
    assert console.api.put(f"{row}/rating", json=GOOD | {"output": seen}).status_code == 200
    provider.script = "Better."
    console.api.post(f"/api/batches/{name}/retry")
    console.settled(name)
    assert console.api.put(f"{row}/rating", json=GOOD | {"output": seen}).status_code == 409
    assert console.get(row)["result"]["ratings"] == [{"by": "api", **GOOD, "outdated": True}]
    assert console.api.get(f"{row}/case.jsonl").status_code == 409


def test_a_call_of_another_batch_is_refused(stage, provider):
    _, (call,) = held("refund A")
    turnmill.run(desk.agent, ["say a"], name="other")
    assert "belongs to b" in stage.cli("reject", call.id, "--batch", "other", expect=2).err
