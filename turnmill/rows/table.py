"""Results laid out as a table: the input's columns, the output's, then turnmill's own."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from turnmill import codec
from turnmill.rows.columns import distinct
from turnmill.rows.records import Result

_OWN_COLUMNS: dict[str, type] = {
    "_status": str,
    "_error": str,
    "_error_kind": str,
    "_cost_usd": float,
    "_model_calls": int,
    "_tool_calls": int,
    "_tool_errors": int,
    "_input_tokens": int,
    "_output_tokens": int,
    "_row": int,
    "_version": str,
    "_model": str,
}
_FORMULA = re.compile(r"[\s\x00]*[-+=@\uff0b\uff0d\uff1d\uff20]")
# A signed number, an amount, a phone number in groups or a lone dash has nothing to evaluate.
_HARMLESS = re.compile(r"\s*[-+](?:[$€£]?[\d.,][\d.,() ]*(?:[eE][-+]?\d+)?[%$€£]?)?")


class Table(NamedTuple):
    """`kinds` has each column's type where that is known before the rows are."""

    header: list[str]
    kinds: list[type | None]
    rows: Iterator[list[Any]]


def tabulate(
    results: Iterable[Result[Any]],
    columns: Sequence[str],
    fields: Sequence[str] | None,
    rated: bool,
) -> Table:
    outputs = ["output"] if fields is None else list(fields)
    extras = ["_output"] * (fields is not None) + ["_ratings"] * rated
    known = set(outputs)

    def cells(result: Result[Any]) -> list[Any]:
        output, error = result.output, result.error
        row = [*map(result.input.get, columns)]
        if fields is None:
            row.append(output)
        else:
            row += map((output if isinstance(output, dict) else {}).get, fields)
        row += (
            result.status,
            error and error.message,
            error and error.kind,
            result.cost_usd,
            result.model_calls,
            result.tool_calls,
            result.tool_errors,
            result.input_tokens,
            result.output_tokens,
            result.row,
            result.version,
            result.model,
        )
        if fields is not None:
            row.append(None if isinstance(output, dict) and output.keys() <= known else output)
        if rated:
            row.append(result.ratings)
        return row

    header = [*columns, *distinct([*outputs, *_OWN_COLUMNS, *extras], beside=columns)]
    kinds: list[type | None] = [None] * (len(columns) + len(outputs))
    return Table(
        header, [*kinds, *_OWN_COLUMNS.values(), *[str] * len(extras)], map(cells, results)
    )


def as_text(cell: object) -> str:
    return cell if isinstance(cell, str) else codec.dumps(cell).decode()


def write_delimited(file: BinaryIO, table: Table, separator: str) -> None:
    # Without the byte-order mark, Excel reads the file in the system's code page.
    file.write(b"\xef\xbb\xbf")
    text = io.TextIOWrapper(file, "utf-8", errors="backslashreplace", newline="")
    writer = csv.writer(text, delimiter=separator)
    writer.writerow(map(_inert, table.header))
    writer.writerows(map(_inert, cells) for cells in table.rows)
    text.detach()


def _inert(cell: object) -> object:
    """The cell in a form that a spreadsheet will not evaluate."""
    if isinstance(cell, str):
        return f"'{cell}" if _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell) else cell
    return cell if cell is None or type(cell) in (int, float) else as_text(cell)
