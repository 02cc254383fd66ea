"""Results to a file, in the format that its extension names, all or nothing."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from msgspec.structs import replace

from turnmill import codec
from turnmill.errors import InputError
from turnmill.rows.parquet import require_pyarrow, write_parquet
from turnmill.rows.records import Result
from turnmill.rows.table import tabulate, write_delimited
from turnmill.rows.xlsx import MAX_ROWS, too_many_rows, write_xlsx

StrPath = str | os.PathLike[str]
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet")


def check_destination(path: StrPath, source: Path | None = None) -> None:
    """Refuse now what would otherwise fail, or destroy the input, when the work is done."""
    with _explained(path):
        target = _target(path)
        _format(path)
        if source is not None and target.exists() and _is_same(target, _resolve(source)):
            raise InputError(f"{path} is the input. Choose another name for the results.")
        tempfile.TemporaryFile(dir=target.parent).close()


def check_capacity(path: StrPath, rows: int) -> None:
    """Refuse a format that cannot hold this many rows."""
    if _format(path) == ".xlsx" and rows > MAX_ROWS:
        raise too_many_rows()


def write_results(
    path: StrPath,
    results: Iterable[Result[Any]],
    *,
    columns: Sequence[str],
    fields: Sequence[str] | None,
    rated: bool = False,
) -> int:
    """Write results and return how many. `columns` are the input's, `fields` the output's."""
    count = 0

    def records() -> Iterator[Result[Any]]:
        nonlocal count
        for result in results:
            count += 1
            dump = getattr(result.output, "model_dump", None)
            yield replace(result, output=dump(mode="json")) if dump else result

    suffix = _format(path)
    if suffix in (".jsonl", ".ndjson"):
        return write_lines(path, records())
    with _replacing(path) as file:
        table = tabulate(records(), columns, fields, rated)
        if suffix == ".json":
            _write_array(file, records())
        elif suffix == ".xlsx":
            write_xlsx(file, table)
        elif suffix == ".parquet":
            write_parquet(file, table)
        else:
            write_delimited(file, table, "\t" if suffix == ".tsv" else ",")
    return count


def write_lines(path: StrPath, records: Iterable[object]) -> int:
    """Write JSON Lines and return how many."""
    count = 0
    with _replacing(path) as file:
        for record in records:
            file.write(codec.dumps(record) + b"\n")
            count += 1
    return count


def _write_array(file: BinaryIO, records: Iterable[object]) -> None:
    file.write(b"[")
    for index, record in enumerate(records):
        file.write((b",\n" if index else b"\n") + codec.dumps(record))
    file.write(b"\n]\n")


def _format(path: StrPath) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in _SUFFIXES:
        raise InputError(
            f"{path}: the extension chooses the format of the results. "
            "Use .jsonl, .json, .csv, .tsv, .xlsx or .parquet."
        )
    if suffix == ".parquet":
        require_pyarrow(str(path))
    return suffix


def _resolve(path: StrPath) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111


def _is_same(target: Path, source: Path) -> bool:
    return source.exists() and target.samefile(source)


def _target(path: StrPath) -> Path:
    """The file to replace. Links are followed, so that they survive."""
    target = _resolve(path)
    if not target.parent.is_dir():
        raise InputError(f"{path}: there is no folder {target.parent}. Create it first.")
    if target.exists() and not target.is_file():
        kind = "a folder" if target.is_dir() else "not a regular file"
        raise InputError(f"{path} is {kind}. Name a file for the results.")
    if target.exists() and not os.access(target, os.W_OK):
        raise InputError(f"{path} is read-only. Choose another name for the results.")
    return target


@contextmanager
def _explained(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror or error}. Choose another place."
        ) from error


@contextmanager
def _replacing(path: StrPath) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete and on disk."""
    with _explained(path):
        target = _target(path)
        draft = target.with_name(f".turnmill-{secrets.token_hex(6)}.tmp")
        try:
            with draft.open("xb") as file:
                with suppress(FileNotFoundError, PermissionError):
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
