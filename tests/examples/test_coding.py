import contextlib
import shutil
import subprocess
import sys

import psutil

from tests.servers import until
from turnmill.simulator import Hold, call

EDITED = "Made 1 replacement in {}.py. "
OUTCOMES = [
    {"tests_pass": True, "summary": 2 * EDITED.format("slugs") + "Ran 3 tests."},
    {"tests_pass": True, "summary": EDITED.format("invoices") + "Ran 2 tests."},
]


def assert_mended(stage):
    stage.cli("export", "-o", "results.jsonl")
    assert [row["output"] for row in stage.read("results.jsonl")] == OUTCOMES
    stage.cli("export", "--files", "files")
    for row, name in enumerate(["slugs", "invoices"], 1):
        folder = stage.folder / "files" / str(row)
        assert {path.name for path in folder.iterdir()} == {f"{name}.py", f"test_{name}.py"}
        subprocess.run([sys.executable, "-m", "unittest", "-q"], cwd=folder, check=True)


def test_each_repository_is_edited_until_its_tests_pass(stage, example):
    stage.simulate(example.script)
    stage.cli("run", example.agent, example.rows, "-o", "out.jsonl")
    assert_mended(stage)


def test_the_files_follow_their_rows_when_a_worker_and_its_disk_are_lost(stage, example):
    stage.use_fleet()
    hold = Hold()

    async def script(conversation):
        turn = example.script(conversation)
        if conversation.turn == 2 and "slugs" in conversation.prompt:
            # The test run after the first edit waits, so that the kill finds a sandbox at work.
            turn[-1] = call("run_shell", command="sleep 55; python -m unittest")
        if conversation.turn == 2 and "invoices" in conversation.prompt:
            await hold
        return turn

    def start(name):
        disk = stage.folder / name
        shutil.copytree(example.folder, disk)
        (disk / "tmp").mkdir()
        with contextlib.chdir(disk):
            return stage.worker(TMPDIR=str(disk / "tmp"), HOME=str(disk))

    def sleeper(worker):
        for process in psutil.Process(worker.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name() == "sleep":
                    return process
        return None

    stage.simulate(script)
    stage.shorten_lease()
    first = start("first")
    stage.cli("submit", example.agent, example.rows)
    hold.wait_for(1, timeout=60)
    until(lambda: sleeper(first))
    second = start("second")
    # The second worker could not seed these rows again if it tried.
    shutil.rmtree(stage.folder / "second/repos")
    first.kill_all()
    shutil.rmtree(stage.folder / "first")
    hold.release()
    until(lambda: sleeper(second), timeout=100).terminate()
    stage.cli("wait")
    assert_mended(stage)
