"""An input, read once and checked whole before any of it is stored."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from tempfile import SpooledTemporaryFile
from typing import Any

from msgspec import Struct, msgpack

from turnmill import codec
from turnmill.agents.intake import RowOpener
from turnmill.agents.member import AnyAgent
from turnmill.api.keying import Keying, Occurrences
from turnmill.errors import InputError
from turnmill.rows import Row, find_column
from turnmill.rows.columns import listing

_CHUNK_ROWS = 5000
_CHUNK_BYTES = 4_000_000
_MOST_NAMED = 5


class SpooledRow(Struct, array_like=True):
    """A row as the ledger will hold it. `files` are the digests of its attachments."""

    number: int
    place: str
    input: bytes
    opening: bytes
    files: list[str]
    formatted: bool
    identity: str | None = None


class Chunk(Struct, array_like=True):
    entries: list[SpooledRow] = []
    files: dict[str, bytes] = {}


class Spool:
    """Whether an input continues a batch is known only at its end, and it may be a pipe."""

    def __init__(self) -> None:
        self.count = 0
        self._file = SpooledTemporaryFile(_CHUNK_BYTES)  # noqa: SIM115  See `close`.
        self._sizes: list[int] = []

    def __iter__(self) -> Iterator[Chunk]:
        self._file.seek(0)
        for size in self._sizes:
            yield msgpack.decode(self._file.read(size), type=Chunk)

    def entries(self) -> Iterator[SpooledRow]:
        return (entry for chunk in self for entry in chunk.entries)

    def close(self) -> None:
        self._file.close()

    def fill(self, rows: Iterable[Row], agent: AnyAgent[Any], keying: Keying) -> None:
        intake, chunk, size = RowOpener(agent), Chunk(), 0
        usable, problem = False, ""
        with closing(_KeyCheck(keying)) as keys:
            for self.count, row in enumerate(rows, 1):
                opening, files = intake.open(row)
                if not opening.problem:
                    usable = True
                elif not problem:
                    problem = f"{row.place}: {opening.problem}"
                stored = codec.dumps(row.data), codec.dumps(opening)
                place = codec.printable(row.place)
                entry = SpooledRow(self.count, place, *stored, [*files], bool(opening.formats))
                entry.identity = keys.identify(row) if keying.key else None
                chunk.entries.append(entry)
                size += len(entry.input) + len(entry.opening)
                if files:
                    size += sum(len(files[digest]) for digest in files.keys() - chunk.files.keys())
                    chunk.files |= files
                if len(chunk.entries) >= _CHUNK_ROWS or size >= _CHUNK_BYTES:
                    self._write(chunk)
                    chunk, size = Chunk(), 0
            self._write(chunk)
            keys.conclude(self)
        if not usable:
            raise InputError(f"No row can be made into a prompt. {problem}")

    def _write(self, chunk: Chunk) -> None:
        if chunk.entries:
            self._sizes.append(self._file.write(msgpack.encode(chunk)))


class _KeyCheck:
    def __init__(self, keying: Keying) -> None:
        self._keying, self._seen = keying, Occurrences()
        self._blank: list[str] = []
        self._repeated: dict[str, str] = {}
        self._blanks = self._repeats = 0
        self._columns_found = False
        self._first: Row | None = None

    def identify(self, row: Row) -> str | None:
        self._first = self._first or row
        if (identity := self._keying.by_key(row.data)) is None:
            self._blanks += 1
            self._blank += [row.place] if self._blanks <= _MOST_NAMED else []
            return None
        self._columns_found = True
        if self._seen.count(identity) > 1:
            self._repeats += 1
            if len(self._repeated) < _MOST_NAMED:
                values = (str(row.data[find_column(row.data, c) or c]) for c in self._keying.key)
                self._repeated[identity] = ", ".join(values)[:80]
        return identity

    def conclude(self, spool: Spool) -> None:
        key = listing(self._keying.key)
        if self._first and not self._columns_found:
            row = self._first.data
            if missing := [name for name in self._keying.key if find_column(row, name) is None]:
                raise InputError(
                    f"The key {missing[0]!r} is not a column. The columns are {listing([*row])}."
                )
        if self._blanks:
            raise InputError(
                f"The key {key} is blank in {self._blanks:,} of the rows: {'; '.join(self._blank)}"
                f"{'; …' * (self._blanks > _MOST_NAMED)}. Fill it in, or remove those rows."
            )
        if self._repeats:
            places: dict[str | None, list[str]] = {identity: [] for identity in self._repeated}
            for entry in spool.entries():
                if entry.identity in places and len(places[entry.identity]) < _MOST_NAMED:
                    places[entry.identity].append(entry.place)
            named = (f"{value} ({' and '.join(places[i])})" for i, value in self._repeated.items())
            raise InputError(
                f"The key {key} is repeated in {self._repeats:,} of the rows: {'; '.join(named)}. "
                "Remove the repeats, or add a column to the key."
            )

    def close(self) -> None:
        self._seen.close()
