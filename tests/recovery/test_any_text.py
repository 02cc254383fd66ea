"""Any text, and any tool result, survives the ledger and reaches every export."""

import datetime
import json
from pathlib import Path

import pyarrow.parquet
from python_calamine import CalamineWorkbook

import turnmill
from turnmill.simulator import call

ODD = "nul\0 lone\ud83d end"
LONG = "é" * 1_000_000
cycle = []
cycle.append(cycle)
RESULTS = [ODD, LONG, b"\xff\0", float("nan"), {1, 2}, datetime.date.min, 10**30, cycle, object()]


@turnmill.tool(read_only=True)
def fetch(index: int) -> object:
    """Give an awkward value, or raise one."""
    if index == len(RESULTS):
        raise ValueError(ODD)
    return RESULTS[index]


@turnmill.tool(approval=True)
def send(text: str) -> str:
    """Send a text."""
    return text


def script(conversation):
    if conversation.turn:
        return ODD
    return [call("send", text=ODD), *(call("fetch", index=n) for n in range(len(RESULTS) + 1))]


def test_odd_text_and_results_make_the_whole_trip(stage, ledger):
    stage.simulate(script)
    row = {"prompt": ODD, "long": LONG, ODD: 1}
    batch = turnmill.run(turnmill.Agent(name="odd", tools=[fetch, send]), [row])
    (held,) = batch.approvals()
    assert held.arguments == {"text": ODD}
    stage.cli("approvals")
    batch.reject(held.id, reason=ODD, by=ODD)
    batch.wait()
    result = batch.result(1)
    assert (result.input, result.output, result.tool_errors) == (row, ODD, 1)
    stage.cli("show", 1)

    for name in ("out.jsonl", "out.csv", "out.xlsx", "out.parquet"):
        assert batch.export(name) == 1
    assert stage.read()[0]["output"] == ODD
    assert LONG in Path("out.csv").read_text(encoding="utf-8")
    assert pyarrow.parquet.read_table("out.parquet")["long"].to_pylist() == [LONG]
    sheet = CalamineWorkbook.from_path("out.xlsx").get_sheet_by_index(0, load_merged_cells=False)
    cells = sheet.to_python()[1]
    assert any(str(cell).endswith(" end") for cell in cells)
    batch.export("transcripts.jsonl", transcripts=True)
    told = json.dumps(stage.read("transcripts.jsonl"))
    assert all(json.dumps(text)[1:-1] in told for text in (LONG, f"ValueError: {ODD}"))
