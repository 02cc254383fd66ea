"""Workers that are killed, frozen, wedged or merely slow."""

import signal
import time

import pytest

import turnmill
from tests.recovery import shop
from tests.servers import until
from turnmill.simulator import Hold
from turnmill.tools import ToolResult


def test_a_killed_workers_steps_continue_and_a_person_decides_its_side_effects(stage):
    stage.shorten_lease()
    stage.use_fleet()
    provider = stage.simulate(shop.script(thinking := Hold()))
    plans = ["refund:ok | think", "look:wait", "notify:wait", *["refund:wait"] * 3]
    batch = turnmill.submit(shop.agent, shop.rows(*plans))
    doomed = stage.worker(shop.FILE)
    thinking.wait_for(1)
    until(lambda: len(shop.started()) == 6)
    stage.worker(shop.FILE)

    doomed.kill_all()
    shop.let_go()
    status = batch.wait(timeout=30)
    assert (status.state, status.rows["succeeded"], status.held_calls) == ("waiting", 3, 3)
    assert status.possibly_lost_usd > 0
    assert len(shop.started("look")) == 2
    first, second = shop.started("notify")
    assert first["key"] == second["key"]
    assert len(shop.started("refund")) == 4

    rerun, supplied, rejected = sorted(batch.approvals(), key=lambda call: call.row)
    assert "may have gone through" in rerun.why
    assert "idempotent=True" in rerun.why
    stage.cli("approve", rerun.id)
    stage.cli("approve", supplied.id, "--result", "it went through")
    stage.cli("reject", rejected.id, "--reason", "Leave it.")
    batch.wait()
    *answers, refusal = shop.outputs(batch)
    assert answers == ["thought 1", "look done", "notify done", "refund done", "it went through"]
    assert "Leave it." in refusal
    assert len(shop.started("refund")) == 5
    assert provider.stats.calls == 2 * len(plans) + 1


def test_a_frozen_worker_that_wakes_overwrites_nothing_and_its_late_result_counts(stage):
    stage.shorten_lease()
    stage.use_postgres()
    stage.simulate(shop.script(first := Hold(), second := Hold()))
    rows = shop.rows("think", "refund:wait")
    stage.cli("submit", shop.FILE, stage.rows(rows))
    sleeper = stage.worker(shop.FILE)
    first.wait_for(1)
    until(shop.started)

    sleeper.signal_all(signal.SIGSTOP)
    batch = turnmill.submit(shop.agent, "rows.jsonl")
    second.wait_for(1)
    (held,) = batch.approvals()
    assert held.reason == "crash"
    first.release()
    shop.let_go()
    sleeper.signal_all(signal.SIGCONT)
    sleeper.wait_for("taken for dead")
    until(lambda: batch.result(2).status == "succeeded" and batch.status().workers == 2)
    assert batch.result(1).status == "running"
    assert batch.hold_status(held.id).state == "finished"

    second.release()
    batch.wait()
    assert shop.outputs(batch) == ["thought 1", "refund done"]
    assert len(shop.started()) == 1


def test_a_tool_that_outlasts_the_lease_or_blocks_the_loop_runs_once(stage):
    lease = stage.shorten_lease()
    stage.use_postgres()
    stage.simulate(shop.script())
    stage.cli("submit", shop.FILE, stage.rows(shop.rows("refund:wait block:wait")))
    stage.worker(shop.FILE)
    until(lambda: len(shop.started()) == 2)
    # This process is now a second worker, which would take over any step whose lease ran out.
    batch = turnmill.submit(shop.agent, "rows.jsonl")
    time.sleep(1.5 * lease)
    assert (batch.status().workers, batch.approvals()) == (2, [])
    shop.let_go()
    batch.wait()
    assert shop.outputs(batch) == ["refund done; block done"]
    assert len(shop.started()) == 2


def test_a_wedged_process_is_replaced_and_an_orphan_drains(stage):
    stage.simulate(shop.script(thinking := Hold()))
    stage.cli("submit", shop.FILE, stage.rows(shop.rows("block:wait | think")))
    batch, supervisor = turnmill.find(), stage.worker(shop.FILE, "--stall", 6)
    supervisor.wait_for("has been stuck")
    (call,) = until(batch.approvals)
    batch.approve(call.id, result="done")
    thinking.wait_for(1)

    supervisor.kill()
    supervisor.wait()
    until(lambda: "is finishing" in supervisor.output)
    thinking.release()
    batch.wait()
    assert shop.outputs(batch) == ["thought 0"]
    until(lambda: batch.status().workers == 0)


@pytest.mark.timeout(300)
def test_a_step_that_keeps_killing_its_worker_fails_alone(stage):
    stage.shorten_lease()
    stage.use_postgres()
    stage.simulate(shop.script())
    rows = shop.rows("look:die", *["look:wait notify:wait | look:ok"] * 10)
    stage.cli("submit", shop.FILE, stage.rows(rows))
    stage.worker(shop.FILE, ready=False)
    batch = turnmill.find()

    def deaths():
        return [call["how"] for call in shop.started()].count("die")

    # Its neighbours are in flight for both of the crashes that it may share with them.
    until(lambda: deaths() == 2, timeout=120)
    shop.let_go()
    assert batch.wait().rows["succeeded"] == 10
    assert batch.result(1).error.kind == "crashed"
    assert deaths() == 4


def test_a_task_that_dies_under_a_healthy_worker_is_recovered(stage):
    stage.simulate(shop.script())

    @turnmill.tool
    def unwritable(how: str) -> ToolResult:
        """Give a result that no ledger can store."""
        return ToolResult(object())

    batch = turnmill.run(shop.agent_with(unwritable), shop.rows("unwritable:ok", "refund:ok"))
    assert [(call.row, call.reason) for call in batch.approvals()] == [(1, "crash")]
    assert batch.result(2).status == "succeeded"


def test_a_call_that_outlasts_the_grace_period_counts_as_crashed(stage, monkeypatch):
    monkeypatch.setattr("turnmill.workers.embedded.GRACE", 0.2)
    stage.simulate(shop.script())
    batch = turnmill.submit(shop.agent, shop.rows("refund:wait"))
    until(shop.started)
    batch.stop()
    assert [call.reason for call in batch.approvals()] == ["crash"]
