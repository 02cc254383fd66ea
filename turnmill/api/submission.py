"""Recording a batch, or finding that it is one to continue. Either is all or nothing."""

import hashlib
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, TypedDict

from turnmill import codec
from turnmill.agents.definition import Definition
from turnmill.agents.member import AnyAgent
from turnmill.api import economy
from turnmill.api.budgets import check_budget
from turnmill.api.loader import Loader
from turnmill.errors import InputError, TurnmillError
from turnmill.ledger import allowances, batches, control, holds, tallies
from turnmill.ledger.batches import StoredBatch
from turnmill.ledger.database import Database
from turnmill.ledger.transaction import Transaction
from turnmill.rows import Row, Rows, read_rows

Source = str | os.PathLike[str] | Iterable[Any]

LARGE_BATCH = 1000
_CEILINGS = {"rpm": "requests", "input_tpm": "input_tokens", "output_tpm": "output_tokens"}
_NAME = re.compile(r"\w[\w.-]{0,199}")


class SubmitOptions(TypedDict, total=False):
    """
    name: The batch's name. By default it comes from the agent's name and the input's.
    new: Start afresh, though a batch of that name exists.
    limit: Take only the first rows.
    budget: A ceiling, in dollars, on what the provider can bill.
    priority: This batch's share of a fleet against others', from 1 (the default) to 1000.
    rpm, input_tpm, output_tpm: Limits a minute on requests and tokens, below the provider's.
    economy: Send model calls through Message Batches, at half price and in up to a day a turn.
    encoding: The input's character encoding, if it is not detected.
    sheet: The sheet of a workbook.
    query: The SQL that gives the rows, when the input is a database URL.
    """

    name: str | None
    new: bool
    limit: int | None
    budget: float | None
    priority: int | None
    rpm: int | None
    input_tpm: int | None
    output_tpm: int | None
    economy: bool
    encoding: str | None
    sheet: str | None
    query: str | None


@dataclass(frozen=True)
class Confirmation:
    """Something to put to the user. With nobody to ask, a `risky` one is answered with no."""

    text: str
    risky: bool


@dataclass
class Submitted:
    batch: StoredBatch
    continued: bool
    added: int
    notes: list[str] = field(default_factory=list)


# Raises to decline.
Confirm = Callable[[Confirmation], None]


def record(
    database: Database,
    agent: AnyAgent[Any],
    source: Source,
    options: SubmitOptions,
    confirm: Confirm,
    *,
    rehearsal: bool = False,
    check_size: Callable[[int], None] = lambda rows: None,
) -> Submitted:
    """A `rehearsal` starts no rows by itself, and lasts until the batch is submitted for real."""
    definition = Definition.of(agent)
    budget = check_budget(definition, options.get("budget"))
    _check_range(options, "limit", batches.MAX_ROWS)
    _check_range(options, "priority", 1000)
    for option in _CEILINGS:
        _check_range(options, option, 10**12)
    if options.get("economy"):
        economy.check(definition)
    reader = read_rows(
        source,
        agent.columns,
        encoding=options.get("encoding"),
        sheet=options.get("sheet"),
        query=options.get("query"),
    )
    rows: Iterator[Row] = islice(reader, options.get("limit"))
    first = next(rows)
    name = options.get("name") or _default_name(agent.name, reader, first)
    if not _NAME.fullmatch(name):
        raise InputError(f"{name!r} cannot be a batch's name. Use letters, digits, -, _ and dots.")

    with database.exclusive(f"batch {name}"):
        old = database.read(batches.named, name)
        continued = old is not None and not options.get("new")
        if old and continued:
            batch, definition = old, _same_definition(database, old, definition)
            if rehearsal and not old.options.rehearsal:
                raise InputError(
                    f"Batch {name} has already been started. See what it costs with "
                    f"`turnmill status {name}`, or estimate another with --name."
                )
            if budget is None and old.budget is not None:
                check_budget(definition, 1)
        else:
            if old:
                _confirm_repeats(database, old, confirm)
            batch = _begin(database, name, definition, agent)
        loader = Loader(database, batch, agent)
        try:
            total = loader.load(chain([first], rows))
            check_size(total)
            added = total - batch.total
            how = batch.options
            to_start = total if how.rehearsal else added
            ceiling = batch.budget if budget is None else budget
            if to_start >= LARGE_BATCH and ceiling is None and not rehearsal:
                text = f"This runs {to_start:,} rows with no --budget, so nothing caps the bill."
                confirm(Confirmation(text, risky=False))
            notes = list(reader.notes)
            if to_start and (how.economy or options.get("economy")):
                notes.append(economy.forecast(definition, to_start, ceiling))
            control.settle(database, batch.id)
            with database.writing() as tx:
                if old and not continued:
                    _retire(tx, old)
                columns = [*batches.input_columns(tx, batch.id), *reader.columns]
                stored = {"definition": codec.dumps(definition), "name": name, "total": total}
                batches.amend(
                    tx, batch.id, columns=codec.dumps([*dict.fromkeys(columns)]), **stored
                )
                batches.amend(tx, batch.id, column_types=reader.types)
                _activate(tx, batch.id, options, budget, rehearsal, reader.location)
                made = batches.get(tx, batch.id)
        except BaseException:
            _undo(database, batch)
            raise
    # Only now can no worker send another wave of the old batch.
    if old and not continued:
        notes += economy.call_off(database, old.id)
    return Submitted(made, continued, added, notes)


