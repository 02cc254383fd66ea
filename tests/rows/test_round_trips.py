"""The user's table comes back as it went in."""

import csv
import math
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

import turnmill
from turnmill import codec
from turnmill.rows import ColumnTypes, Result, read_rows, write_results

pytestmark = pytest.mark.usefixtures("unconfined")


def through(source, out):
    """As a batch does it: rows and their types are stored as JSON in between."""
    rows = read_rows(source, ["id"])
    stored = [codec.loads(codec.dumps(row.data)) for row in rows]
    types = codec.decode(codec.dumps(rows.types), ColumnTypes)
    results = [
        Result(n, data, "succeeded", "ok", None, 0.0, 1, 0, 0, 1, 1)
        for n, data in enumerate(stored, 1)
    ]
    write_results(out, results, columns=rows.columns, fields=None, types=types)
    return out


def whole_seconds(moments):
    return moments.map(lambda moment: moment.replace(microsecond=0, fold=0))


def shown_as(values, *codes):
    return st.tuples(values, st.sampled_from(codes))


TEXT = st.text(st.sampled_from("a0é😀=+-@' ,;\"\t\n<&"), min_size=1, max_size=6)
CELLS = st.one_of(
    st.just((None, "General")),
    shown_as(st.sampled_from(["007", "2025-03-04", "TRUE"]) | TEXT, "General", "@"),
    shown_as(st.booleans(), "General"),
    shown_as(st.integers(-(10**14), 10**14), "General", "00000", "#,##0", '0" kg"'),
    shown_as(st.integers(-(10**9), 10**9).map(lambda n: n / 1000), "0.00", "0%", "[$€-407]0.0"),
    shown_as(st.dates(date(1901, 1, 1), date(2200, 1, 1)), "mm-dd-yy", "dd.mm.yyyy", "mmm-yy"),
    shown_as(
        whole_seconds(st.datetimes(datetime(1901, 1, 1), datetime(2200, 1, 1))), "d/m/yy h:mm"
    ),
    shown_as(whole_seconds(st.times()), "h:mm AM/PM"),
    shown_as(st.integers(-(10**6), 10**6).map(lambda n: timedelta(seconds=n)), "[h]:mm:ss"),
)


@settings(max_examples=40)
@given(st.lists(st.lists(CELLS, min_size=3, max_size=3), min_size=1, max_size=6))
def test_a_workbook_keeps_its_values_types_and_formats(tmp_path_factory, grid):
    folder, book = tmp_path_factory.getbasetemp(), openpyxl.Workbook()
    book.active.append(["id", "a", "b", "c"])
    for row, cells in enumerate(grid, 2):
        book.active.cell(row, 1, row)
        for column, (value, code) in enumerate(cells, 2):
            cell = book.active.cell(row, column, value)
            cell.number_format = code
            cell.data_type = "s" if isinstance(value, str) else cell.data_type
    book.save(folder / "in.xlsx")

    def cells_of(path):
        rows = openpyxl.load_workbook(path).active.iter_rows(max_col=4)
        return [[(repr(it.value), it.number_format) for it in row] for row in rows]

    assert cells_of(through(folder / "in.xlsx", folder / "out.xlsx")) == cells_of(
        folder / "in.xlsx"
    )


NANOSECONDS = st.integers(-(10**18), 10**18)
SCALARS = [
    (pa.int8(), st.integers(-128, 127)),
    (pa.uint64(), st.integers(0, 2**64 - 1)),
    (pa.bool_(), st.booleans()),
    (pa.float32(), st.floats(width=32, allow_nan=False)),
    (pa.float64(), st.floats(allow_nan=False)),
    (pa.large_string(), st.text(max_size=4)),
    (pa.dictionary(pa.int32(), pa.string()), st.sampled_from(["a", "b"])),
    (pa.binary(), st.binary(max_size=4)),
    (pa.decimal128(9, 2), st.decimals(-1000, 1000, places=2)),
    (pa.date32(), st.dates()),
    (pa.time64("us"), st.times()),
    (pa.timestamp("ms"), st.integers(0, 10**13)),
    (pa.timestamp("ns", "Europe/Berlin"), NANOSECONDS),
    (pa.duration("us"), st.integers(-(10**14), 10**14)),
    (pa.duration("ns"), NANOSECONDS),
]


def nested(inner):
    kind, values = inner[0], st.none() | inner[1]
    pairs = st.dictionaries(st.integers(0, 9), values, max_size=2).map(lambda it: [*it.items()])
    return st.sampled_from(
        [
            inner,
            (pa.list_(pa.field("element", kind)), st.lists(values, max_size=2)),
            (pa.struct({"x": kind}), st.fixed_dictionaries({"x": values})),
            (pa.map_(pa.int32(), kind), pairs),
        ]
    )


@settings(max_examples=150)
@given(st.sampled_from(SCALARS).flatmap(nested), st.data())
def test_parquet_keeps_its_values_and_types(tmp_path_factory, column, data):
    folder, (kind, values) = tmp_path_factory.getbasetemp(), column
    cells = data.draw(st.lists(st.none() | values, min_size=1, max_size=3))
    pq.write_table(
        pa.table({"id": range(len(cells)), "a": pa.array(cells, kind)}), folder / "in.pq"
    )
    after = pq.read_table(through(folder / "in.pq", folder / "out.parquet"), columns=["id", "a"])
    assert after.equals(pq.read_table(folder / "in.pq"))


