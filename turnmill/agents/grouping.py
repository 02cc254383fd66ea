"""Which of a turn's calls go together, and which one after another."""

from collections.abc import Container, Sequence

from turnmill.agents.divergence import divergence
from turnmill.agents.moves import Call, Delegate, Recorded


def groups(
    moves: Sequence[Call | Delegate], sequential: Container[str], ahead: Recorded, gaps: bool
) -> list[list[int]]:
    """A first group, and then each of the other moves alone.

    The first has all but the further calls to `sequential` tools. If the records show that the
    code of their day chose otherwise, they decide.
    """
    ordered = [
        n for n, move in enumerate(moves) if isinstance(move, Call) and move.tool in sequential
    ]
    first = sorted({*range(len(moves))} - {*ordered[1:]})
    if len(moves) > 1 and ahead.turn:
        later = ahead.later() if len(ahead.turn) < len(first) else ()
        if divergence([moves[n] for n in first], ahead.turn, later, gaps=gaps):
            first = _as_recorded(moves, ahead) or first
    return [first, *([n] for n in sorted({*range(len(moves))} - {*first}))]


def _as_recorded(moves: Sequence[Call | Delegate], ahead: Recorded) -> list[int] | None:
    """A position whose record a retry has set aside takes the next move."""
    first, rest = [], iter(enumerate(moves))
    for position in range(max(ahead.turn) + 1):
        made = ahead.turn.get(position)
        fitting = (n for n, move in rest if made is None or not divergence([move], {0: made}))
        if (index := next(fitting, None)) is None:
            return None
        first.append(index)
    return first
