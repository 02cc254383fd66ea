import os
from pathlib import Path

import pytest

from tests.servers import free_port

MISTAKES = {
    "ANTHROPIC_API_KEY is not set": lambda stage: os.environ.pop("ANTHROPIC_API_KEY"),
    "Did you mean 'promt'": lambda stage: stage.rows([{"promt": "a"}]),
    'agent.py", line 2': lambda stage: stage.write("agent.py", "x = 0\n1 / x"),
    "SyntaxError": lambda stage: stage.write("agent.py", "agent = ("),
    "has no agent called": lambda stage: stage.write("agent.py", ""),
    "rows.jsonl: no such file": lambda stage: Path("rows.jsonl").unlink(),
    "out.jsonl is a folder": lambda stage: Path("out.jsonl").mkdir(),
    ".env is not UTF-8": lambda stage: Path(".env").write_text("A=b", encoding="utf-16"),
    "Cannot use the ledger 127.0.0.1": lambda stage: os.environ.update(
        TURNMILL_DATABASE_URL=f"postgresql://me:hunter2@127.0.0.1:{free_port()}/db"
    ),
    "broker": lambda stage: os.environ.update(
        TURNMILL_BROKER_URL=f"redis://:hunter2@127.0.0.1:{free_port()}"
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_one_message_before_any_spend(stage, shop, run, message):
    stage.rows("a")
    MISTAKES[message](stage)
    printed = run(expect=2)
    assert printed.err.startswith("Error: ") and message in printed.err
    assert not any(word in printed.err for word in ("Traceback", "site-packages", "hunter2"))
    assert (printed.out, shop.stats.calls) == ("", 0)


def test_a_mistake_in_a_later_command_is_explained(stage, run):
    assert "There are no batches here" in stage.cli("status", expect=2).err
    assert not Path(".turnmill").exists()
    stage.rows("a")
    run()
    for command, message in {
        "status nope": "The newest: shop-rows",
        "show 2": "has rows 1 to 1",
        "pause": "Missing argument",
        "export": "Say where to write",
        "export -o out.doc": "the extension chooses",
        "export -o out.csv --transcripts": "JSON Lines",
        "export -o missing/out.csv": "there is no folder",
        "export --files .": "is not empty",
        "export --files agent.py": "cannot be written",
        "resume shop-rows --budget nan": "above 0",
        "approve": "Give either ids",
        "approve --all": "Give either ids",
        "approve 7": "is not the id of a held call",
        "approve 0123456789abcdef": "No call has this id",
        "init agent.py": "cannot be written",
    }.items():
        assert message in stage.cli(*command.split(), expect=2).err


def test_a_submit_is_all_or_nothing(stage, ledger, run):
    def submit_with_a_bad_last_line():
        stage.rows(map(str, range(6000)))
        with Path("rows.jsonl").open("a") as file:
            file.write('{"prompt": ')
        assert "line 6" in stage.cli("submit", "agent.py", "rows.jsonl", expect=2).err

    submit_with_a_bad_last_line()
    assert stage.json("batches") == []
    stage.rows("01")
    run()
    submit_with_a_bad_last_line()
    stage.rows("01x")
    run()
    assert [result["output"] for result in stage.read()] == ["0", "1", "X"]
