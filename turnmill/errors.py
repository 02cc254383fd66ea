"""The errors that users see as a message and never as a traceback."""

from turnmill.redaction import redact
from turnmill.wording import for_caller


class TurnmillError(Exception):
    """Something the user can put right. The message names the thing, the cause and the way out."""

    def __str__(self) -> str:
        return for_caller(redact(super().__str__()))


class DefinitionError(TurnmillError):
    """An agent, a tool or a model is defined in a way that cannot work."""


class InputError(TurnmillError):
    """The rows, or the place for the results, cannot be used."""


class ServerError(TurnmillError):
    """The ledger or the broker cannot be reached or written."""


class DiskFull(ServerError):
    """The ledger has no room to grow."""
