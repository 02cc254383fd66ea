"""Finding a batch's rows by what they say, and by what became of them.

There is no index of words, which every commit would have to keep. A search scans, in the database,
so that it takes no lock and leaves Python's threads to the workers.
"""

from collections.abc import Collection, Iterable, Iterator
from functools import cache
from typing import Any

from msgspec import Struct
from sqlalchemy import ColumnElement, Select, Text, cast, func, literal_column, or_, select, true

from turnmill import codec
from turnmill.ledger import id_sql, ids
from turnmill.ledger.tables import rows, runs
from turnmill.ledger.transaction import Transaction, within

# Up to this many runs are looked up one by one. More are scanned, with all of their batch.
NEAR = 2000


class Criteria(Struct, frozen=True, kw_only=True):
    """`text` is in the input or the output. The output's `field`, or all of it, is `value`."""

    text: str = ""
    status: str | None = None
    kind: str | None = None
    field: str = ""
    value: str | None = None
    tool_errors: bool = False

    @property
    def needs_run(self) -> bool:
        """Whether a row that has not started is ruled out."""
        return bool(self.status or self.kind or self.tool_errors or self.value is not None)

    @property
    def needs_content(self) -> bool:
        """Whether it takes more than a row's status and kind of error to tell."""
        return bool(self.text or self.tool_errors or self.value is not None)


class Span(Struct, frozen=True):
    """The first `limit` hits among these rows, which may count down."""

    batch: int
    rows: range
    limit: int

    def first(self, found: Iterable[int]) -> list[int]:
        return sorted(set(found), reverse=self.rows.step < 0)[: self.limit]


def by_input(tx: Transaction, span: Span, criteria: Criteria, names: Collection[str]) -> list[int]:
    """The rows that meet the criteria with the text in their input, and a few that only seem to.

    `names` are those of the columns and fields, which a search must not find.
    """
    query = select(rows.c.key).where(_says(tx, rows.c.input, criteria.text, names))
    if criteria.needs_run:
        query = query.where(_its_run(*_conditions(tx, criteria)))
    return _first(tx, span, query, rows.c.key)


def by_run(tx: Transaction, span: Span, criteria: Criteria, names: Collection[str]) -> list[int]:
    """Likewise those with the text, if there is one, in their answer."""
    wanted = [*_conditions(tx, criteria), _says(tx, runs.c.output, criteria.text, names)]
    if criteria.status in ("failed", "cancelled") and not criteria.needs_content:
        unsuccessful = runs.c.error_kind.is_not(None), runs.c.member == ""
        return _first(
            tx, span, select(runs.c.row_key).where(*unsuccessful, *wanted), runs.c.row_key
        )
    if len(span.rows) <= NEAR:
        return _first(tx, span, select(rows.c.key).where(_its_run(*wanted)), rows.c.key)
    # Written so that the planner must scan the runs, and look up the rows of only their hits.
    keeps = rows.c.kept_in == span.batch, rows.c.home == runs.c.row_key
    keeper = select(rows.c.key).where(*keeps).limit(1).correlate(runs).scalar_subquery()
    found = []
    for batch in {span.batch, *_home_batches(tx, span.batch)}:
        of_batch = within(runs.c.id, ids.batch_range(batch))
        if criteria.tool_errors:
            of_batch = within(runs.c.row_key, ids.key_range(batch))
        roots = of_batch, runs.c.member == ""
        key = (runs.c.row_key if batch == span.batch else keeper).label("key")
        hits = select(key).where(*roots, *wanted).cte().prefix_with("MATERIALIZED")
        found += _first(tx, span, select(hits.c.key), hits.c.key)
    return span.first(found)


def unstarted(tx: Transaction, span: Span, text: str, names: Collection[str]) -> list[int]:
    """Of rows that are yet to be admitted, those that say this and keep no result."""
    open = rows.c.kept_in.is_(None) | rows.c.following
    query = select(rows.c.key).where(open, _says(tx, rows.c.input, text, names))
    return _first(tx, span, query, rows.c.key)


def _its_run(*wanted: ColumnElement[bool]) -> ColumnElement[bool]:
    return select(runs.c.id).where(id_sql.ITS_RUN, *wanted).exists()


def _home_batches(tx: Transaction, batch: int) -> Iterator[int]:
    """The batches whose runs answer some of this one's rows, by one leap of an index each."""
    homes, found = select(rows.c.home).where(rows.c.kept_in == batch).order_by(rows.c.home), -1
    while home := tx.scalar(homes.where(rows.c.home >= ids.row_key(found + 1, 0)).limit(1)):
        yield (found := ids.batch_of_key(home))


