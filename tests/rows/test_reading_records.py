"""JSON, plain text, standard input, Parquet and Python objects."""

import json
import subprocess
import sys
from datetime import date
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from turnmill.errors import InputError
from turnmill.rows import read_rows

ROWS = [{"id": "007", "body": "Déjà vu\u2028{x}", "n": 2**70}, {"id": 8, "tags": [{"a": None}]}]
FIRST, SECOND = (json.dumps(row, ensure_ascii=False) for row in ROWS)
FORMS = {
    "lines": f"{FIRST}\n{SECOND}\n",
    "loose lines": f"\r\n{FIRST} \r\n \r\n{SECOND}",
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "indented objects": "".join(json.dumps(row, indent=2) for row in ROWS),
    "stray spaces": json.dumps(ROWS).replace('"id"', '" id "'),
}


def data(*args):
    return [row.data for row in read_rows(*args)]


@pytest.fixture
def save(tmp_path):
    def save(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", FORMS)
def test_everyday_json_gives_the_same_rows(save, name, encoding, form):
    rows = read_rows(save(name, FORMS[form], encoding), ["ID", "body"])
    assert [row.data for row in rows] == ROWS
    assert (rows.name, rows.columns) == ("a", ["id", "body", "n", "tags"])


def test_json_values_may_straddle_any_read(save):
    rows = [{"text": "é😀" * (n % 7), "flag": n % 2 == 0, "n": -n * 1e30} for n in range(20_000)]
    read = list(read_rows(save("a.jsonl", "\n".join(map(json.dumps, rows)))))
    assert [row.data for row in read] == rows
    assert read[-1].place == "a.jsonl, line 20000"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1}\n{"a": 2\n{"a": 3}', "line 2: this row is not valid JSON"),
        ('{"a": 1}\n{"a": "cut', "line 2: this row is not valid JSON"),
        ('{"a": 1}\n42', "line 2: a row must be an object"),
        ('{"a": 1, "a": 2}', "'a' appears twice"),
        ('{"a": 1, "a ": 2}', "differ only in spaces"),
        ('[{"a": 1},\n', "no closing ]"),
        ('[{"a": 1} {"a": 2}]', "comma is missing"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2: text follows"),
        ('{"a": {"0": "x", "1": "y"}}', "not a list of rows"),
        ('{"aa": 1}\n{"b": 2}', "the columns are 'aa', 'b'. Did you mean 'aa'"),
        ('{"a":' + "[" * 64 + "]" * 64 + "}", "more than 64 levels"),
        ('{"a":' + "[" * 100_000, "more than 64 levels"),
        ('{"a": "' + "x" * 16_000_001 + '"}', "longer than the limit"),
        ("[]", "holds no rows"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_json_is_refused_with_its_cause(save, text, message):
    with pytest.raises(InputError, match=message):
        data(save("a.json", text), ["a"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("wanted", [(), ["prompt"]], ids=len)
def test_plain_text_is_a_prompt_a_line(save, encoding, wanted):
    path = save("a.txt", '"Hi", José\r\n\r\nprompt\n{two}\tthree', encoding)
    assert [row["prompt"] for row in data(path, wanted)] == ['"Hi", José', "prompt", "{two}\tthree"]


@pytest.mark.parametrize(
    "text", ["a, b\n", 'id,prompt\n1,"a, b"\n', '{"prompt": "a, b"}\n', '[\n "a, b"]']
)
def test_standard_input_is_recognised_by_content(text):
    script = (
        "from turnmill.rows import read_rows\n"
        "rows = read_rows('-', ['prompt'])\n"
        "print(rows.name, [row.data['prompt'] for row in rows])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], input=text, text=True)
    assert printed == "stdin ['a, b']\n"


@pytest.mark.parametrize("form", ["parquet", "pandas", "polars", "lazy polars"])
def test_typed_columns_stay_as_typed(tmp_path, form):
    table = pa.table(
        {
            "id ": ["007", None],
            "count": [42, None],
            "score": pa.array([0.1, float("nan")], pa.float32()),
            "price": [Decimal("1.10"), None],
            "day": [date(2024, 3, 1), None],
            "tags": [["a"], None],
        }
    )
    pq.write_table(table, tmp_path / "a.parquet")
    source = {
        "parquet": tmp_path / "a.parquet",
        "pandas": table.to_pandas(),
        "polars": pl.from_arrow(table),
        "lazy polars": pl.from_arrow(table).lazy(),
    }[form]
    first, second = data(source, ["ID"])
    assert json.dumps(first) == json.dumps(
        {
            "id": "007",
            "count": 42,
            "score": 0.1,
            "price": "1.10",
            "day": "2024-03-01",
            "tags": ["a"],
        }
    )
    assert second == dict.fromkeys(first)
    with pytest.raises(InputError, match="Did you mean 'count'"):
        data(source, ["counts"])


def test_a_named_index_is_a_column_and_the_frame_is_untouched():
    frame = pd.DataFrame({"id": ["a", "b"], "n": [1, None]}).set_index("id")
    assert data(frame) == [{"id": "a", "n": 1}, {"id": "b", "n": None}]
    assert frame["n"].dtype == "float64"


def test_an_iterable_is_read_lazily():
    items = iter(["one", {"prompt": "two", 3: {"b", "a"}, "x": float("inf")}, "three"])
    rows = iter(read_rows(items, ["prompt"]))
    assert next(rows).data == {"prompt": "one"}
    assert next(rows).data == {"prompt": "two", "3": ["a", "b"], "x": "inf"}
    assert next(items) == "three"


def test_objects_that_are_not_rows_are_refused(tmp_path):
    loop = {}
    loop["self"] = loop
    (tmp_path / "a.pdf").touch()
    for source, message in [
        ({"a": 1}, "cannot come from a dict"),
        ([{"a": 1}, [1]], "row 2: a row must be an object"),
        ([{"a": object()}], "type object cannot be stored"),
        ([loop], "levels deep"),
        ([{"a": ["x" * 1000] * 20_000}], "longer than the limit"),
        ([dict.fromkeys(range(10_001))], "more than 10,000 columns"),
        (tmp_path / "*.none", "holds no rows"),
        (tmp_path / "a.pdf", "cannot be read from a .pdf"),
        ("not a path " * 100, "no such file"),
    ]:
        with pytest.raises(InputError, match=message):
            data(source)
