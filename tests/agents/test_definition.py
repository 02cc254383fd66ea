"""Which edits make another version of an agent, and how they are named."""

from typing import Annotated

import pytest
from msgspec import structs
from pydantic import Field, create_model

from turnmill import Agent, Model, Pipeline, Supervisor, codec, tool
from turnmill.agents.definition import Definition


def build(
    about="Pay.",
    note="In dollars.",
    kind=int,
    field="Why.",
    skill="Helps.",
    template="Do {prompt}",
    sequential=False,
    **options,
):
    def pay(amount: Annotated[kind, Field(description=note)], route: tuple[int, int] = (1, 2)): ...

    output = create_model("Verdict", why=(str, Field(description=field)))
    helper = Agent("helper", prompt=template, description=skill)
    tools = [tool(description=about, sequential=sequential)(pay)]
    return Supervisor("boss", specialists=[helper], tools=tools, output=output, **options)


def stored(agent):
    return codec.decode(codec.dumps(Definition.of(agent)), Definition)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ({"about": "Pay at once."}, "the description of tool pay differs"),
        ({"note": "In cents."}, "the description of tool pay differs"),
        ({"kind": str}, "the tool pay takes other arguments"),
        ({"field": "The reason."}, "the description of the output differs"),
        ({"skill": "Helps more."}, "the description of tool helper differs"),
        ({"template": "Try {prompt}"}, "the prompt of helper differs"),
        ({"system": "Be brief."}, "the system prompt differs"),
    ],
)
def test_an_edit_to_what_the_model_is_sent_is_named_once_and_makes_a_version(edit, named):
    old, new = stored(build()), Definition.of(build(**edit))
    assert list(new.changes_since(old)) == [named]
    assert new.version != old.version


@pytest.mark.parametrize(
    "edit",
    [
        {},
        {"max_iterations": 3, "max_tokens": 100, "summarise": False, "sequential": True},
        {"model": Model("anthropic:claude-sonnet-5-6", base_url="http://127.0.0.1:1", timeout=5)},
    ],
)
def test_limits_and_addresses_are_no_part_of_the_version(edit):
    old, new = stored(build()), Definition.of(build(**edit))
    assert (new.version, list(new.changes_since(old))) == (old.version, [])


def test_a_batch_of_another_loop_keeps_its_version_but_is_not_served():
    now = Definition.of(build())
    later = structs.replace(now, loop=now.loop + 1)
    assert later.version == now.version and later.queue != now.queue
    [change] = now.changes_since(later)
    assert "turnmill's loop" in change


def test_a_batch_imposes_its_templates_on_a_copy_of_the_code():
    edited = Pipeline("line", stages=[build(template="Try {prompt}")])
    served = stored(Pipeline("line", stages=[build()])).impose_on(edited)
    assert dict(served.walk())["/boss/helper"].open({"prompt": "x"}).text == "Do x"
    assert dict(edited.walk())["/boss/helper"].open({"prompt": "x"}).text == "Try x"
