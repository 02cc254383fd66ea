"""An edited agent, chosen rows to redo, and the older copies that all this leaves."""

import pytest
from pydantic import BaseModel

import turnmill
from tests.keys.desk import came_as, outputs, ticket
from turnmill import Agent
from turnmill.errors import InputError

ROWS = [ticket(1, "hello"), ticket(2, "refund A 20"), ticket(3, "bye")]
HELD = {"approval": True}


@pytest.mark.parametrize("name", ["monday", "tuesday"])
@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ({"system": "Be brief."}, "system prompt differs"),
        ({"refund": {"description": "Give money back."}}, "description of tool refund differs"),
    ],
)
def test_a_changed_agent_is_named_and_refused(desk, name, edit, words):
    desk.run(ROWS, "monday")
    desk.paid_for()
    with pytest.raises(InputError, match=f"{words}.*keep_results=True.*new=True"):
        desk.run(ROWS, name, desk.agent(**edit))
    assert (desk.paid_for(), len(turnmill.list_batches())) == ([], 1)


@pytest.mark.parametrize("key", ["id", None])
def test_keep_results_finishes_the_rest_on_the_new_version(ledger, desk, key):
    old = desk.run(ROWS, "nightly", desk.agent(key=key, refund=HELD))
    desk.paid_for()
    cheap = desk.agent(key=key, prompt="Now: {body}", model="anthropic:claude-haiku-5-5")
    batch = desk.run(ROWS, "nightly", cheap, keep_results=True)
    assert outputs(batch) == ["Ticket: hello", "Now: refund A 20 | receipt 1", "Ticket: bye"]
    assert [result.model.split("-")[1] for result in batch.results()] == [
        "sonnet",
        "haiku",
        "sonnet",
    ]
    versions = [result.version for result in batch.results()]
    assert versions[0] == versions[2] == old.definition.version != versions[1]
    assert old.approvals() == []

    # The choice is remembered.
    later = desk.run([ticket(4, "new"), *ROWS], "nightly", cheap)
    assert came_as(later) == (1, 0, 3, 0)
    assert later.retry(where={"_version": versions[0]}).rows == 2
    later.wait()
    assert outputs(later)[1::2] == ["Now: hello", "Now: bye"]
    assert outputs(batch)[0] == "Ticket: hello"


def test_one_condition_needs_no_list(desk):
    batch = desk.run([ticket(1, "a"), ticket(2, "b")], "nightly")
    assert batch.retry(where="body=b").rows == 1
    batch.wait()


def test_an_edited_prompt_function_is_a_changed_agent(desk):
    def before(row):
        return f"Ticket: {row['body']}"

    def after(row):
        return f"Now: {row['body']}"

    desk.run(ROWS[:1], "monday", desk.agent(prompt=before))
    with pytest.raises(InputError, match="the prompt differs"):
        desk.run(ROWS[::2], "tuesday", desk.agent(prompt=after))
    batch = desk.run(ROWS[::2], "tuesday", desk.agent(prompt=after), keep_results=True)
    assert outputs(batch) == ["Ticket: hello", "Now: bye"]


def test_rows_are_redone_by_number_or_by_a_column_of_the_input_or_output(desk, stage):
    class Label(BaseModel):
        odd: bool

    desk.provider.script = lambda conversation: {"odd": int(conversation.prompt) % 2 == 1}
    rows = [ticket(n, str(n), shop="ab"[n > 4]) for n in range(1, 7)]
    batch = turnmill.run(Agent("a", prompt="{body}", output=Label), rows, name="b")
    desk.paid_for()
    for options, redone in [
        (["--rows", "1,4-5"], ["1", "4", "5"]),
        (["--where", "shop=b"], ["5", "6"]),
        (["--where", "odd=TRUE", "--where", "shop=a"], ["1", "3"]),
    ]:
        stage.cli("retry", "b", *options)
        assert (batch.wait().rows["succeeded"], desk.paid_for()) == (6, redone)
    for options, words in [
        (["--rows", "5-9"], "no row 5-9"),
        (["--rows", "one"], "as in 3,10-20"),
        (["--where", "colour=red"], "No row has a column 'colour'"),
        (["--where", "shop"], "COLUMN=VALUE"),
    ]:
        assert words in stage.cli("retry", "b", *options, expect=2).err


def test_delete_names_the_older_copies_and_removes_them_when_asked(desk, stage):
    for name in ("one", "two"):
        desk.run(ROWS[:1], name)
        desk.run(ROWS[::2], name)
    assert "older copies remain: one~1" in stage.cli("delete", "one", "--yes").err
    stage.cli("delete", "two", "--yes", "--copies")
    assert [batch.name for batch in turnmill.list_batches()] == ["one~1"]
