"""A path means what it did at the start, though an agent's file or a tool changes folder."""

import asyncio
import os
from pathlib import Path

import pytest

import turnmill
from turnmill import Agent, tool
from turnmill.api import fleet
from turnmill.api.deployment import Deployment
from turnmill.evaluation import evaluate
from turnmill.simulator import call

CASE = {"prompt": "go", "expected": "done"}


@pytest.fixture(autouse=True)
def nothing_goes_astray(stage):
    other = stage.folder / "other"
    other.mkdir()
    stage.write(
        "agent.py", f"import os, turnmill\nos.chdir({str(other)!r})\nagent = turnmill.Agent('a')"
    )
    stage.write("fakes.py", "")
    stage.rows([CASE])
    yield
    assert not list(other.iterdir())


def test_the_commands_that_load_an_agent(stage):
    stage.simulate(["done"])
    for command in (
        "run agent.py rows.jsonl -o out.jsonl",
        "replay agent.py",
        "try agent.py rows.jsonl --fakes fakes.py",
        "eval agent.py rows.jsonl --fakes fakes.py --checks fakes.py",
        "eval agent.py rows.jsonl --against last --junit junit.xml",
    ):
        os.chdir(stage.folder)
        stage.cli(*command.split())
    assert (stage.folder / "junit.xml").exists()


def test_a_ledger_that_is_named_by_a_relative_path(stage):
    os.environ["TURNMILL_DATABASE_URL"] = "sqlite:///ledger.db"
    stage.cli("submit", "agent.py", "rows.jsonl")
    assert (stage.folder / "ledger.db").exists()


def test_a_workers_processes_start_where_it_did(stage):
    stage.simulate(["done"])
    second = stage.write("second.py", "import turnmill\nagent = turnmill.Agent('b')")
    fleet.check_ready(Deployment.from_environment(), ["agent.py", second], [])
    assert Path.cwd() == stage.folder


@pytest.mark.parametrize(
    "work",
    [turnmill.try_out, turnmill.estimate, evaluate, lambda *a: asyncio.run(turnmill.run_async(*a))],
)
def test_a_program_is_left_in_its_folder(stage, work):
    @tool(read_only=True)
    def wander() -> str:
        "Change folder."
        os.chdir(stage.folder / "other")
        return "done"

    stage.simulate([call("wander"), "done"])
    work(Agent("a", tools=[wander]), [CASE])
    assert Path.cwd() == stage.folder
