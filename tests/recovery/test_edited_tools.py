"""A tool's declaration changes while its calls are queued or under way."""

import pytest

import turnmill
from tests.recovery import shop
from tests.servers import until
from turnmill import Agent
from turnmill.api.batch import Batch

RUN = "run", "agent.py", "rows.jsonl", "-o", "out.jsonl"
AGENT = """
from tests.recovery.shop import make
from turnmill import Agent

agent = Agent("shop", tools=[make("refund", **{options})])
"""


def agent(**options):
    return Agent("shop", tools=[shop.make("refund", **options)])


@pytest.mark.parametrize(
    ("killed", "then"), [({}, {"read_only": True}), ({"idempotent": True}, {})], ids=str
)
def test_a_call_is_repeated_only_if_the_code_that_began_it_and_todays_both_allow(
    stage, request, killed, then
):
    stage.simulate(shop.script())
    stage.rows(shop.rows("refund:wait"))
    queued = turnmill.run(agent(read_only=True, approval=True), "rows.jsonl")
    turnmill.find().approve(queued.approvals()[0].id)
    stage.write("agent.py", AGENT.format(options=killed))
    process = stage.spawn(*RUN, PYTHONPATH=str(request.config.rootpath))
    until(shop.started)
    process.kill_all()
    shop.let_go()
    batch = turnmill.run(agent(**then), "rows.jsonl")
    assert [held.reason for held in batch.approvals()] == ["crash"]
    assert len(shop.started()) == 1
    batch.approve(batch.approvals()[0].id)
    assert batch.wait().state == "finished"


def test_a_call_that_waits_for_a_queue_which_its_tool_has_left_still_runs(stage):
    stage.simulate(shop.script())
    batch = turnmill.run(agent(queue="gpu", approval=True), shop.rows("refund:ok"))
    edited = Batch(batch.deployment, batch.id, batch.name, agent())
    edited.approve(batch.approvals()[0].id)
    assert edited.wait(timeout=30).state == "finished"
