"""Rows from a spreadsheet: xlsx, and the older and open formats that calamine also reads."""

import zipfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    MergedCellsNotSupported,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from turnmill.errors import InputError
from turnmill.rows.columns import fold, listing
from turnmill.rows.grid import HEAD_ROWS, is_blank, likely_header, name_cells, named_header
from turnmill.rows.records import Row
from turnmill.rows.source import Source
from turnmill.rows.values import to_row

# A sheet is held in memory, and a small archive can unpack to a thousand times its size.
MAX_UNPACKED_BYTES = 1_000_000_000


def read_workbook(source: Source, file: BinaryIO) -> Iterator[Row]:
    _check_size(source, file)
    try:
        with CalamineWorkbook.from_filelike(file) as book:
            sheet = _choose_sheet(source, book)
    except PasswordError:
        raise InputError(f"{source.label} has a password. Save a copy without it.") from None
    except CalamineError as error:
        raise InputError(
            f"{source.label} cannot be read as a workbook ({error}). Save the sheet as CSV."
        ) from None
    if sheet is None:
        return
    head = _head(sheet)
    header = named_header(head, source.wanted) if source.wanted else None
    placed = (
        (f"{source.label}, sheet {sheet.name!r}, row {number}", cells)
        for number, cells in enumerate(_cells(sheet), 1)
    )
    for row in name_cells(source, placed, likely_header(head) if header is None else header):
        yield to_row(row.data, row.place)


def _check_size(source: Source, file: BinaryIO) -> None:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"{source.label} unpacks to more than 1 GB. Save the sheet as CSV.")
    file.seek(0)


def _choose_sheet(source: Source, book: CalamineWorkbook) -> CalamineSheet | None:
    """The sheet asked for, else the only visible one with the prompt's columns."""
    if source.sheet is not None:
        names = [name for name in book.sheet_names if fold(name) == fold(source.sheet)]
        if not names:
            raise InputError(
                f"{source.label} has no sheet {source.sheet!r}. "
                f"Its sheets are {listing(book.sheet_names)}."
            )
    else:
        names = [
            it.name
            for it in book.sheets_metadata
            if it.typ == SheetTypeEnum.WorkSheet and it.visible == SheetVisibleEnum.Visible
        ]
    sheets = [_load(book, name) for name in names]
    sheets = [sheet for sheet in sheets if sheet.height]
    fitting = [it for it in sheets if named_header(_head(it), source.wanted) is not None]
    if len(fitting) > 1:
        raise InputError(
            f"{source.label}: the rows could be on any of the sheets "
            f"{listing([sheet.name for sheet in fitting])}. Choose one with --sheet."
        )
    return next(iter(fitting or sheets), None)


def _load(book: CalamineWorkbook, name: str) -> CalamineSheet:
    try:
        return book.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:
        return book.get_sheet_by_name(name, load_merged_cells=False)


def _head(sheet: CalamineSheet) -> list[list[Any]]:
    first = sheet.start[0] if sheet.start else 0
    return list(islice(_cells(sheet), first + HEAD_ROWS))


def _cells(sheet: CalamineSheet) -> Iterator[list[Any]]:
    """The sheet's rows, where a cell that is merged down several rows counts in each of them."""
    # Rows are given from the top of the sheet, but columns from the first that is used.
    margin = sheet.start[1] if sheet.start else 0
    merges: dict[int, list[tuple[int, int]]] = {}
    with suppress(MergedCellsNotSupported):
        for (top, left), (bottom, _) in sheet.merged_cell_ranges:
            if bottom > top and 0 <= left - margin < sheet.width:
                merges.setdefault(top, []).append((left - margin, bottom))
    carried: list[tuple[int, int, object]] = []
    rows: Iterator[list[Any]] = sheet.iter_rows(preserve_errors=True)
    for index, stored in enumerate(rows):
        cells = [cell if type(cell) is str else _as_typed(cell) for cell in stored]
        if carried and not is_blank(cells):
            carried = [merge for merge in carried if merge[1] >= index]
            for column, _, value in carried:
                cells[column] = value
        carried += [(column, bottom, cells[column]) for column, bottom in merges.get(index, ())]
        yield cells


def _as_typed(cell: object) -> object:
    if isinstance(cell, float):
        # Every number is stored as a float, of which a spreadsheet shows 15 digits.
        return int(cell) if cell.is_integer() and abs(cell) < 2**53 else float(f"{cell:.15g}")
    return cell.value if isinstance(cell, CellError) else cell
