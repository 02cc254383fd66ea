"""Sorts a provider's refusals by who has to act: the fleet, the call, the row or a person."""

from collections.abc import Mapping
from typing import Any

from turnmill.codec import Json, loads, printable
from turnmill.providers.exchange import ProviderError
from turnmill.providers.rate_headers import rate_limits
from turnmill.waits import retry_after

_ACCOUNT_CODES = {
    "billing_error",
    "billing_hard_limit_reached",
    "contract_spend_limit_reached",
    "enforced_spend_limit_reached",
    "insufficient_quota",
    "model_not_found",
    "organization_on_hold",
}
_ACCOUNT_PHRASES = ("credit balance is too low", "api usage limits", "organization_on_hold")
# A wrong address would fail every row alike, so it pauses the batch as a wrong key does.
_ACCOUNT_STATUSES = {*range(300, 400), 401, 402, 403, 404, 405, 407}
# A gateway that gave up waiting does not stop the model behind it.
_TIMEOUT_STATUSES = {408, 502, 504, 520, 524}
# The status that an error would have had, when it comes inside a stream or a batch.
_STATUSES = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "context_length_exceeded": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "timeout_error": 504,
    "overloaded_error": 529,
}
_LONGEST_MESSAGE = 600


def refusal(
    status: int, headers: Mapping[str, str], body: bytes, key: str | None, *, began: bool = False
) -> ProviderError:
    """Classify an error body. `began` says that it came after the model may have started work."""
    error = error_in(body) or {}
    details = error.get("details")
    code = details.get("error_code") if isinstance(details, dict) else None
    codes = [str(c) for c in (code, error.get("code"), error.get("type")) if c]
    text = str(error.get("message") or body.decode(errors="replace"))
    label = " ".join([f"HTTP {status}"] * (status != 200) + codes[:1]) or "error"
    message = scrubbed(f"{label}: {text}", key)
    if status == 200:
        status = _implied_status(codes)

    said = text.lower()
    should_retry = headers.get("x-should-retry")
    limits = rate_limits(headers)
    if _ACCOUNT_CODES.intersection(codes) or (
        status in (400, 429) and any(phrase in said for phrase in _ACCOUNT_PHRASES)
    ):
        return ProviderError("account", message, maybe_billed=began)
    # OpenAI throttles a request that is larger than the whole limit, and no wait will help it.
    if status == 429 and not said.startswith("request too large"):
        wait = retry_after(headers)
        return ProviderError(
            "throttled", message, retry_after=wait, maybe_billed=began, limits=limits
        )
    maybe_billed = began or status in _TIMEOUT_STATUSES
    if should_retry == "true" or (
        should_retry != "false" and (status in (408, 409) or status >= 500)
    ):
        return ProviderError(
            "transient",
            message,
            retry_after=retry_after(headers),
            maybe_billed=maybe_billed,
            overloaded=status in (408, 503, 504, 529),
            limits=limits,
        )
    if status in _ACCOUNT_STATUSES:
        return ProviderError("account", message, maybe_billed=maybe_billed)
    return ProviderError("row", message, maybe_billed=maybe_billed, limits=limits)


def error_in(body: bytes) -> Json | None:
    try:
        document: Any = loads(body)
    except (ValueError, RecursionError):
        return None
    error = document.get("error") if isinstance(document, dict) else None
    if not error:
        return None
    return error if isinstance(error, dict) else {"message": error}


def _implied_status(codes: list[str]) -> int:
    for code in codes:
        if code in _STATUSES:
            return _STATUSES[code]
        if len(code) == 3 and code.isdecimal():
            return int(code)
        if "image" in code or "policy" in code:
            return 400
    return 500


def scrubbed(text: str, key: str | None) -> str:
    """One short line without the key, whatever a server or a proxy sent."""
    # A stand-in key such as "x" is no secret, and replacing it would garble the message.
    if key and len(key) >= 8:
        text = text.replace(key, "[key]")
    line = " ".join(printable(text[:_LONGEST_MESSAGE]).split())
    return "".join(character if character.isprintable() else "\ufffd" for character in line)


def unfinished(reason: str | None) -> ProviderError:
    message = f"The reply ended without a known stop reason ({reason!r:.60})."
    return ProviderError("transient", message, maybe_billed=True)


def cut_stream() -> ProviderError:
    return ProviderError("transient", "The stream ended before the reply did.", maybe_billed=True)
