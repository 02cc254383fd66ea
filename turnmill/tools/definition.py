"""A tool: what the model is told about it, and how one call is checked and run."""

import asyncio
import copy
import dataclasses
import functools
import inspect
import json
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Generic, TypeAlias, Unpack, overload

import docstring_parser
from typing_extensions import ParamSpec, TypeVar

from turnmill.codec import Json
from turnmill.errors import DefinitionError
from turnmill.tools.arguments import check_finite, from_schema, from_signature
from turnmill.tools.options import (
    DEFAULT_RETRIES,
    ToolOptions,
    approval_rule,
    check_name,
    check_options,
)
from turnmill.tools.results import ToolError, ToolResult, attempt, raised, returned
from turnmill.tools.threads import on_thread
from turnmill.tools.workspace import ToolContext

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any, covariant=True)

# The loop holds tasks weakly, and nothing else holds one that has outlived its timeout.
_running: set[asyncio.Task[None]] = set()


class Tool(Generic[P, R]):
    """A function that a model may call. Most are made with `@tool`.

    Given a `schema`, arguments are checked against that instead of the type hints, and the function
    takes them as keywords. An `internal` tool is one of turnmill's own, such as a guardrail's
    check: no model is offered it, and it is not counted among a run's tool calls.
    """

    def __init__(
        self,
        function: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
        schema: Json | None = None,
        internal: bool = False,
        **options: Unpack[ToolOptions],
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.name: str = getattr(function, "__name__", "") if name is None else name
        check_name("a tool", self.name)
        check_options(self.name, options)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise DefinitionError(f"Tool {self.name} is a generator. Return a list instead.")
        summary, notes = _read_docstring(function)
        self.description = (description or summary).strip()
        if not self.description:
            raise DefinitionError(
                f"Tool {self.name} has no description, which a model needs to choose it. "
                "Give it a docstring or description=."
            )
        self.schema, self._validate, self._context = (
            from_signature(self.name, function, notes)
            if schema is None
            else from_schema(self.name, schema)
        )
        self.read_only = options.get("read_only", False)
        self.idempotent = options.get("idempotent", False)
        self.internal = internal
        repeatable = self.read_only or self.idempotent
        self.retries = options.get("retries", DEFAULT_RETRIES if repeatable else 0)
        self.timeout = options.get("timeout", 60)
        self.output_limit = options.get("output_limit")
        self.approval = options.get("approval", False)
        self.concurrency = options.get("concurrency", 32)
        self.fleet_concurrency = options.get("fleet_concurrency")
        self.per_minute = options.get("per_minute")
        self.queue = options.get("queue")
        self.subprocess = options.get("subprocess", False)
        self.sequential = options.get("sequential", False)
        self.reads_row = bool(self._context) and options.get("reads_row", True)
        # Puts the row's first files in place. `flatten` shares it among an agent's tools.
        self.seed: Callable[[ToolContext], Awaitable[None]] | None = None
        self._rule = approval_rule(self.name, self.approval, self.schema["properties"])
        self._is_async = inspect.iscoroutinefunction(function)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    @property
    def wants_context(self) -> bool:
        return bool(self._context or self.seed)

    def bind(self, arguments: Json | str) -> Json:
        """Validate what the model sent and fill in defaults, or raise ToolError."""
        if isinstance(arguments, str):
            raise ToolError(
                f"{self.name} was not run, because its arguments are not a valid JSON object: "
                f"{json.dumps(arguments[:200])}. Call it again with an object that fits its schema."
            )
        try:
            bound = self._validate(arguments)
        except ToolError:
            raise
        except Exception as error:  # A user's own validator may raise anything.
            raise ToolError(f"{self.name} was not run. {raised(error).text}") from None
        for key in arguments:
            check_finite(key, bound.get(key))
        return bound

    def needs_approval(self, bound: Json) -> bool:
        """Raises whatever the user's rule raises."""
        return self._rule(bound)

    async def execute(self, bound: Json, context: ToolContext) -> ToolResult:
        """Run one call. Every failure is a result; only the caller's own cancellation is raised."""
        arguments = bound
        if self._context:
            given = context if self.reads_row else dataclasses.replace(context, row={})
            arguments = {**bound, self._context: given}
        loop = asyncio.get_running_loop()
        task = None
        if self._is_async or self.subprocess or self.seed:
            # In a task of its own, a tool that ignores cancellation cannot hold up its timeout.
            future: asyncio.Future[ToolResult] = loop.create_future()
            task = loop.create_task(self._run(arguments, context, future))
            _running.add(task)
            task.add_done_callback(_running.discard)
        else:
            try:
                future = on_thread(attempt, self.function, arguments)
            except RuntimeError as error:
                return ToolResult(f"{self.name} was not run: {error}.", "error")
        timer = loop.call_later(self.timeout, self._expire, future)
        try:
            return await future
        finally:
            timer.cancel()
            if task:
                task.cancel()

    async def _run(
        self, arguments: Json, context: ToolContext, future: asyncio.Future[ToolResult]
    ) -> None:
        function: Callable[..., Any] = self.function
        try:
            if self.seed:
                await self.seed(context)
            if self.subprocess:
                from turnmill.tools.isolation import call_apart

                result = await call_apart(function, arguments, self._context, self.timeout)
            elif self._is_async:
                result = returned(await function(**arguments))
            else:
                result = await on_thread(attempt, function, arguments)
        except BaseException as error:
            result = raised(error)
        if not future.done():
            future.set_result(result)

    def _expire(self, future: asyncio.Future[ToolResult]) -> None:
        if not future.done():
            text = f"{self.name} did not finish within {self.timeout:g} seconds."
            future.set_result(ToolResult(text, "timeout"))


def _read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The description of the whole, and of each argument."""
    text = "" if isinstance(function, functools.partial) else inspect.getdoc(function) or ""
    parsed = docstring_parser.parse(text)
    notes = {each.arg_name: each.description for each in parsed.params if each.description}
    if not notes:
        return text, {}
    returns = parsed.returns and parsed.returns.description
    parts = [parsed.description, returns and f"Returns: {returns}"]
    return "\n\n".join(part.strip() for part in parts if part), notes


@overload
def tool(function: Callable[P, R], /) -> Tool[P, R]: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a tool of a plain or async function, from its type hints and docstring."""
    if function is None:
        return functools.partial(Tool, **options)
    if not callable(function):
        raise DefinitionError(f"@tool takes options by name, as in @tool(name={function!r}).")
    return Tool(function, **options)


@dataclasses.dataclass(frozen=True)
class ServerTool:
    """A tool that the provider runs. Its definition goes into the request as it is."""

    definition: Json

    @property
    def name(self) -> str:
        return str(self.definition.get("name") or self.definition.get("type"))


Tools: TypeAlias = "Tool | ServerTool | Iterable[Tools]"


def flatten(items: Tools) -> list[Tool | ServerTool]:
    """An agent's tools, from any nesting of tools and sets of them."""
    found: dict[str, Tool | ServerTool] = {}
    for each in _leaves(items):
        if each.name in found:
            raise DefinitionError(f"Two tools are named {each.name}. Rename or remove one.")
        found[each.name] = each
    # Whichever workspace tool the model calls first must find the seeded files.
    local = [each for each in found.values() if isinstance(each, Tool)]
    seed = next((each.seed for each in local if each.seed), None)
    for each in local:
        if seed and each.sequential and not each.seed:
            found[each.name] = seeded = copy.copy(each)
            seeded.seed = seed
    return [*found.values()]


def _leaves(item: object) -> Iterable[Tool | ServerTool]:
    if isinstance(item, (Tool, ServerTool)):
        yield item
    elif isinstance(item, Iterable) and not isinstance(item, (str, bytes, dict)):
        # A set has no order of its own, and a batch's definition must be the same in every process.
        for each in sorted(item, key=repr) if isinstance(item, (set, frozenset)) else item:
            yield from _leaves(each)
    elif inspect.isroutine(item):
        name = item.__name__
        built_in = (item.__module__ or "").startswith("turnmill.tools.")
        advice = f"Call it: tools=[{name}()]" if built_in else "Put @tool above its definition"
        raise DefinitionError(f"{name} is a function, not a tool. {advice}.")
    else:
        raise DefinitionError(f"{item!r} is not a tool. List @tool functions and built-in sets.")