def _check_range(options: SubmitOptions, name: str, most: int) -> None:
    value = options.get(name)
    if value is not None and not (isinstance(value, int) and 1 <= value <= most):
        raise InputError(f"The {name} must be a whole number from 1 to {most:,}, not {value!r}.")


def _default_name(agent: str, reader: Rows, first: Row) -> str:
    stem = re.sub(r"[^\w-]+", "-", reader.name).strip("-")[:100]
    name = f"{agent}-{stem or 'rows'}"
    if reader.location:
        return name
    # Rows that come from no file are told apart by their first, so that more can be appended.
    return f"{name}-{hashlib.sha256(codec.dumps(first.data)).hexdigest()[:8]}"


def _same_definition(database: Database, batch: StoredBatch, definition: Definition) -> Definition:
    if batch.state == "cancelled":
        raise InputError(
            f"Batch {batch.name} was cancelled. Take it up again with `turnmill retry "
            f"{batch.name}`, or start afresh with --new."
        )
    frozen = database.read(batches.definition, batch.id)
    if changes := list(definition.changes_since(frozen)):
        raise InputError(
            f"Batch {batch.name} exists, and its agent has changed since: {'; '.join(changes)}. "
            "Start afresh with --new, or keep both with --name."
        )
    return frozen.reached_as(definition)


def _confirm_repeats(database: Database, old: StoredBatch, confirm: Confirm) -> None:
    if effects := database.read(tallies.side_effects, old.id):
        text = (
            f"Batch {old.name} has made {effects:,} tool calls with side effects, "
            "and starting afresh would repeat them."
        )
        confirm(Confirmation(text, risky=True))


def _begin(
    database: Database, name: str, definition: Definition, agent: AnyAgent[Any]
) -> StoredBatch:
    draft = f"~{name}"
    if abandoned := database.read(batches.named, draft):
        control.remove(database, abandoned.id)
    frozen = codec.dumps(definition)
    return database.write(
        batches.create, draft, agent.name, definition.queue, frozen, agent.first_step
    )


def _retire(tx: Transaction, old: StoredBatch) -> None:
    """The old batch stops, and keeps its results under another name."""
    if tallies.totals(tx, [old.id])[old.id].ended < old.total:
        control.cancel(tx, old.id)
    batches.amend(tx, old.id, name=f"{old.name}~{old.id}")


def _activate(
    tx: Transaction,
    id: int,
    options: SubmitOptions,
    budget: int | None,
    rehearsal: bool,
    path: str | None,
) -> None:
    batch = batches.get(tx, id, lock=True)
    if budget is not None:
        allowances.set_budget(tx, id, budget)
    if priority := options.get("priority"):
        batches.amend(tx, id, priority=priority)
    how = batch.options
    if how.rehearsal and not rehearsal:
        holds.end_rehearsal(tx, id)
    how.rehearsal, how.revision = rehearsal, zlib.crc32(codec.dumps(batches.definition(tx, id)))
    # What a later command leaves out stays as it was.
    how.source = path or how.source
    how.economy |= options.get("economy", False)
    given: dict[str, Any] = {name: options.get(option) for option, name in _CEILINGS.items()}
    how.ceilings = (how.ceilings or {}) | {k: v for k, v in given.items() if v} or None
    batches.amend(tx, id, options=codec.dumps(how))
    if batch.state in ("loading", "ended"):
        batches.amend(tx, id, state="active")
    else:
        control.resume(tx, id)


def _undo(database: Database, batch: StoredBatch) -> None:
    # The last transaction may have been applied though its reply was lost, so look before undoing.
    # What cannot be cleared now is invisible, and the next submit clears it.
    with suppress(TurnmillError):
        now = database.read(batches.get, batch.id)
        if now.state == "loading":
            control.remove(database, batch.id)
        else:
            database.write(batches.drop_rows_after, batch.id, now.total)
