import csv
import os
from importlib.metadata import version
from pathlib import Path

import turnmill
from tests.servers import free_port
from turnmill.api.deployment import Deployment
from turnmill.demo import batch as demo_batch
from turnmill.simulator import call


def test_the_demo_needs_nothing_and_ignores_the_users_settings(stage, monkeypatch):
    monkeypatch.setattr(demo_batch, "_LATENCY", (0, 0))
    real = stage.simulate("The user's own provider.")
    nowhere = f"127.0.0.1:{free_port()}"
    stage.write(".env", f"TURNMILL_BROKER_URL=redis://{nowhere}")
    os.environ.update(TURNMILL_DATABASE_URL=f"postgresql://{nowhere}", http_proxy=real.url)
    for _ in range(2):
        printed = stage.cli("demo").err
    assert "simulated" in printed and "300 succeeded" in printed
    assert printed.endswith("Next: TURNMILL_DATABASE_URL= turnmill show 1 --batch turnmill-demo\n")
    assert real.stats.calls == 0

    [batch] = turnmill.list_batches(Deployment.local())
    figures = [result.output["figure"] for result in batch.results()]
    assert figures[0] == round(120 * 47.15 / 0.92, 2)
    assert figures.count(None) == batch.status().tool_errors == 3
    os.environ["TURNMILL_DATABASE_URL"] = ""
    assert "convert_currency" in stage.cli("show", 1, "--batch", "turnmill-demo").out


def test_init_writes_an_agent_that_runs(stage, obey):
    def script(conversation):
        if conversation.turn == 0:
            return call("look_up_order", order_id="A-1002")
        return {"category": "shipping", "reply": conversation.results[0].text}

    stage.simulate(script)
    obey(stage.cli("init"))
    with Path("answers.csv").open(encoding="utf-8-sig") as file:
        answers = list(csv.DictReader(file))
    assert [row["id"] for row in answers] == ["001", "002", "003", "004", "005"]
    assert "delivered" in answers[0]["reply"]


def test_init_replaces_nothing(stage):
    stage.write("tickets.csv", "mine")
    assert "tickets.csv" in stage.cli("init", expect=2).err
    assert [(p.name, p.read_text()) for p in Path().iterdir()] == [("tickets.csv", "mine")]
    assert "cd 'my agent' && " in stage.cli("init", "my agent").err


def test_the_version_is_printed(stage):
    assert stage.cli("--version").out == f"turnmill {version('turnmill')}\n"


def test_the_shell_completes_commands_and_batches(stage, run):
    def complete(line):
        os.environ.update(COMP_WORDS=line, COMP_CWORD=str(line.count(" ")))
        return stage.cli().out.split()

    stage.rows("a")
    run()
    os.environ["_TURNMILL_COMPLETE"] = "complete_bash"
    assert complete("turnmill stat") == ["status"]
    assert complete("turnmill pause sh") == ["shop-rows"]
