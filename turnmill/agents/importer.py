"""Finding the agent that a command line names."""

import importlib
import importlib.util
import os
import sys
import sysconfig
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from turnmill.agents.member import AnyAgent
from turnmill.errors import DefinitionError, TurnmillError
from turnmill.redaction import redact

_NOT_THE_USERS = (
    f"{Path(__file__).parent.parent}{os.sep}",
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    "<frozen",
)


def load_agent(reference: str) -> AnyAgent[Any]:
    """`reference` is support.py, support.py:name or package.module:name."""
    source, _, attribute = reference.partition(":")
    module = load_module(source)
    agent = getattr(module, attribute or "agent", None)
    if isinstance(agent, AnyAgent):
        return agent
    found = [name for name, value in vars(module).items() if isinstance(value, AnyAgent)]
    advice = "Define one: agent = Agent(name=...)."
    if found:
        advice = f"Name one of those it has: {', '.join(f'{source}:{name}' for name in found)}."
    raise DefinitionError(f"{source} has no agent called `{attribute or 'agent'}`. {advice}")


def load_module(source: str) -> ModuleType:
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise DefinitionError(f"{source}: no such file. Check the name and the current folder.")
    if not is_file and (
        Path(source).is_file() or not all(map(str.isidentifier, source.split(".")))
    ):
        raise DefinitionError(f"{source} is neither a .py file nor a module. Name the agent first.")
    # As with `python file.py`, the file can import its neighbours.
    folder = str(Path(source).resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        return _run_file(Path(source).resolve()) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise DefinitionError(f"{source} could not be loaded.\n{own_traceback(error)}") from None


def _run_file(path: Path) -> ModuleType:
    # A file called email.py must not take the place of the standard library's module.
    name = f"turnmill_user_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Not from cached bytecode, which misses an edit of the same size within the same second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def own_traceback(error: BaseException) -> str:
    """The error, under only those frames that are the user's."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(_NOT_THE_USERS)
    ]
    last = (
        [str(error)] if isinstance(error, TurnmillError) else traceback.format_exception_only(error)
    )
    return redact("".join([*traceback.format_list(frames), *last]).rstrip())
