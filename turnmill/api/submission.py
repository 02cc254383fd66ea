"""Recording a batch, or finding that it is one to continue. Either is all or nothing."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from turnmill import codec
from turnmill.agents.definition import Definition
from turnmill.agents.member import AnyAgent, key_columns
from turnmill.agents.sight import Sight
from turnmill.api import economy, indexes, loader
from turnmill.api.activation import activate
from turnmill.api.budgets import check_budget
from turnmill.api.continuation import continues
from turnmill.api.keying import Keying, space_of
from turnmill.api.matcher import AgentChanged, Matcher, Terms, edition
from turnmill.api.options import SubmitOptions, check, max_age
from turnmill.api.repeat_check import RepeatCheck, acting_tools
from turnmill.api.spool import Spool
from turnmill.errors import InputError, TurnmillError
from turnmill.ledger import (
    batches,
    control,
    deletion,
    effects,
    erasure,
    handover,
    keys,
    leases,
    tallies,
)
from turnmill.ledger.batches import RowCounts, StoredBatch
from turnmill.ledger.database import Database
from turnmill.ledger.notices import Receiver
from turnmill.ledger.transaction import Transaction
from turnmill.rows import Row, Rows, read_rows

Source = str | os.PathLike[str] | Iterable[Any]

LARGE_BATCH = 1000
_NAME = re.compile(r"\w[\w.-]{0,199}")


class AlreadyStarted(InputError):
    def __init__(self, batch: StoredBatch) -> None:
        super().__init__(
            f"Batch {batch.name} has already been started. See what it costs with "
            f"`turnmill status {batch.name}`, or estimate another with --name."
        )
        self.batch = batch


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
    # None where there was nothing to compare the rows with, or the batch merely goes on.
    counts: RowCounts | None = None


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
    trial: bool = False,
    check_size: Callable[[int], None] = lambda rows: None,
) -> Submitted:
    """A `rehearsal` starts no rows by itself, and lasts until the batch is submitted for real.

    A `trial` shares nothing with other batches: no rows, no results and no effects.
    """
    definition = Definition.of(agent)
    budget = check_budget(definition, options.get("budget"))
    receiver = check(options)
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

    with database.exclusive(f"batch {name}"), closing(Spool()) as spool:
        submission = _Submission(
            database, agent, definition, name, options, receiver, reader, first, rehearsal, trial
        )
        spool.fill(chain([first], rows), agent, submission.keying)
        check_size(spool.count)
        return submission.store(spool, budget, confirm)


def _default_name(agent: str, reader: Rows, first: Row) -> str:
    name = f"{agent}-{reader.stem or 'rows'}"
    if reader.location:
        return name
    # Rows that come from no file are told apart by their first, so that more can be appended.
    return f"{name}-{hashlib.sha256(codec.dumps(first.data)).hexdigest()[:8]}"


def _draft(name: str) -> str:
    """A batch's name while it is being loaded."""
    return f"~{name}"


