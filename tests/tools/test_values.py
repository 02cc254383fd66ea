import itertools
import json
import sqlite3
from collections import deque, namedtuple
from contextlib import closing
from datetime import datetime
from ipaddress import ip_network

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sqlalchemy
from pydantic import BaseModel, ConfigDict
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from turnmill.tools import Tool, values
from turnmill.tools.results import returned

RECORDS = [{"id": n, "note": f"{'long ' * 30}{n}"} for n in range(70)]


def seen(value):
    result = returned(value)
    assert result.is_json, result.text
    return json.loads(result.text)


@pytest.mark.parametrize(
    "make",
    [
        pd.DataFrame,
        lambda rows: pd.DataFrame(rows).set_index("id"),
        lambda rows: pd.DataFrame(rows, index=range(500, 640, 2)),
        pl.DataFrame,
        pl.LazyFrame,
        pa.Table.from_pylist,
        lambda rows: pd.DataFrame(rows).to_records(index=False),
        lambda rows: [namedtuple("Line", row)(**row) for row in rows],
        lambda rows: (row for row in rows),
        lambda rows: dict(enumerate(rows)).values(),
        deque,
    ],
    ids=range(11),
)
def test_a_table_arrives_whole_as_records(make):
    assert seen(make(RECORDS)) == RECORDS
    assert seen({"found": make(RECORDS)}) == {"found": RECORDS}


def test_labels_gaps_and_dates_survive():
    assert seen(pd.Series({"north": 3, "south": None})) == {"north": 3, "south": None}
    assert seen(pd.Series([3, 5])) == seen(pl.Series([3, 5])) == seen(np.array([3, 5])) == [3, 5]
    assert seen(pd.Series([1, 2], index=["a", "a"], name="n")) == [
        {"index": "a", "n": 1},
        {"index": "a", "n": 2},
    ]
    frame = pd.DataFrame({"at": [datetime(2030, 1, 2), None], "n": pd.array([2**60 + 1, None])})
    assert seen(frame) == [{"at": "2030-01-02T00:00:00", "n": 2**60 + 1}, {"at": None, "n": None}]
    sums = pd.DataFrame({"shop": ["a"], "n": [2]}).groupby("shop").agg({"n": ["sum"]})
    assert seen(sums) == [{"shop": "a", "n sum": 2}]
    assert seen([np.int64(1), np.float32(0.5), ip_network("10.0.0.0/8")]) == [1, 0.5, "10.0.0.0/8"]


def test_a_numpy_object_that_is_no_array_arrives_as_text():
    assert seen({"amount": np.dtype("f8")}) == {"amount": "float64"}


def test_a_frame_inside_a_model_arrives_whole():
    class Report(BaseModel):
        model_config = ConfigDict(arbitrary_types_allowed=True)
        table: pd.DataFrame

    assert seen(Report(table=pd.DataFrame(RECORDS))) == {"table": RECORDS}


def test_a_databases_rows_arrive_with_their_columns():
    class Base(DeclarativeBase): ...

    class Order(Base):
        __tablename__ = "orders"
        id: Mapped[int] = mapped_column(primary_key=True)

    query = "select 1 as id, 2 as id, x'ff' as seal"
    expected = [{"id": 1, "id_2": 2, "seal": "\\xff"}]
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        assert seen(database.execute(query).fetchall()) == seen(database.execute(query)) == expected
    with sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.NullPool).connect() as database:
        assert seen(database.exec_driver_sql(query)) == expected
    assert seen(Order(id=4)) == {"id": 4}


@pytest.mark.parametrize(
    "make",
    [
        itertools.count,
        lambda: {"pages": itertools.repeat("x" * 2**20)},
        lambda: range(10**12),
        lambda: [[[0] * 10**4] * 10**4] * 10**4,
        lambda: ["x" * 2**20] * 10**4,
        lambda: np.broadcast_to(0, (10**6, 10**6)),
    ],
    ids=range(6),
)
async def test_a_result_past_the_limits_is_refused_before_it_is_built(call, make, monkeypatch):
    monkeypatch.setattr(values, "MAX_VALUES", 50_000)
    result = await call(Tool(lambda: make(), name="big", description="Big."))
    assert result.outcome == "raised"
    assert "Ask for less" in result.text


def test_text_past_the_limit_keeps_its_ends():
    text = returned(f"start{'x' * 2 * values.MAX_SIZE}end").text
    assert (text[:5], text[-3:], len(text) // 2**20) == ("start", "end", 32)


async def test_an_iterator_that_fails_is_no_success(call):
    failing = Tool(lambda: (int(each) for each in "1x"), name="parse", description="Parse.")
    assert (await call(failing)).outcome == "raised"
