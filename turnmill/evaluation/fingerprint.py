"""Whether an interrupted evaluation would go on with the code that it began with."""

import hashlib
import inspect
import marshal
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import structs

from turnmill import codec
from turnmill.agents.definition import Definition
from turnmill.agents.member import AnyAgent

_INSTALLED = (
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib", "scripts")),
    f"{Path(__file__).parent.parent}/",
)


def fingerprint(agent: AnyAgent[Any], *settings: object) -> str:
    digest = hashlib.sha256(
        codec.dumps([structs.replace(Definition.of(agent), tariffs={}), settings])
    )
    for part in (*_members(agent), *_sources()):
        digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()


def _members(agent: AnyAgent[Any]) -> Iterator[bytes]:
    """Limits and code, which in a notebook belong to no file."""
    seen: set[object] = set()
    for _, member in agent.walk():
        for part in (member, *member.tools.values()):
            yield codec.dumps({k: v for k, v in vars(part).items() if isinstance(v, int | float)})
        for function in (member.prompt.source, *(tool.function for tool in member.tools.values())):
            yield from _code(function, seen)


def _code(function: object, seen: set[object]) -> Iterator[bytes]:
    if not inspect.isfunction(function) or function in seen:
        return
    seen.add(function)
    # Later versions of the format depend on reference counts.
    yield marshal.dumps(function.__code__, 2)
    reached = inspect.getclosurevars(function)
    # These are found in a set's order, which differs between processes.
    named = sorted(reached.globals.items()) if function.__module__ == "__main__" else []
    for _, other in (*reached.nonlocals.items(), *named):
        yield from _code(other, seen)


def _sources() -> Iterator[bytes]:
    """Every module of the user's that is loaded, since any of them may shape a run."""
    modules = [module for module in list(sys.modules.values()) if inspect.ismodule(module)]
    for file in sorted({vars(module).get("__file__") or "" for module in modules}):
        if not file.startswith(_INSTALLED) and Path(file).is_file():
            yield Path(file).read_bytes()
