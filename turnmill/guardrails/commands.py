"""The guardrail that reads shell commands."""

import posixpath
import re
from collections.abc import Collection
from typing import Any

from turnmill.agents.checks import Guardrail, Verdict, guardrail
from turnmill.errors import DefinitionError
from turnmill.guardrails.matchers import Objection, objection

_QUOTING = re.compile(r"\\\n|[\\\"']")
_BETWEEN_COMMANDS = re.compile(r"[;&|\n]")
_WORD = re.compile(r"[^\s()`<>{}$=]+")


def deny_commands(
    *commands: str,
    tools: Collection[str] | None = None,
    action: Objection = "block",
    name: str = "deny_commands",
) -> Guardrail:
    """Object to a call whose arguments name one of these commands, such as "rm" or "git push".

    A word counts wherever it stands, since `sudo`, `xargs` and `sh -c` all run their arguments.
    """
    if not commands or not all(isinstance(each, str) and each.split() for each in commands):
        raise DefinitionError(f'{name} needs commands, as in deny_commands("rm", "git push").')
    verdict = objection(name, action)

    @guardrail("call", tools=tools, name=name)
    def check(value: Any) -> Verdict:
        for line in _BETWEEN_COMMANDS.split(_QUOTING.sub("", _as_script(value))):
            words = [posixpath.basename(word) for word in _WORD.findall(line)]
            if denied := next((each for each in commands if _holds(words, each)), None):
                return verdict(f"`{denied}` is a denied command.")
        return None

    return check


def _holds(words: list[str], command: str) -> bool:
    """Whether the command's words come in order, with any options between them."""
    rest = iter(words)
    return all(posixpath.basename(word) in rest for word in command.split())


def _as_script(value: Any) -> str:
    """Each argument on a line of its own. A list may be a command's words."""
    if isinstance(value, dict):
        return "\n".join(map(_as_script, value.values()))
    return " ".join(map(_as_script, value)) if isinstance(value, list) else str(value)
