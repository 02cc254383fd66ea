"""A model's extra request headers, in a form that cannot be stored by mistake."""

import re
from collections.abc import Mapping

from turnmill.errors import DefinitionError
from turnmill.redaction import HIDDEN

_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_OURS = {"host", "content-length", "content-type", "content-encoding", "transfer-encoding"}


class Headers(dict[str, str]):
    """The dict holds only the names, so that is all that an encoder or a `repr` can find.

    `sent` has the values too. It is None for a model that was read back from the ledger.
    """

    def __init__(self, given: Mapping[str, str], owner: str) -> None:
        if not isinstance(given, Mapping):
            raise DefinitionError(f"The headers of {owner} must be a dict of names and values.")
        for name, value in given.items():
            if not isinstance(name, str) or not _NAME.fullmatch(name):
                raise DefinitionError(f"A header of {owner} has a name that HTTP does not allow.")
            if name.lower() in _OURS:
                raise DefinitionError(f"{owner} cannot take the header {name}: turnmill sets it.")
            if not (isinstance(value, str) and value.isascii() and value.strip().isprintable()):
                raise DefinitionError(f"The header {name} of {owner} must be one line of ASCII.")
        super().__init__({name.lower(): HIDDEN for name in given})
        sent = {name.lower(): value.strip() for name, value in given.items()}
        self.sent = None if HIDDEN in sent.values() else sent
