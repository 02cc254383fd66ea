"""One model, with its prompts, tools and limits."""

import os
from collections.abc import Iterable, Sequence, Set
from functools import cached_property
from pathlib import Path
from typing import Literal

from turnmill import codec
from turnmill.agents.checks import Guardrail
from turnmill.agents.conversation import BYTES_PER_TOKEN
from turnmill.agents.guards import Guards
from turnmill.agents.loop import agent_loop
from turnmill.agents.member import SUMMARISER, AnyAgent, Key, OutputT
from turnmill.agents.moves import Call, Delegate, Opening, Program, Run
from turnmill.agents.opening import read_history
from turnmill.agents.output import Output
from turnmill.agents.prompts import Prompt, PromptSource
from turnmill.agents.recall import RECALL, LongTermMemory
from turnmill.agents.summariser import Summariser
from turnmill.codec import Json
from turnmill.errors import DefinitionError
from turnmill.providers import DEFAULT_MODEL, Model, Setup, ToolCall, ToolSpec, context_window
from turnmill.rows import find_column
from turnmill.tools import ServerTool, Tool, Tools, flatten

TOOL_OUTPUT_LIMIT = 16_000


class Agent(AnyAgent[OutputT]):
    """A tool-using model that is run once for every row.

    Args:
        name: Names its batches and its queues.
        model: "anthropic:…", "openai:…" or "openai-chat:…", or a `Model`.
        system: The system prompt.
        prompt: A template whose fields are the row's columns, or a function of the row.
        tools: `@tool` functions and built-in sets.
        output: The type of the answer. Without one, the answer is the model's final text.
        max_iterations: Model calls that may use tools. A run that needs more fails.
        max_tokens: The longest reply.
        max_run_tokens: Input and output tokens for all of one row's calls.
        tool_output_limit: Characters of a tool's result that the model sees, unless the tool has
            its own `output_limit`.
        attachments: A folder of images and PDFs that rows may attach.
        attachments_column: The column that names a row's files in that folder.
        history: The column that holds a row's earlier messages.
        summarise: Whether older turns become a summary near the context limit, or by which model.
        memory: A `Memory` to recall from, search and add to.
        guardrails: Checks on the input, each call, each result and the output, in order.
        description: What a supervisor is told that this agent is for.
        key: The column, or columns, by which a row is known from one batch to the next.
    """

    setup: Setup

    def __init__(
        self,
        name: str,
        *,
        model: str | Model = DEFAULT_MODEL,
        system: str = "",
        prompt: PromptSource = "{prompt}",
        tools: Tools = (),
        output: type[OutputT] | None = None,
        max_iterations: int = 10,
        max_tokens: int = 8192,
        max_run_tokens: int | None = None,
        tool_output_limit: int = TOOL_OUTPUT_LIMIT,
        attachments: str | os.PathLike[str] | None = None,
        attachments_column: str = "attachments",
        history: str | None = None,
        summarise: bool | str | Model = True,
        memory: LongTermMemory | None = None,
        guardrails: Iterable[Guardrail] = (),
        description: str = "",
        key: Key = None,
    ) -> None:
        super().__init__(name, description, key)
        if not isinstance(system, str):
            raise DefinitionError(f"The system prompt of {name} must be text.")
        self.prompt = Prompt(prompt, name)
        self.output = Output(output, name)
        self.max_iterations = positive(name, "max_iterations", max_iterations)
        self.max_tokens = positive(name, "max_tokens", max_tokens)
        self.tool_output_limit = positive(name, "tool_output_limit", tool_output_limit)
        self.max_run_tokens = max_run_tokens
        if max_run_tokens is not None:
            positive(name, "max_run_tokens", max_run_tokens)
        self.sees_attachments = attachments is not None
        if attachments is not None:
            self.attachments = Path(attachments).absolute(), attachments_column
        self.history, self.summarise, self.memory = history, summarise, memory

        given = flatten([tools, memory.tools if memory else ()])
        offered = {each.name: each for each in given if isinstance(each, Tool)}
        specs = [ToolSpec(each.name, each.description, each.schema) for each in offered.values()]
        self.setup = Setup(
            _model(model),
            system,
            specs + self._more_specs(),
            [each.definition for each in given if isinstance(each, ServerTool)],
            self.output.schema,
            enforced="all",
        )
        self._offered = [spec.name for spec in self.setup.tools]
        self.guards = Guards(guardrails, name, {each: offered.get(each) for each in self._offered})
        self.guardrails = self.guards.every
        self.tools = offered | (memory.steps if memory else {}) | self.guards.tools
        writer = self.setup.model if isinstance(summarise, bool) else _model(summarise)
        self.members = {SUMMARISER: Summariser(writer), **self.guards.members}

    @property
    def first_step(self) -> Literal["infer", "reconcile"]:
        prepares = self.history or RECALL in self.tools or self.guards.at["input"]
        return "reconcile" if prepares else "infer"

    @property
    def columns(self) -> list[str]:
        more = [*filter(None, [self.history]), *(self.memory.columns if self.memory else ())]
        return list(dict.fromkeys(super().columns + more))

    @property
    def shape(self) -> str:
        parts = [self.guards.shape, self.memory and self.memory.shape]
        return codec.dumps(parts).decode() if any(parts) else ""

    @cached_property
    def overhead(self) -> int:
        """About how many tokens the system prompt and the schemas add to each call."""
        setup = self.setup
        return len(codec.dumps([setup.system, setup.tools, setup.output_schema])) // BYTES_PER_TOKEN

    @cached_property
    def prompt_room(self) -> int | None:
        """The tokens that a call may send and still have room for its reply, if that is watched."""
        window = context_window(self.setup.model) if self.summarise else None
        return window and int(window - min(self.max_tokens, window // 2))

    def open(self, row: Json) -> Opening:
        opening = super().open(row)
        if self.history and (column := find_column(row, self.history)):
            opening.history = read_history(row[column], column)
        if self.memory:
            self.memory.namespace_of(row)
        return opening

    def play(self, run: Run) -> Program:
        return agent_loop(self, run)

    def withhold(self, names: Set[str]) -> None:
        super().withhold(names)
        self._offered = [name for name in self._offered if name not in names]

    def call_for(self, wanted: ToolCall) -> Call:
        tool = self.tools.get(wanted.name)
        limit = (tool and tool.output_limit) or self.tool_output_limit
        call = Call(wanted.name, wanted.arguments, limit)
        if wanted.name not in self._offered:
            names = ", ".join(self._offered) or "none"
            call.refused = "invalid"
            call.why = f"There is no tool {wanted.name!r}. The tools: {names}."
        return call

    def dispatch(self, run: Run, calls: Sequence[Call]) -> Sequence[Call | Delegate]:
        """The moves that carry out a turn's calls."""
        return calls

    def _more_specs(self) -> list[ToolSpec]:
        """What the model may call beside the tools."""
        return []


def _model(model: str | Model) -> Model:
    return model if isinstance(model, Model) else Model(model)


def positive(agent: str, option: str, value: int) -> int:
    if not isinstance(value, int) or value < 1:
        raise DefinitionError(f"{option} of {agent} must be a whole number above 0, not {value!r}.")
    return value
