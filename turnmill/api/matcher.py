"""Which of an input's rows are new, changed, kept or unfinished."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from turnmill import codec
from turnmill.agents.definition import Definition
from turnmill.agents.moves import Opening
from turnmill.agents.sight import is_reformatted
from turnmill.api.keying import Keying
from turnmill.api.spool import SpooledRow
from turnmill.errors import InputError
from turnmill.ledger import batches, followers, ids, keys
from turnmill.ledger.batches import Input, RowCounts, StoredBatch
from turnmill.ledger.database import Database
from turnmill.ledger.keys import Twin
from turnmill.ledger.tallies import Tally
from turnmill.ledger.tombstones import Remains

_CameAs = Literal["new", "changed", "kept", "unfinished", "redone"]


class AgentChanged(InputError):
    def __init__(self, batch: str, changes: Sequence[str]) -> None:
        super().__init__(
            f"Batch {batch} exists, and its agent has changed since: {'; '.join(changes)}. Keep "
            "its results and run the rest with --keep-results, or redo every row with --new."
        )


@dataclass(frozen=True)
class Terms:
    """Which earlier results a submission will have.

    The batches of its `name` before `afresh_since` were given up with --new.
    """

    name: str
    afresh_since: int = 0
    new: bool = False
    keep_results: bool = False
    max_age: float | None = None


@dataclass(frozen=True)
class _Earlier:
    """A batch that holds twins. `changes` says how today's agent differs from its own."""

    batch: StoredBatch
    version: str
    changes: list[str]
    given_up: bool


def edition(version: str, prompt_source: str | None) -> str:
    """A version, told apart from the same one with another prompt function."""
    return f"{version}.{prompt_source}" if prompt_source else version


class Matcher:
    """`kept` totals the results that are kept, and `failed` maps such rows to their homes."""

    def __init__(
        self,
        database: Database,
        batch: int,
        definition: Definition,
        keying: Keying,
        terms: Terms,
        pilots: Mapping[str, Twin],
    ) -> None:
        self.counts, self.kept = RowCounts(), Tally(batch)
        self.failed: dict[int, int] = {}
        self.accepted: set[str] = set()
        self._database, self._definition, self._pilots = database, definition, pilots
        self._sight, self._salt = keying.sight, keying.salt
        self._terms, self._version = terms, definition.version
        self._oldest = time.time() - terms.max_age if terms.max_age else 0
        self._earlier: dict[int, _Earlier] = {}

    def match(self, entries: Sequence[SpooledRow], inputs: Sequence[Input]) -> None:
        """Point each of the `inputs` to its twin, as `previous`, `home` or both."""
        twins = self._database.read(keys.twins, [entry.identity or "" for entry in entries])
        for entry, row in zip(entries, inputs, strict=True):
            twin, pilot = twins.get(entry.identity or ""), self._pilots.get(entry.identity or "")
            came_as = self._judge(entry, twin) if twin else "new"
            row.previous = twin.key if twin else None
            if twin and came_as == "kept":
                self._keep(entry, row, twin)
            elif twin and came_as == "unfinished":
                self._go_on(row, twin)
            elif pilot and (piloted := self._judge(entry, pilot)) in ("kept", "unfinished"):
                came_as, row.home, row.previous = piloted, pilot.key, row.previous or pilot.key
            setattr(self.counts, came_as, getattr(self.counts, came_as) + 1)

    def _judge(self, entry: SpooledRow, twin: Twin) -> _CameAs:
        earlier = self._batch_of(twin)
        if self._terms.new or earlier.given_up:
            return "redone"
        if not self._is_same(entry, twin, earlier):
            return "changed"
        if twin.state not in ("succeeded", "failed"):
            return "unfinished"
        return "redone" if (twin.ended_at or 0) < self._oldest else "kept"

    def _go_on(self, row: Input, twin: Twin) -> None:
        earlier = self._batch_of(twin)
        if twin.state == "open" and earlier.version != self._version:
            self._accept(earlier, earlier.changes)
        # A history is bound to the version that began it.
        row.home = None if twin.state == "open" and earlier.changes else twin.key

    def _keep(self, entry: SpooledRow, row: Input, twin: Twin) -> None:
        earlier = self._batch_of(twin)
        if earlier.version != self._version:
            self._accept(earlier, earlier.changes)
        elif not (self._sight.renders or entry.files or entry.formatted or twin.remains):
            row.opening = b""  # Its home's serves.
        row.previous, row.home, row.kept_in = None, twin.key, self.kept.batch_id
        self.kept.started += 1
        followers.count_kept(self.kept, twin.state or "", twin.cost or 0, twin.tool_errors or 0)
        if twin.state == "failed":
            self.failed[row.key] = twin.key

    def _is_same(self, entry: SpooledRow, twin: Twin, earlier: _Earlier) -> bool:
        sight = self._sight
        alike = sight.opening_tells_all and not earlier.changes
        if twin.remains:
            left, today = (
                Remains.read(twin.remains),
                Remains.of(self._salt, entry.input, entry.opening),
            )
            same = left.opening == today.opening and (alike or left.input == today.input)
            return same or left.on_request
        if entry.opening == twin.opening and (alike or entry.input == twin.input):
            return True
        then, stored = codec.loads(twin.input), codec.decode(twin.opening, Opening)
        row, current = codec.loads(entry.input), codec.decode(entry.opening, Opening)
        if current.problem and stored.attachments:
            # A file that has gone since is no reason to give up the answer that it got.
            current = stored
        opening = stored
        if sight.renders and earlier.batch.options.prompt_source != sight.source:
            opening = sight.reopened(then, stored)
        now = sight.of(row, current)
        same = now == sight.of(then, opening) and not is_reformatted(row, stored, current)
        if same and opening.text != stored.text and twin.state:
            self._accept(earlier, ["the prompt differs"])
        return same

    def _accept(self, earlier: _Earlier, changes: Sequence[str]) -> None:
        """Go on with another version's work, if the user has said so now or before."""
        theirs = edition(earlier.version, earlier.batch.options.prompt_source)
        if not (self._terms.keep_results or theirs in self._accepted_before):
            raise AgentChanged(earlier.batch.name.partition("~")[0] or "that was deleted", changes)
        self.accepted.add(theirs)

    @cached_property
    def _accepted_before(self) -> set[str]:
        mine = edition(self._version, self._sight.source)
        found = self._database.read(batches.of_agent, self._definition.name)
        return {theirs for batch in found for theirs in batch.options.accepts.get(mine, ())}

    def _batch_of(self, twin: Twin) -> _Earlier:
        id = ids.batch_of_key(twin.key)
        if id not in self._earlier:
            with self._database.reading() as tx:
                batch, theirs = batches.get(tx, id, deleted=True), batches.definition(tx, id)
            same_name = batch.name.partition("~")[0] == self._terms.name
            changes = list(self._definition.changes_since(theirs))
            given_up = same_name and id < self._terms.afresh_since
            self._earlier[id] = _Earlier(batch, theirs.version, changes, given_up)
        return self._earlier[id]
