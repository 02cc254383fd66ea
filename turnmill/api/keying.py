"""A row's identity: its agent's name and its key or, with no key, its batch's name and content."""

import sqlite3
from collections.abc import Sequence

from turnmill import codec
from turnmill.agents.moves import Opening
from turnmill.agents.sight import Sight, cell_text
from turnmill.codec import Json
from turnmill.digests import salted
from turnmill.ledger import effects
from turnmill.ledger.keys import UsedKey
from turnmill.rows import find_column

_COUNT = "INSERT INTO seen VALUES (?, 1) ON CONFLICT DO UPDATE SET n = n + 1 RETURNING n"


class Occurrences:
    """Counts digests in a scratch database, which spills to disk, so that memory stays flat."""

    def __init__(self) -> None:
        self._scratch = sqlite3.connect("")
        self._scratch.executescript(
            "PRAGMA cache_size = -20000; PRAGMA journal_mode = OFF;"
            "CREATE TABLE seen (digest INTEGER PRIMARY KEY, n INTEGER)"
        )

    def count(self, digest: str) -> int:
        """How often it has been given, this time included."""
        found: int = self._scratch.execute(_COUNT, (int(digest[-15:], 16),)).fetchone()[0]
        return found

    def close(self) -> None:
        self._scratch.close()


class Keying:
    """How the rows of one submission are told apart. `name` is its batch's."""

    def __init__(
        self, salt: str, agent: str, key: Sequence[str], space: str, name: str, sight: Sight
    ) -> None:
        self.salt, self.agent, self.key, self.space, self.sight = salt, agent, key, space, sight
        self.origin = effects.KEYED if key else salted(salt, "origin", name)
        basis = codec.dumps(key) if key else self.origin + sight.shape
        self.scheme = salted(salt, "scheme", agent, basis)

    def by_key(self, row: Json) -> str | None:
        """None if any part of the key is blank."""
        values = [cell_text(row, column).strip() for column in self.key]
        return identity_of(self.salt, self.agent, self.space, values) if all(values) else None

    def by_content(self, row: Json, opening: Opening, seen: Occurrences) -> str:
        """Rows that look alike are the first, the second and so on of their kind."""
        digest = salted(self.salt, self.scheme, self.sight.of(row, opening))
        return f"c{digest}.{seen.count(digest)}"

    def prompt(self, row: bytes, opening: bytes) -> str:
        return effects.prompt_digest(self.salt, self.agent, self.sight.prompt(row, opening))


def space_of(key: Sequence[str], used: Sequence[UsedKey], row: Json) -> str:
    """Ticket 7 is not line 7, but it is still ticket 7 after its column has been renamed.

    So a key shares the space of an earlier one only if that one's columns have gone from the `row`.
    """
    rivals = [earlier for earlier in used if len(earlier.titles) == len(key)]
    for earlier in rivals:
        if all(find_column({then: 0}, now) for then, now in zip(earlier.titles, key, strict=True)):
            return earlier.space
    for earlier in rivals:
        if not all(find_column(row, title) for title in earlier.titles):
            return earlier.space
    return codec.dumps(key).decode() if rivals else ""


def identity_of(salt: str, agent: str, space: str, values: Sequence[str]) -> str:
    return "k" + salted(salt, f"key{space}", agent, codec.dumps(values))


def is_keyed(subject: str) -> bool:
    return subject.startswith("k")
