"""What a model is told first: the row's earlier messages, its prompt and what is remembered."""

from typing import TYPE_CHECKING, Any

from msgspec import convert, structs

from turnmill import codec
from turnmill.agents.conversation import Carried, Conversation
from turnmill.agents.guards import Subject
from turnmill.agents.known import with_known
from turnmill.agents.member import SUMMARISER
from turnmill.agents.moves import Moves, Observed, Run
from turnmill.agents.prompts import BadRow, as_text
from turnmill.agents.recall import RECALL, with_notes
from turnmill.providers import Said

if TYPE_CHECKING:
    from turnmill.agents.agent import Agent


def begin(agent: "Agent[Any]", run: Run) -> Moves[Conversation]:
    # A supervisor has the folder of its specialists, whose files it does not see itself.
    media = run.media if agent.sees_attachments or not agent.attachments else []
    if run.state is not None:
        carried = convert(run.state, Carried)
        run.observed = [Observed(SUMMARISER, {}, carried.recap)]
        return Conversation(agent, [], media, carried)
    task, history = run.opening.text, run.opening.history
    if agent.guards.at["input"]:
        subjects = [Subject(text) for text in [*(said.text for said in history), task]]
        yield from agent.guards.screen("input", subjects, fatal=True)
        *earlier, task = (as_text(subject.value) for subject in subjects)
        history = [structs.replace(s, text=text) for s, text in zip(history, earlier, strict=True)]
    if RECALL in agent.tools:
        task = yield from with_notes(agent, task)
    if run.opening.known:
        task = yield from with_known(agent.guards, task, run.opening.known)
    return Conversation(agent, history, media, Carried(task))


def read_history(value: Any, column: str) -> list[Said]:
    """Messages as the chat APIs write them, or the JSON of those in a table's cell."""
    advice = 'Give a list such as [{"role": "user", "content": "Hello"}].'
    try:
        messages = (
            codec.loads(value.encode()) if isinstance(value, str) and value.strip() else value
        )
    except (ValueError, RecursionError):
        raise BadRow(f"The row's {column!r} is not JSON. {advice}") from None
    if not isinstance(messages, list):
        if as_text(messages).strip():
            raise BadRow(f"The row's {column!r} is not a list of messages. {advice}")
        return []
    history = []
    for number, message in enumerate(messages, 1):
        match message:
            case {"role": "user" | "assistant" as role, "content": str(text)}:
                history.append(Said(role, text))
            case _:
                raise BadRow(
                    f"Message {number} of the row's {column!r} is not a user's or an assistant's "
                    f"text. {advice}"
                )
    return history
