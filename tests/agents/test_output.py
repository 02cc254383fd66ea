from datetime import date
from decimal import Decimal
from typing import Any, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field

from turnmill import codec
from turnmill.agents.output import InvalidAnswer, Output


class Triage(BaseModel):
    urgent: bool
    tags: list[str] = []
    note: str = ""
    score: float = 0


triage = Output(Triage, "a")


@pytest.mark.parametrize(
    "reply",
    [
        '{"urgent": true}',
        '```json\n{"urgent": true}\n```',
        '```{"urgent": true}```',
        'Perhaps {"urgent": false}.\n\n```JSON\n{"urgent": true}\n```',
        '<thinking>{"urgent": false}</thinking>{"urgent": true}',
        'I ran ```grep {a}``` first.\n```json\n{"urgent": true}\n```\nAnything else?',
        'Going by [1], the verdict is {"urgent": true}. Done.',
    ],
)
def test_one_value_is_read_from_among_thinking_and_narration(reply):
    assert triage.parse(reply)["urgent"] is True


@pytest.mark.parametrize("wrap", ["{}", "```json\n{}\n```", "Here: {}"])
def test_marks_inside_a_value_are_its_own(wrap):
    note = "use ```{}``` and ```1```, not </think> or </thinking>"
    assert triage.parse(wrap.format(f'{{"urgent": true, "note": "{note}"}}'))["note"] == note


@pytest.mark.parametrize(
    "reply",
    [
        'Either {"urgent": true} or {"urgent": false}.',
        '```json\n{"urgent": true}\n```\nor\n```json\n{"urgent": false}\n```',
        '{"ticket": {"urgent": true}',
        '<thinking>{"urgent": true}</thinking>',
        '{"urgent": true, "score": NaN}',
        '{"urgent": true, "score": "inf"}',
        '{"urgent": true, "score": 1e999}',
        "[" * 5000,
    ],
    ids=range(8),
)
def test_what_is_ambiguous_unfinished_or_not_finite_is_sent_back(reply):
    with pytest.raises(InvalidAnswer):
        triage.parse(reply)


def test_a_list_sent_as_text_is_decoded_and_text_stays_text():
    answer = triage.parse('{"urgent": true, "tags": "[\\"a\\"]", "note": "[1]"}')
    assert (answer["tags"], answer["note"]) == (["a"], "[1]")
    assert Output(list[int], "a").parse("The ids are [1, 2].") == [1, 2]


def test_a_strict_aliased_answer_is_read_back():
    class Slot(BaseModel):
        model_config = ConfigDict(strict=True)
        day: date = Field(validation_alias="when")

    slots = Output(Slot, "a")
    assert slots.load(codec.dumps(slots.parse('{"when": "2030-01-02"}'))).day == date(2030, 1, 2)


@pytest.mark.parametrize("wrap", ["{}", "```json\n{}\n```", 'The 5" pipe:\n{}'])
def test_a_line_break_may_stand_bare_in_a_string(wrap):
    reply = wrap.format('{\n"urgent": true,\n"note": "Dear \\"Al\\",\n\tsorry"}')
    assert triage.parse(reply)["note"] == 'Dear "Al",\n\tsorry'


def test_an_answer_with_none_of_the_fields_is_not_taken_for_their_defaults():
    class Contact(BaseModel):
        phone: str | None = None

    contacts = Output(Contact, "a")
    for wrapper in "properties", "Contact":
        with pytest.raises(InvalidAnswer, match=r"none of the schema's fields.*: phone"):
            contacts.parse(f'{{"{wrapper}": {{"phone": "555"}}}}')
    assert contacts.parse("{}") == {"phone": None}
    assert contacts.parse('{"phone": "555", "why": "signed"}') == {"phone": "555"}


def test_a_choice_needs_no_quotes():
    kinds = Output(Literal["bug", "praise"], "a")
    assert (kinds.parse("bug\n"), Output(bool, "a").parse("False")) == ("bug", False)
    with pytest.raises(InvalidAnswer):
        kinds.parse("not a bug")


def test_an_optional_list_is_read_from_among_narration():
    assert Output(list[Triage] | None, "a").parse('One: [{"urgent": true}]')[0]["urgent"] is True


LONG = "1234567890.123456789012345678"


class Line(BaseModel, strict=True):
    amount: Decimal | None = Field(alias="Amount", decimal_places=18)
    share: float
    note: Any


def test_a_decimal_keeps_every_digit_of_a_number():
    reply = f'[{{"Amount": {LONG}, "share": {LONG}, "note": {LONG}}}]'
    (line,) = Output(list[Line], "a").parse(reply)
    assert line == {"Amount": LONG, "share": float(LONG), "note": float(LONG)}
    assert Output(Decimal, "a").parse(LONG) == LONG
    assert Output(dict[str, Decimal], "a").parse(f'So: {{"a": {LONG}, "b": 0.5}}') == {
        "a": LONG,
        "b": "0.5",
    }
    twice = Output(dict[str, list[Decimal]], "a").parse(f'{{"a": "[{LONG}]", "b": [{LONG}]}}')
    assert twice == {"a": [LONG], "b": [LONG]}
