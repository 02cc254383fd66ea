"""Where the ledger and the broker are."""

import os
import threading
import weakref
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dotenv import dotenv_values, load_dotenv

from turnmill.errors import InputError
from turnmill.ledger import exports
from turnmill.ledger.database import Database
from turnmill.rows import pin

_LOCAL = Path(".turnmill/ledger.db")


class _Ledger:
    """Connections that close when the last deployment to use them is dropped."""

    def __init__(self, database: Database) -> None:
        self.database = database
        # Not a server's at exit, where a fork would end the sessions of its parent.
        weakref.finalize(self, database.close).atexit = database.file is not None


_open: weakref.WeakValueDictionary[tuple[int, str], _Ledger] = weakref.WeakValueDictionary()
_opening = threading.Lock()


@dataclass(frozen=True, repr=False)
class Deployment:
    """With a broker, work is left to a fleet. Without one, it is done in this process."""

    database_url: str
    broker_url: str | None = None

    @classmethod
    def local(cls) -> "Deployment":
        """The current folder's own ledger."""
        return cls(f"sqlite:///{_LOCAL.resolve()}")

    @classmethod
    def from_environment(cls) -> "Deployment":
        try:
            load_dotenv(Path(".env"), encoding="utf-8-sig")
        except OSError as error:
            raise InputError(f".env cannot be read: {error.strerror}.") from None
        except ValueError:
            raise InputError(".env is not UTF-8 text. Save it again as UTF-8.") from None
        url = os.environ.get("TURNMILL_DATABASE_URL", "").strip() or cls.local().database_url
        return cls(
            # The ledger is opened later, when an agent's file may have changed folder.
            pin(url) if url.startswith("sqlite:///") else url,
            os.environ.get("TURNMILL_BROKER_URL", "").strip() or None,
        )

    @property
    def database(self) -> Database:
        return self._ledger.database

    @cached_property
    def _ledger(self) -> _Ledger:
        """A program may keep any number of batches, so those of one ledger share connections."""
        key = os.getpid(), self.database_url
        # If the server has restarted, this failure is what clears the stale connections.
        if (known := _open.get(key)) and known.database.is_unchanged():
            return known
        fresh = _Ledger(Database(self.database_url))
        with _opening:
            # Of several threads that open it at once, the first is kept.
            if (shared := _open.get(key)) is None or shared is known:
                shared = _open[key] = fresh
        return shared

    @property
    def has_ledger(self) -> bool:
        """False if opening the ledger would create a file, which only looking should not do."""
        path = self.database_url.removeprefix("sqlite:///")
        return path == self.database_url or Path(path).exists()

    def has_written(self, location: str) -> bool:
        return self.has_ledger and self.database.read(exports.is_noted, location)

    def refuse_second_ledger(self, agent: str, folder: Path | None) -> None:
        """A ledger made by starting in the wrong folder would know nothing of earlier effects."""
        if self.has_ledger or not folder or self.database_url != self.local().database_url:
            return
        named = dotenv_values(folder / ".env", encoding="utf-8-sig").get("TURNMILL_DATABASE_URL")
        theirs = f"the one that {folder / '.env'} names" if named else folder / _LOCAL
        if not os.environ.get("TURNMILL_DATABASE_URL") and (named or (folder / _LOCAL).exists()):
            raise InputError(
                f"This would start a new ledger, {_LOCAL.resolve()}, while the folder of {agent} "
                f"has {theirs}. A new one knows nothing of the side effects so far, and could "
                f"repeat them. Start from {folder}, or name a ledger in TURNMILL_DATABASE_URL."
            )
