import pytest

import turnmill
from tests.monitoring.scraping import Page
from turnmill import Agent, tool
from turnmill.api.deployment import Deployment
from turnmill.monitoring import ledger_metrics
from turnmill.simulator import Fault, call

AGENT = "from turnmill import Agent\nagent = Agent(name='echo')"


def scrape():
    return Page(ledger_metrics.render(Deployment.from_environment()).decode())


def test_a_scrape_creates_no_ledger(stage):
    assert scrape().total("workers") == 0
    assert not (stage.folder / ".turnmill").exists()


def test_a_batch_is_reported_as_its_status_has_it(stage, ledger):
    @tool(approval=True)
    def refund() -> str:
        """Refund an order."""
        return "refunded"

    turns = {"ask": call("refund"), "bad": Fault.invalid("No."), "good": "Done."}
    provider = stage.simulate(lambda conversation: turns[conversation.prompt])
    rows = ["good", "good", "good", "bad", "ask", "ask"]
    status = turnmill.run(Agent(name="desk", tools=[refund]), rows, budget=2).status()

    page = scrape()
    page.check()
    runs = {sample.labels["state"]: sample.value for sample in page.samples("batch_runs")}
    assert runs == status.rows
    assert (runs["succeeded"], runs["failed"], runs["waiting"]) == (3, 1, 2)
    assert page.labels("batch_state", "state") == {"waiting"}
    assert page.total("batch_held_calls") == page.total("batch_steps", state="approval") == 2
    assert page.total("batch_held_age_seconds") > 0
    assert page.total("batch_tokens", kind="output") == provider.stats.output_tokens
    assert page.total("batch_dollars", kind="billed") == pytest.approx(provider.stats.bill)
    assert page.total("batch_budget_used_ratio") == pytest.approx(provider.stats.bill / 2)
    assert page.total("startable_steps") == 0


def test_a_paused_batch_asks_for_no_workers(stage):
    stage.simulate("Done.")
    stage.cli("submit", stage.write("agent.py", AGENT), stage.rows(["hello"] * 40))
    assert scrape().total("startable_steps", agent="echo", queue="default") == 40
    stage.cli("pause", "echo-rows")
    assert scrape().total("startable_steps", agent="echo", queue="default") == 0


def test_batches_past_the_limit_lose_their_labels_but_still_ask_for_workers(stage, monkeypatch):
    monkeypatch.setattr(ledger_metrics, "MOST_OPEN", 2)
    monkeypatch.setattr(ledger_metrics, "MOST_ENDED", 1)
    stage.simulate("Done.")
    for name in "abcde":
        stage.cli("submit", stage.write("agent.py", AGENT), stage.rows(["hello"]), "--name", name)
    stage.cli("cancel", "a")
    stage.cli("cancel", "b")
    page = scrape()
    assert page.labels("batch_runs", "batch") == {"b", "d", "e"}
    assert page.total("startable_steps") == 3
