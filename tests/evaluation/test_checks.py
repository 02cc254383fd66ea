"""Cases and checks, with no engine."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from turnmill import Agent, TurnmillError, tool
from turnmill.evaluation import Trace
from turnmill.evaluation.cases import read_cases
from turnmill.evaluation.checks import failures
from turnmill.evaluation.reports import rate_of
from turnmill.evaluation.traces import ToolUse
from turnmill.rows import RowError, read_rows

AGENT = Agent("a", tools=[tool(name=name, description="d")(lambda: "") for name in "xyz"])
CALLS = [ToolUse("x", {"n": 1, "unit": "kg"}, "ok", ""), ToolUse("y", "{broken", "invalid", "")]
FUNCTIONS = {
    "yes": lambda run, case: run.output == case["prompt"],
    "forgets": lambda run, case: None,
    "explains": lambda run, case: "Too curt.",
    "raises": lambda run, case: 1 / 0,
}
BLOCKED = RowError("blocked", "No.")


def failed(checks, **did):
    [case] = read_cases(read_rows([{"prompt": "p", **checks}]), AGENT, FUNCTIONS)
    usual = {"input": {}, "status": "succeeded", "output": "p", "error": None, "calls": CALLS}
    figures = {"turns": 2, "tokens": 100, "cost_usd": 0.01, "seconds": 1, "steps": []}
    run = Trace(**usual | figures | {"blocked": [], "broken": [], "approvals": []} | did)
    return [failure.check for failure in failures(case, run, FUNCTIONS)]


@pytest.mark.parametrize(
    ("checks", "right", "wrong"),
    [
        ({"expected": "Paris"}, " Paris\n", "paris"),
        ({"Expected": 4}, "4", "44"),
        ({"expected": "007"}, "007", "7"),
        ({"expected": 0}, 0, False),
        ({"expected": "TRUE"}, True, 1),
        ({"expected": '{"a": [1]}'}, {"a": [1.0]}, {"a": [1], "b": 2}),
        ({"expected_contains": '["red", "Blue"]'}, "RED and blue", "red"),
        ({"expected_contains": "reply"}, {"a": ["my reply"]}, {"reply": "no"}),
        ({"expected_contains": 42}, "It is 42.", "It is 41."),
        ({"expected_excludes": 'say "x"'}, {"a": "say x"}, {"a": 'I say "x"'}),
        ({"expected_pattern": r"^\d+$"}, "12", "12a"),
        ({"expected_number": "1234.5"}, "3 items cost $1,234.50.", "1234.5 or 3"),
        ({"expected_number": -5}, "A loss of -$5.", "From 3-5"),
        ({"expected_number": 1, "expected_tolerance": "0.1"}, "1.1", "1.11"),
        ({"expected_number": 0}, "0", "none"),
        ({"expected_fields": '{"a": {"b": 1}}'}, {"a": {"b": 1, "c": 2}, "d": 3}, {"a": {"b": 2}}),
        ({"expected_fields": {"a": None}}, {"a": None}, "prose"),
        ({"expected_function": "yes"}, "p", "q"),
    ],
)
def test_a_check_tells_a_right_answer_from_a_wrong_one(checks, right, wrong):
    assert failed(checks, output=right) == []
    assert len(failed(checks, output=wrong)) == 1


@pytest.mark.parametrize(
    ("column", "right", "wrong"),
    [
        ("tools", "y, x", "x, z"),
        ("tools", '{"name": "x", "arguments": {"n": 1}}', [{"name": "x", "arguments": {"n": 2}}]),
        ("tools", ["x"], []),
        ("tool_order", "x, y", "y, x"),
        ("tool_order", ["y"], ["x", "x"]),
        ("no_tools", [{"name": "y", "arguments": {"n": 1}}, "z"], "y"),
        ("max_turns", "2", "1"),
        ("max_tokens", 100, 99),
        ("max_cost", 0.01, 0.009),
        ("approval", "FALSE", True),
        ("blocked", False, "true"),
    ],
)
def test_a_check_tells_a_right_path_from_a_wrong_one(column, right, wrong):
    assert failed({f"expected_{column}": right}) == []
    assert failed({f"expected_{column}": wrong}) == [column]


@pytest.mark.parametrize("name", ["forgets", "explains", "raises"])
def test_only_true_from_a_function_passes(name):
    assert failed({"expected_function": name}) == ["function"]


def test_an_unknown_amount_is_not_within_a_limit():
    assert failed({"expected_max_cost": 1}, cost_usd=None) == ["max_cost"]
    assert failed({"expected_max_tokens": 1}, tokens=0) == ["max_tokens"]


def test_a_failed_run_passes_only_if_that_failure_was_expected():
    assert failed({"expected_no_tools": "z"}, error=BLOCKED) == ["run"]
    assert failed({"expected_error": "refused"}, error=BLOCKED) == ["run"]
    assert failed({"expected_error": "blocked"}, error=BLOCKED) == []
    assert failed({"expected_error": "blocked"}) == ["error"]
    assert failed({"expected_blocked": "pii"}, error=BLOCKED, blocked=["pii"]) == []
    assert failed({"expected_blocked": "pii"}, error=BLOCKED, blocked=["other"]) == ["blocked"]


@pytest.mark.parametrize(
    ("checks", "message"),
    [
        ({}, "checks nothing"),
        ({"expected": " ", "expected_tolerance": 1}, "checks nothing"),
        ({"expected": 1, "expected_contain": "a"}, "Did you mean expected_contains"),
        ({"expected_no_tools": "w"}, "no tool 'w'. It has: x, y, z"),
        ({"expected_pattern": "("}, "expected_pattern cannot be read"),
        ({"expected_fields": "{"}, "expected_fields cannot be read"),
        ({"expected_max_turns": "few"}, "expected_max_turns cannot be read"),
        ({"expected_max_cost": "nan"}, "expected_max_cost cannot be read"),
        ({"expected_tools": [{"name": "x", "args": {}}]}, "unknown field `args`"),
        ({"expected_function": "absent"}, "checks="),
    ],
)
def test_a_case_that_cannot_be_meant_is_refused_with_its_place(checks, message):
    with pytest.raises(TurnmillError, match=f"row 1: .*{message}"):
        failed(checks)


def test_a_prompt_may_name_a_column_that_only_looks_like_a_check():
    rows = [{"expected_delivery": "May", "expected": "late"}]
    [case] = read_cases(read_rows(rows), Agent("a", prompt="{expected_delivery}"), ())
    assert case.input == {"expected_delivery": "May"}
    with pytest.raises(TurnmillError, match="would show the model"):
        list(read_cases(read_rows(rows), Agent("a", prompt="{Expected}"), ()))


def test_the_interval_is_wilsons_and_agreeing_repeats_do_not_narrow_it():
    once = rate_of([[True]] * 8 + [[False]] * 2)
    assert (once.value, once.low, once.high) == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-4)
    assert rate_of([[True] * 5] * 8 + [[False] * 5] * 2) == once
    assert rate_of([[True] * 8 + [False] * 2]).low == pytest.approx(once.low)
    assert rate_of([[True] * 4 + [False]] * 10).low > once.low
    assert rate_of([[True] * 9] * 10).low == pytest.approx(0.7225, abs=1e-4)


@given(st.lists(st.lists(st.booleans(), min_size=3, max_size=3), min_size=1, max_size=20))
def test_the_interval_holds_the_rate(cases):
    rate = rate_of(cases)
    assert 0 <= rate.low <= rate.value <= rate.high <= 1
    assert rate.low < rate.high
