"""Turns a format's JSON into a request, with the most that it can be billed."""

import io
import json
import re
from base64 import b64encode
from collections.abc import Callable, Sequence
from functools import lru_cache

import msgspec
from msgspec import Struct

from turnmill.codec import Json, decode, dumps
from turnmill.media import Media
from turnmill.providers.catalog import listed_window
from turnmill.providers.exchange import Request, Said, Setup, Usage
from turnmill.providers.history import EchoedReply, Turn
from turnmill.providers.prices import tariff

PDF = "application/pdf"
# The Anthropic SDK's own threshold: a longer reply may take over ten minutes.
STREAM_ABOVE = 21_333

# A token is at least a byte, so text is bounded by its length. These bound the rest, in tokens.
_TEMPLATE = 256
_TOOL_PREAMBLE = 1024
_IMAGE = {"anthropic": 5_000, "openai": 50_000}
# No provider states a limit on these two. Both are several times what is seen in practice.
_PAGE_TEXT = 20_000
_SEARCH_RESULT = 50_000
# These make the server run the model again, or read what the request does not hold.
_UNBOUNDED_OPTIONS = {
    "context_management",
    "fallbacks",
    "mcp_servers",
    "prediction",
    "web_search_options",
}
_SURROGATE = re.compile("[\ud800-\udfff]")


class Frame(Struct, frozen=True):
    """What all of a setup's requests share.

    `head` opens the list of messages. `searches` is the most that the server may run in one call,
    or None if its tools have no bound.
    """

    fields: Json
    head: list[Json]
    cacheable: bool
    writes_cache: bool
    searches: int | None


def per_setup(build: Callable[[Setup], Frame]) -> Callable[[Setup], Frame]:
    """Cache by value: a setup holds dicts, so it cannot be hashed."""

    @lru_cache(maxsize=128)
    def cached(frozen: bytes, endpoint: str | None) -> Frame:
        setup = decode(frozen, Setup)
        frame = build(setup)
        prices = tariff(setup.model)
        cheap_writes = prices and all(r.cache_write <= r.input for r in prices.standard)
        return msgspec.structs.replace(
            frame,
            writes_cache=frame.writes_cache and not cheap_writes,
            searches=None if setup.model.options.keys() & _UNBOUNDED_OPTIONS else frame.searches,
        )

    return lambda setup: cached(dumps(setup), setup.model.endpoint)


def rough_tokens(*parts: object) -> int:
    return len(dumps(parts)) // 4


def base64(media: Media) -> str:
    return b64encode(media.data).decode()


def request(
    setup: Setup, frame: Frame, turns: Sequence[Turn], body: Json, max_tokens: int
) -> Request:
    content = _encode(body)
    text = len(content)
    # A reply's usage has measured all the media before it.
    measured = 0
    unmeasured: list[Media] = []
    any_media = False
    for turn in turns:
        if isinstance(turn, EchoedReply):
            if any_media and (usage := turn.reply.usage) and usage.all_input_tokens:
                measured, unmeasured = usage.all_input_tokens, []
            continue
        for part in [turn] if isinstance(turn, Said) else [result for _, result in turn.results]:
            for media in part.media:
                any_media = True
                unmeasured.append(media)
                text -= (len(media.data) + 2) // 3 * 4

    estimate = max(text // 4, measured)
    bound: float = text + measured + _TEMPLATE
    if setup.tools or setup.server_tools or setup.output_schema:
        bound += _TOOL_PREAMBLE
    image = _IMAGE[setup.model.vendor]
    for media in unmeasured:
        if media.type != PDF:
            estimate, bound = estimate + 1_600, bound + image
        elif pages := _pages(media):
            estimate, bound = estimate + pages * 3_000, bound + pages * (image + _PAGE_TEXT)
        else:
            estimate, bound = estimate + 3_000, float("inf")
    ceiling = _ceiling(setup, frame, bound, max_tokens)
    return Request(content, "stream" in body, max_tokens, estimate, ceiling)


def _ceiling(setup: Setup, frame: Frame, prompt: float, max_tokens: int) -> Usage | None:
    # A stated window may be smaller than the real one, to bring summaries forward.
    window = listed_window(setup.model) or setup.model.context_window or float("inf")
    searches = frame.searches
    if searches is None or min(prompt, window) == float("inf"):
        return None
    # The server reads the whole conversation again after each search, and after refusing one more.
    passes = searches + 2 if searches else 1
    tokens = sum(
        int(min(window, prompt + done * max_tokens + min(done, searches) * _SEARCH_RESULT))
        for done in range(passes)
    )
    return Usage(
        input_tokens=0 if frame.writes_cache else tokens,
        cache_write_tokens=tokens if frame.writes_cache else 0,
        output_tokens=passes * max_tokens,
        web_searches=searches,
    )


def _pages(document: Media) -> int | None:
    from pypdf import PdfReader

    try:
        return len(PdfReader(io.BytesIO(document.data)).pages)
    except Exception:  # A damaged file can make pypdf raise nearly anything.
        return None


def _encode(body: Json) -> bytes:
    try:
        return msgspec.json.encode(body)
    except UnicodeEncodeError:
        # The APIs refuse a lone surrogate even when it is escaped.
        return dumps(json.loads(_SURROGATE.sub("\ufffd", json.dumps(body, ensure_ascii=False))))