def _first(tx: Transaction, span: Span, query: Select[Any], key: ColumnElement[int]) -> list[int]:
    if not span.rows:
        return []
    low, high = sorted(ids.row_key(span.batch, span.rows[end]) for end in (0, -1))
    query = query.where(key.between(low, high)).order_by(key if span.rows.step > 0 else key.desc())
    return [*map(ids.row_number, tx.scalars(query.limit(span.limit)))]


def _conditions(tx: Transaction, criteria: Criteria) -> Iterator[ColumnElement[bool]]:
    if criteria.status in ("running", "waiting"):
        yield runs.c.state == "open"
        yield runs.c.holds > 0 if criteria.status == "waiting" else runs.c.holds == 0
    elif criteria.status:
        yield runs.c.state == criteria.status
    if criteria.kind:
        yield runs.c.error_kind == criteria.kind
    if criteria.tool_errors:
        yield runs.c.tool_errors > literal_column("0")  # As its index is spelt.
    if criteria.value is not None:
        start, value = f'"{_escaped(criteria.field)}":' * bool(criteria.field), criteria.value
        as_stored = f'{start}"{_escaped(value)}"', f"{start}{_escaped(value)}"
        yield _contains(tx, _text(tx, runs.c.output), *as_stored)


def _says(
    tx: Transaction, column: ColumnElement[bytes], text: str, names: Collection[str]
) -> ColumnElement[bool]:
    if not text:
        return true()
    stored = _text(tx, column)
    for name in [name for name in names if text.casefold() in name.casefold()][:20]:
        stored = func.replace(stored, f'"{_escaped(name)}":', "")
    # Beside a lone surrogate, every character that is not ASCII is stored as an escape.
    return _contains(tx, stored, _escaped(text), *([] if text.isascii() else ["\\ud"]))


def _text(tx: Transaction, column: ColumnElement[bytes]) -> ColumnElement[str]:
    return func.convert_from(column, "UTF8") if tx.on_postgres else cast(column, Text)


def _escaped(text: str) -> str:
    return codec.dumps(text).decode()[1:-1]


def _contains(tx: Transaction, stored: ColumnElement[str], *texts: str) -> ColumnElement[bool]:
    """Whether it holds any of the texts, in any case, whatever the database's locale."""
    folded = [text.casefold() for text in texts]
    spellings = sorted({*folded, *map(str.lower, texts), *(f.replace("ss", "ß") for f in folded)})
    if tx.on_postgres and len(spellings) == 1 and spellings[0].isascii():
        return func.strpos(func.lower(stored.collate("C")), spellings[0]) > 0
    if tx.on_postgres:
        return stored.regexp_match("|".join(map(_regex, spellings)))
    return or_(*(_like(stored, spelling) for spelling in spellings))


def _regex(text: str) -> str:
    def spelt(form: str) -> str:
        return f"\\{form}" if form.isascii() and not form.isalnum() else form

    return "".join(f"(?:{'|'.join(map(spelt, _forms(character)))})" for character in text)


def _like(stored: ColumnElement[str], text: str) -> ColumnElement[bool]:
    """SQLite's LIKE is quick, but knows only ASCII's cases. GLOB checks the rest."""

    def loosely(character: str) -> str:
        if character in "%_^":
            return f"^{character}"
        return character if character.isascii() or len(_forms(character)) == 1 else "_"

    def exactly(character: str) -> str:
        forms = _forms(character)
        return f"[{forms}]" if len(forms) > 1 or character in "*?[" else character

    like: ColumnElement[bool] = stored.like(f"%{''.join(map(loosely, text))}%", escape="^")
    if all(loosely(character) in "_ " for character in text):
        like = or_(*(stored.like(f"%{form}%") for form in _forms(text[0])))
    glob = stored.bool_op("GLOB")(f"*{''.join(map(exactly, text))}*")
    return like if text.isascii() else like & glob


def _forms(character: str) -> str:
    return _cases().get(character.casefold(), character)


@cache
def _cases() -> dict[str, str]:
    """The characters that fold alike, by what they fold to."""
    alike: dict[str, str] = {}
    for character in map(chr, range(0x1F000)):
        if (folded := character.casefold()) != character:
            alike[folded] = alike.get(folded, folded * (len(folded) == 1)) + character
    return alike
