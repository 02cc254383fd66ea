"""Who may ask what. Everything is closed unless it is listed here as open."""

import os
import re
import secrets
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from urllib.parse import quote, urlencode

from fastapi import HTTPException, Request
from starlette.datastructures import MutableHeaders
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turnmill.errors import InputError
from turnmill.server.render import is_api, refusal

_TOKEN = re.compile(r"[!-~]{16,}")
_OPEN = re.compile(r"/(healthz|metrics|login|static/[\w.]+)")
# DNS rebinding needs a name in public DNS. These are IP addresses, and names without a dot.
_UNREBINDABLE = re.compile(r"[\d.]+|\[[\da-f:.]+\]|[\w-]+")
# Browsers read "//host" and "/\host" as other sites, and drop tabs and newlines first.
_LOCAL = re.compile(r"/(?!/)[!-\[\]-~]*")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class Access:
    token: str = field(repr=False)
    hosts: tuple[str, ...] = ()
    generated: bool = False

    @classmethod
    def from_environment(cls) -> "Access":
        token = os.environ.get("TURNMILL_TOKEN", "").strip()
        if token and not _TOKEN.fullmatch(token):
            raise InputError(
                "TURNMILL_TOKEN must be at least 16 ASCII characters with no spaces, so that it "
                "cannot be guessed. Make one with `openssl rand -hex 24`, or unset it."
            )
        hosts = os.environ.get("TURNMILL_ALLOWED_HOSTS", "").lower().replace(",", " ").split()
        return cls(token or secrets.token_hex(24), tuple(hosts), generated=not token)

    def accepts(self, token: str) -> bool:
        return _same(token, self.token)

    def answers_to(self, host: str) -> bool:
        name = re.sub(r":\d+$", "", host.lower())
        return bool(_UNREBINDABLE.fullmatch(name)) or any(fnmatchcase(name, h) for h in self.hosts)


class Gate:
    """Decides before any of a request's body is read, and sets the headers that confine a page."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def confine(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await (self._objection(Request(scope)) or self._app)(scope, receive, confine)

    def _objection(self, request: Request) -> Response | None:
        if not self._access.answers_to(request.headers.get("host", "")):
            why = "This server does not answer to that name. Add it to TURNMILL_ALLOWED_HOSTS."
            return refusal(request, 421, why)
        path, reads = request.scope["path"], request.method in ("GET", "HEAD")
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        bearer = scheme.lower() == "bearer" and self._access.accepts(token.strip())
        signed_in = "person" in request.session
        if _OPEN.fullmatch(path):
            return None
        if is_api(request):
            # A cookie goes along with any site's requests, so here it is good only for reading.
            if bearer or (signed_in and reads):
                return None
            why = "Send the server's token in a header: Authorization: Bearer TOKEN"
            return refusal(request, 401, why, {"WWW-Authenticate": "Bearer"})
        if signed_in:
            return None
        return RedirectResponse(f"/login?{urlencode({'back': quote(path) if reads else '/'})}", 303)


class SecureCookies:
    """Keeps a cookie that was set over HTTPS, as a trusted proxy reports it, off plain HTTP."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def mark(message: Message) -> None:
            if message["type"] == "http.response.start" and scope["scheme"] == "https":
                headers = MutableHeaders(scope=message)
                if "set-cookie" in headers:
                    headers["set-cookie"] += "; secure"
            await send(message)

        await self._app(scope, receive, mark)


async def check_form(request: Request) -> None:
    """A form must carry its session's secret, which no other site or port can read."""
    if request.method != "POST":
        return
    given, secret = (await request.form()).get("csrf"), request.session.get("csrf")
    own = request.headers.get("sec-fetch-site", "same-origin") == "same-origin"
    if not (own and secret and isinstance(given, str) and _same(given, secret)):
        raise HTTPException(403, "This form is stale, or came from elsewhere. Reload its page.")


def local(address: str) -> str:
    """The address if it is on this site, or else the front page."""
    return address if _LOCAL.fullmatch(address) else "/"


def _same(given: str, secret: str) -> bool:
    return given.isascii() and secrets.compare_digest(given, secret)
