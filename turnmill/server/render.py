"""Pages from templates, in which any text that is filled in stays text."""

import base64
import json
import re
import secrets
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from urllib.parse import quote, urlencode

from fastapi import Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from turnmill import codec
from turnmill.api import approvals
from turnmill.durations import duration, roughly
from turnmill.media import Media
from turnmill.money import money

# What is invisible, cannot be encoded, or could reorder the call that a person is approving.
_HIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def compact(number: float) -> str:
    for unit, size in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{unit}"
    return f"{number:.3g}"


def _ago(moment: float) -> str:
    seconds = time.time() - moment
    return "just now" if seconds < 60 else f"{roughly(seconds)} ago"


def _pretty(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


def _gist(value: object) -> str:
    """The start of a value, on one line."""
    parts = value.values() if isinstance(value, dict) else [value]
    return " · ".join(_pretty(part)[:200] for part in parts if part not in (None, ""))[:200]


def _data_url(media: Media) -> str:
    return f"data:{media.type};base64,{base64.b64encode(media.data).decode()}"


def link(*path: object, **query: object) -> str:
    """An address on this site, from its segments and those parameters that have a value."""
    given = {name: value for name, value in query.items() if value is not None}
    segments = "/".join(quote(str(segment), safe="") for segment in path)
    return f"/{segments}?{urlencode(given, errors='backslashreplace')}".removesuffix("?")


templates = Environment(
    loader=PackageLoader("turnmill.server"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.globals["link"] = link
templates.filters |= {
    "ago": _ago,
    "compact": compact,
    "count": "{:,}".format,
    "data_url": _data_url,
    "duration": duration,
    "gist": _gist,
    "money": money,
    "percent": "{:.0%}".format,
    "pretty": _pretty,
    "utc": lambda moment: f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S} UTC",
}


def page(request: Request, template: str, code: int = 200, **values: object) -> Response:
    session = request.session
    # An error page must not need the ledger, which may be what failed.
    informed = "person" in session and code == 200
    html = templates.get_template(f"{template}.html").render(
        person=session.get("person"),
        csrf=session.get("csrf") or session.setdefault("csrf", secrets.token_urlsafe()),
        notice=session.pop("notice") if "notice" in session else None,
        held=approvals.count(request.app.state.host.deployment.database) if informed else 0,
        **values,
    )
    return HTMLResponse(_HIDDEN.sub(lambda found: ascii(found[0])[1:-1], html), code)


def redirect(request: Request, address: str, notice: str = "") -> Response:
    """The answer to a form. The next page shows the notice."""
    if notice:
        request.session["notice"] = notice[:1000]  # Browsers drop a cookie over 4 kB.
    return RedirectResponse(address, 303)


def is_api(request: Request) -> bool:
    return bool(request.scope["path"].startswith("/api/"))


def refusal(
    request: Request, code: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    if is_api(request):
        response = Response(codec.dumps({"error": message}), code, media_type="application/json")
    else:
        response = page(request, "error", code, message=message, status=code)
    response.headers.update(headers or {})
    return response
