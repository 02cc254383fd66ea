"""What is concluded about a reply when it arrives: whether it is whole, and where its answer is.

A conclusion is stored with the reply, as the first member of its JSON. So a run replays as it went,
also under a later release that would conclude otherwise.
"""

import re

from msgspec import Struct, structs

from turnmill.codec import decode, dumps
from turnmill.providers.exchange import Reply, Stop

_KEY = b'{"turnmill":'
# Each server has its own words for how a reply ended. None stands for an ending that is a failure.
_ENDINGS: list[tuple[re.Pattern[str], Stop | None]] = [
    (re.compile("error|abort|cancel|fail|timeout|interrupt|insufficient|malformed"), None),
    (re.compile("length|max_|limit|context|truncat"), "truncated"),
    (re.compile("filter|safety|sensitive|refus|recitation|prohibited|block|guardrail"), "refused"),
    (re.compile("^(stop|end|eos|complete|finish|tool|function)"), "answer"),
]
_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "◁think▷": "◁/think▷"}
# A vendor's own model writes these only when its prompt asks for them.
_OPEN_MODEL_TAGS = _TAGS | {"<thinking>": "</thinking>", "<thought>": "</thought>"}
# Some chat templates write the opening tag themselves.
_LONE_CLOSE = re.compile("^</think>", re.MULTILINE)


class _Reading(Struct, omit_defaults=True):
    answer_at: int = 0
    cut: bool = False


def ending(reason: str, otherwise: Stop | None) -> Stop | None:
    word = reason.lower()
    return next((stop for words, stop in _ENDINGS if words.search(word)), otherwise)


def concluded(raw: bytes, reply: Reply, *, open_model: bool, cut: bool) -> bytes:
    """The reply to store, which is `raw` itself unless there is something to add."""
    start = reply.narrated if reply.stop == "answer" else 0
    start += _thinking(reply.text[start:], open_model and not reply.thinking)
    if not (start or cut):
        return raw
    return b"%b%b,%b" % (_KEY, dumps(_Reading(start, cut)), raw.partition(b"{")[2])


def applied(raw: bytes, reply: Reply) -> Reply:
    """What came before the answer is shown as thinking. The echo keeps it where it was."""
    if not raw.startswith(_KEY):
        return reply
    reading = decode(raw[len(_KEY) : raw.index(b"}") + 1], _Reading)
    if start := reading.answer_at:
        thinking = "\n\n".join(filter(None, [reply.thinking, reply.text[:start].strip()]))
        reply = structs.replace(reply, text=reply.text[start:].lstrip(), thinking=thinking)
    return structs.replace(reply, stop="truncated", calls=[]) if reading.cut else reply


def context_after(passes: int, input_tokens: int) -> int:
    """The last pass's input, from the sum over passes of a conversation that grew evenly."""
    return min(input_tokens, 2 * input_tokens // passes)


def _thinking(text: str, open_model: bool) -> int:
    """The length of the thinking that a server has left at the start of the text."""
    bare = text.lstrip()
    for opening, closing in (_OPEN_MODEL_TAGS if open_model else _TAGS).items():
        if bare.startswith(opening):
            end = text.find(closing)
            return len(text) if end < 0 else end + len(closing)
    lone = _LONE_CLOSE.search(text) if open_model else None
    return lone.end() if lone and "<think>" not in text[: lone.start()] else 0