def test_parquet_keeps_its_extension_types(tmp_path):
    ids = pa.array([UUID(int=7).bytes], pa.uuid())
    table = pa.table({"id": ids, "doc": pa.array(["{}"], pa.json_()), "none": pa.nulls(1)})
    pq.write_table(table, tmp_path / "in.pq")
    after = pq.read_table(through(tmp_path / "in.pq", tmp_path / "out.parquet"))
    assert after.select(table.column_names).equals(pq.read_table(tmp_path / "in.pq"))


def test_ordered_categories_keep_their_order(tmp_path):
    sizes = pd.Categorical(["large", None, "small"], ["small", "medium", "large"], ordered=True)
    pd.DataFrame({"id": [1, 2, 3], "size": sizes}).to_parquet(tmp_path / "in.parquet")
    out = through(tmp_path / "in.parquet", tmp_path / "out.parquet")
    assert pd.read_parquet(out)["size"].array.equals(sizes)


def test_a_frames_periods_and_intervals_are_text(tmp_path):
    months = pd.period_range("2031-01", periods=1, freq="M")
    frame = pd.DataFrame({"month": months, "age": pd.cut([30], [18, 65])})
    assert [row.data for row in read_rows(frame)] == [{"month": "2031-01", "age": "(18, 65]"}]


def test_a_sheets_long_number_and_its_25_hours_come_back(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["id", "worked"])
    book.active.append([4000123456789010, 25 / 24])
    book.active["A2"].number_format, book.active["B2"].number_format = "0", "h:mm"
    book.save(tmp_path / "in.xlsx")
    out = through(tmp_path / "in.xlsx", tmp_path / "out.xlsx")
    before, after = (
        [*openpyxl.load_workbook(it).active.values] for it in (tmp_path / "in.xlsx", out)
    )
    assert after[1][:2] == before[1]


def test_no_parquet_type_stops_an_export(tmp_path):
    schema = pa.schema(
        [pa.field("id", pa.float64(), False), ("by", pa.map_(pa.bool_(), pa.int8()))]
    )
    pq.write_table(pa.table([[math.nan], [[(True, 1)]]], schema=schema), tmp_path / "in.pq")
    [row] = pq.read_table(through(tmp_path / "in.pq", tmp_path / "out.parquet")).to_pylist()
    assert math.isnan(row["id"]) and row["by"] == '{"True":1}'


def test_types_cross_between_formats(tmp_path):
    row = {"id": 1, "day": date(2025, 3, 4), "price": Decimal("1.10"), "at": time(9, 30)}
    row["zoned"] = datetime(2025, 3, 4, 9, tzinfo=UTC)
    rows = [row, dict.fromkeys(row) | {"id": 2}]
    assert pq.read_table(through(rows, tmp_path / "a.parquet"), columns=[*row]).to_pylist() == rows
    sheet = through(tmp_path / "a.parquet", tmp_path / "b.xlsx")
    assert openpyxl.load_workbook(sheet).active["C2"].number_format == "0.00"
    after = pq.read_table(through(sheet, tmp_path / "c.parquet"), columns=[*row]).to_pylist()
    assert after == [row | {"price": 1.1, "zoned": "2025-03-04T09:00:00+00:00"}, rows[1]]


@settings(max_examples=60)
@given(st.lists(TEXT, min_size=1, max_size=5))
def test_an_export_read_again_has_the_text_that_went_in(tmp_path_factory, texts):
    folder = tmp_path_factory.getbasetemp()
    with (folder / "in.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    twice = through(through(folder / "in.csv", folder / "a.csv"), folder / "b.tsv")
    assert [row.data["text"] for row in read_rows(twice)] == texts


def test_a_phone_number_in_the_users_own_csv_gets_no_apostrophe(tmp_path):
    (tmp_path / "in.csv").write_text("id,phone,note\n1,+1-555-0100,=A1\n")
    assert "1,+1-555-0100,'=A1," in through(tmp_path / "in.csv", tmp_path / "o.csv").read_text()


def test_a_nested_answer_can_be_spread_over_columns(stage):
    class Place(BaseModel):
        city: str = Field(serialization_alias="town")
        within: "Place | None" = None

    class Answer(BaseModel):
        home: Place | None
        scores: dict[str, int]

    stage.simulate(lambda asked: f'{{"home": {asked.prompt}, "scores": {{"a": 1}}}}')
    rows = ['{"city": "Oslo", "within": {"city": "Viken"}}', "null"]
    batch = turnmill.run(turnmill.Agent("a", output=Answer), rows)
    stage.cli("export", batch.name, "-o", "out.csv", "--flatten")
    first, second = (row.data for row in read_rows("out.csv"))
    assert list(first.items())[1:4] == [
        ("home.town", "Oslo"),
        ("home.within", '{"town":"Viken","within":null}'),
        ("scores", '{"a":1}'),
    ]
    assert (second["home.town"], first["_output"], second["_output"]) == ("", "", "")