class _Submission:
    """One command's rows on their way into the ledger. `old` is the batch that has its name now."""

    def __init__(
        self,
        database: Database,
        agent: AnyAgent[Any],
        definition: Definition,
        name: str,
        options: SubmitOptions,
        receiver: Receiver | None,
        reader: Rows,
        first: Row,
        rehearsal: bool,
        trial: bool,
    ) -> None:
        self._database, self._agent, self._definition = database, agent, definition
        self._name, self._options, self._reader = name, options, reader
        self._receiver, self._rehearsal, self._trial = receiver, rehearsal, trial
        self._erased: list[int] = []
        self._acting = [] if trial else acting_tools(agent)
        with database.reading() as tx:
            self._old = old = batches.named(tx, name)
            self._abandoned = batches.named(tx, _draft(name))
            salt, used_keys = effects.salt(tx), keys.used(tx, agent.name)
        self._terms = Terms(
            name,
            old.options.afresh_since if old else 0,
            options.get("new", False),
            options.get("keep_results", False),
            max_age(options),
        )
        self._frozen = self._unchanged(old) if old and not self._terms.new else None
        given = key_columns(options.get("key")) or agent.key
        key = given or (old.options.key if old else []) or reader.key or []
        space = space_of(key, used_keys, first.data)
        self.keying = Keying(salt, agent.name, key, space, name, Sight(agent))

    def store(self, spool: Spool, budget: int | None, confirm: Confirm) -> Submitted:
        database, old = self._database, self._old
        with ExitStack() as stack:
            if not self._trial and (old or self.keying.key):
                stack.enter_context(database.exclusive(f"agent {self._agent.name}"))
            batch = self._to_continue(spool, budget) or self._begin(confirm)
            continued = batch is old
            try:
                matcher = self._load(batch, spool) if spool.count > batch.total else None
                notes = self._announce(batch, spool.count, matcher, budget, confirm)
                if continued:
                    control.settle(database, batch.id)
                if matcher or batch.options.counts:
                    # What a killed command left running can then be taken over.
                    database.write(leases.expire_dead, database)
                notes += database.write(self._publish, batch, spool.count, matcher, budget)
            except BaseException:
                self._undo(batch)
                raise
            if self.keying.key and not self._trial:
                # Now, so that tomorrow's first call need not wait for it.
                indexes.index_rows(database, self.keying)
        # Only now can no worker send another wave of the old batch.
        if old and self._terms.new:
            notes += economy.call_off(database, old.id)
        made = database.read(batches.get, batch.id)
        counts = (
            matcher.counts if matcher else batch.options.counts if batch.options.rehearsal else None
        )
        return Submitted(made, continued, made.total - batch.total, notes, counts)

    def _unchanged(self, old: StoredBatch) -> Definition | None:
        """The old batch's definition, if this agent may go on with it."""
        frozen = self._database.read(batches.definition, old.id)
        changes = list(self._definition.changes_since(frozen))
        if frozen.name != self._definition.name or old.options.trial != self._trial:
            raise InputError(
                f"Batch {old.name} exists, and is not a batch of this agent: "
                f"{'; '.join(changes) or 'one of them is a trial'}. Choose another --name."
            )
        if frozen.version != self._definition.version and not self._terms.keep_results:
            raise AgentChanged(old.name, changes)
        return None if changes else frozen

    def _to_continue(self, spool: Spool, budget: int | None) -> StoredBatch | None:
        old, frozen = self._old, self._frozen
        if not (old and frozen and continues(self._database, old, spool, self.keying, self._terms)):
            return None
        if old.state == "cancelled":
            raise InputError(
                f"Batch {old.name} was cancelled. Take it up again with `turnmill retry "
                f"{old.name}`, or start afresh with --new."
            )
        if self._rehearsal and not old.options.rehearsal:
            raise AlreadyStarted(old)
        self._definition = frozen.reached_as(self._definition)
        if budget is None and old.budget is not None:
            check_budget(self._definition, 1)
        return old

    def _begin(self, confirm: Confirm) -> StoredBatch:
        database, agent, draft = self._database, self._agent, _draft(self._name)
        if self._trial and self._old and (had := database.read(tallies.side_effects, self._old.id)):
            text = f"{self._name} has made {had:,} calls with side effects, and would repeat them."
            confirm(Confirmation(text, risky=True))
        if self._abandoned:
            deletion.discard(database, self._abandoned.id)
        return database.write(
            batches.create, draft, self._definition, agent.first_step, self.keying.origin
        )

    def _load(self, batch: StoredBatch, spool: Spool) -> Matcher | None:
        database, keying, matcher, check = self._database, self.keying, None, None
        if batch is self._old:
            matches = database.read(keys.is_native, keying.scheme, batch.id)
        else:
            matches = not self._trial and bool(keying.key or self._old)
        if matches:
            indexes.index_rows(database, keying)
            pilots = indexes.pilots(database, keying, self._definition)
            matcher = Matcher(database, batch.id, self._definition, keying, self._terms, pilots)
        indexes.index_once(database, keying.salt, [t for t in self._acting if t.once_per])
        lifted = self._options.get("repeat_side_effects") or batch.options.lifted_at
        if self._acting and not lifted:
            check = RepeatCheck(database, keying, self._acting)
        acts, afresh = bool(self._acting), self._terms.new and not self._trial
        self._erased = loader.load(database, batch, spool, keying, matcher, check, acts, afresh)
        return matcher

    def _announce(
        self,
        batch: StoredBatch,
        total: int,
        matcher: Matcher | None,
        budget: int | None,
        confirm: Confirm,
    ) -> list[str]:
        """What the user should know before anything is spent."""
        how, notes = batch.options, list(self._reader.notes)
        to_start = total - batch.total - (matcher.counts.kept if matcher else 0)
        if self._erased:
            notes.append(f"Rows that were erased, and are left empty: {len(self._erased):,}.")
        if how.rehearsal:
            to_start += batch.total - (how.counts.kept if how.counts else 0)
        if matcher and matcher.counts.new and self._acting and not self.keying.key:
            notes.append("With no --key, an edited row is a new one, and is acted on afresh.")
        ceiling = batch.budget if budget is None else budget
        if to_start >= LARGE_BATCH and ceiling is None and not self._rehearsal:
            text = f"This runs {to_start:,} rows with no --budget, so nothing caps the bill."
            confirm(Confirmation(text, risky=False))
        if to_start and (how.economy or self._options.get("economy")):
            notes.append(economy.forecast(self._definition, to_start, ceiling))
        return notes

    def _publish(
        self,
        tx: Transaction,
        loaded: StoredBatch,
        total: int,
        matcher: Matcher | None,
        budget: int | None,
    ) -> list[str]:
        id, keying, reader, terms = loaded.id, self.keying, self._reader, self._terms
        replaced = None if loaded is self._old else self._old
        if replaced:
            _retire(tx, replaced, stop=terms.new or self._trial)
        how = batches.get(tx, id, lock=True).options
        control.call_off(tx, self._erased, erasure.ENDING)
        how.key, how.trial, how.source = (
            list(keying.key),
            self._trial,
            reader.location or how.source,
        )
        if loaded is not self._old:
            how.afresh_since = id if terms.new else terms.afresh_since
            how.prompt_source = keying.sight.source
        if matcher:
            how.counts = matcher.counts.plus(how.counts)
            if matcher.accepted:
                how.accepts = {
                    edition(self._definition.version, how.prompt_source): matcher.accepted
                }
            handover.count_kept(tx, matcher.kept, matcher.failed)
            keys.mark(tx, keying.scheme, id, 0, native=True)
            if keying.key:
                keys.note_use(tx, keying.agent, keying.key, keying.space)
        for tool in (tool for tool in self._acting if tool.once_per and loaded is not self._old):
            keys.mark(tx, indexes.once_scheme(keying.salt, tool), id, total, native=True)
        batches.amend(
            tx,
            id,
            name=self._name,
            definition=self._definition,
            options=how,
            total=total,
            columns=[*dict.fromkeys([*batches.input_columns(tx, id), *reader.columns])],
            column_types=reader.types,
        )
        return activate(
            tx,
            id,
            self._options,
            budget,
            rehearsal=self._rehearsal,
            linked=loaded.total,
            replaces=replaced,
            receiver=self._receiver,
        )

    def _undo(self, batch: StoredBatch) -> None:
        # The last transaction may have been applied though its reply was lost, so look first.
        # What cannot be cleared now is invisible, and the next submit clears it.
        with suppress(TurnmillError):
            now = self._database.read(batches.get, batch.id)
            if now.state == "loading":
                deletion.discard(self._database, batch.id)
            else:
                self._database.write(batches.drop_rows_after, batch.id, now.total)


def _retire(tx: Transaction, old: StoredBatch, stop: bool) -> None:
    """The old batch becomes an older copy, under another name."""
    if stop and tallies.totals(tx, [old.id])[old.id].ended < old.total:
        handover.cancel(tx, old.id)
    batches.amend(tx, old.id, name=f"{old.name}~{old.id}")
