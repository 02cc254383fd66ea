"""Whatever a tool returns or raises, as something that a model can read and a ledger can keep."""

import asyncio
import traceback
from collections.abc import Callable
from types import CoroutineType
from typing import Any, Literal

import msgspec
from pydantic_core import to_json

from turnmill import codec
from turnmill.media import Media
from turnmill.redaction import redact

MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


class ToolError(Exception):
    """The call failed and had no effect. The model reads the message, and may try again."""


class ToolUnavailable(ToolError):
    """The call had no effect, and may succeed later: after `retry_after` seconds, if given."""

    def __init__(self, message: str = "", retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = max(float(retry_after or 0), 0.0)


class ToolResult(msgspec.Struct, omit_defaults=True):
    """How a call ended. After "raised" or "timeout", nobody knows whether it had its effect.

    `is_json` says that `text` is the JSON form of a return value that was not a string.
    `retry_after` is set on an "error" that may pass, to the least seconds to wait, which may be 0.
    """

    text: str
    outcome: Literal["ok", "error", "raised", "timeout"] = "ok"
    media: list[Media] = []
    is_json: bool = False
    retry_after: float | None = None

    @property
    def transient(self) -> bool:
        """Whether another try could end differently."""
        return self.outcome in ("raised", "timeout") or self.retry_after is not None


def attempt(function: Callable[..., Any], arguments: dict[str, Any]) -> ToolResult:
    """Call a function away from the event loop."""
    try:
        value = function(**arguments)
        return returned(asyncio.run(value) if isinstance(value, CoroutineType) else value)
    except BaseException as error:
        return raised(error)


def returned(value: object) -> ToolResult:
    if type(value) is str:
        return ToolResult(value)
    if isinstance(value, ToolResult):
        return value
    if isinstance(value, (bytes, bytearray)):
        return ToolResult(value.decode(errors="backslashreplace"))
    if isinstance(value, Media):
        value = [value]
    if isinstance(value, (list, tuple)) and any(isinstance(part, Media) for part in value):
        media = [_viewable(part) for part in value if isinstance(part, Media)]
        texts = [returned(part).text for part in value if not isinstance(part, Media)]
        return ToolResult("\n".join(texts), media=media)
    try:
        encoded = to_json(value, inf_nan_mode="strings", fallback=_simpler)
    except (ValueError, TypeError, RecursionError):
        # The tool has done its work, so a cycle or binary data must not make the call a failure.
        return ToolResult(repr(value))
    if encoded.startswith(b'"'):  # A date, a Decimal or the like reads better without quotes.
        return ToolResult(codec.loads(encoded))
    return ToolResult(encoded.decode(), is_json=True)


def raised(error: BaseException) -> ToolResult:
    # This survives an exception whose own __str__ raises.
    message = str(traceback.TracebackException(type(error), error, None, compact=True))
    if isinstance(error, ToolError):
        wait = error.retry_after if isinstance(error, ToolUnavailable) else None
        return ToolResult(redact(message) or "The call failed.", "error", retry_after=wait)
    name = type(error).__name__
    return ToolResult(redact(f"{name}: {message}" if message else name), "raised")


def _viewable(media: Media) -> Media:
    if media.type not in MEDIA_TYPES:
        raise ValueError(f"a model cannot see {media.type}; return {', '.join(MEDIA_TYPES)}")
    return media


def _simpler(value: Any) -> object:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    # NumPy's arrays and scalars, and the columns of data frames.
    return value.tolist() if hasattr(value, "tolist") else str(value)
