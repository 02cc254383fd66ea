import ast
import re
from pathlib import Path

import pytest

import turnmill
from turnmill import Agent, TurnmillError


def test_one_error_names_a_keyword_in_python_and_a_flag_in_the_terminal(stage):
    stage.simulate("Done.")
    stage.write("agent.py", "from turnmill import Agent\nagent = Agent('a')")
    rows = stage.rows(["a"])
    refused = stage.cli("run", "agent.py", rows, "-o", "out.csv", "--sheet", "S", expect=2)
    assert "Drop --sheet." in refused.err
    with pytest.raises(TurnmillError, match=r"Drop sheet=\.$"):
        turnmill.run(Agent("a"), rows, sheet="S")


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("Use --keep-results, or --new.", "Use keep_results=True, or new=True."),
        ("Name it with --key COLUMN, or --max-age.", "Name it with key=COLUMN, or max_age=."),
        ("Try `turnmill retry a-b.2`.", 'Try `turnmill.find("a-b.2").retry()`.'),
        ("The column '--new' of a--name is --newer.", "The column '--new' of a--name is --newer."),
        ("No column 'rm --yes'. Use --new.", "No column 'rm --yes'. Use new=True."),
        ('No "it\'s --new" or `rm --yes`.', 'No "it\'s --new" or `rm --yes`.'),
        ("No 'say turnmill retry a'.", "No 'say turnmill retry a'."),
        ("A row's --limit isn't --key 'a --new'.", "A row's limit= isn't key='a --new'."),
    ],
)
def test_flags_and_commands_become_keywords_and_methods(written, read):
    assert str(TurnmillError(written)) == read


def test_no_error_that_a_program_can_meet_is_left_with_a_flag():
    root = Path(turnmill.__file__).parent
    # These serve only commands.
    skipped = ("cli", "server", "simulator", "demo", "monitoring", "questions.py", "reports.py")
    for path in root.rglob("*.py"):
        if set(path.relative_to(root).parts).isdisjoint(skipped):
            nodes = ast.walk(ast.parse(path.read_text()))
            for raised in (node for node in nodes if isinstance(node, ast.Raise)):
                parts = (each for each in ast.walk(raised) if isinstance(each, ast.Constant))
                said = str(TurnmillError("it".join(str(part.value) for part in parts)))
                assert not re.search(r"(^|\s)--[a-z]", said), path
