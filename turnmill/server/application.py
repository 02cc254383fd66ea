"""The routes, behind their guards, with every error turned into a message."""

from importlib.metadata import version
from pathlib import Path

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.sessions import SessionMiddleware

from turnmill.api.host import Host, KeyReused
from turnmill.errors import InputError, ServerError, TurnmillError
from turnmill.monitoring import ledger_metrics
from turnmill.server import (
    batch_pages,
    downloads,
    evaluation_pages,
    json_api,
    login,
    openapi,
    review_pages,
)
from turnmill.server.access import Access, Gate, SecureCookies, check_form
from turnmill.server.bodies import BodyLimits
from turnmill.server.parameters import TheHost
from turnmill.server.render import refusal

SESSION_SECONDS = 12 * 3600
_STATUSES = ((KeyReused, 409), (InputError, 422), (ServerError, 503), (TurnmillError, 409))

probes = APIRouter(include_in_schema=False)


@probes.get("/healthz")
async def healthz() -> Response:
    """It leaves the ledger alone: restarting the server would not end a database's outage."""
    return PlainTextResponse("ok\n")


@probes.get("/metrics")
def metrics(host: TheHost) -> Response:
    return Response(ledger_metrics.render(host.deployment), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def build(host: Host, access: Access) -> FastAPI:
    # Cookies ignore ports, so the name keeps two ledgers' consoles from signing each other out.
    cookie = f"turnmill-{host.deployment.database.token[:8]}"
    app = FastAPI(
        title="turnmill",
        version=version("turnmill"),
        openapi_url=None,
        redirect_slashes=False,
        middleware=[
            Middleware(SecureCookies),
            Middleware(SessionMiddleware, access.token, cookie, SESSION_SECONDS),
            Middleware(Gate, access),
            Middleware(BodyLimits),
        ],
    )
    for kind in (TurnmillError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _explain)
    app.state.host, app.state.access = host, access
    for router in (probes, json_api.router, downloads.router, openapi.router):
        app.include_router(router)
    for module in (login, batch_pages, review_pages, evaluation_pages):
        app.include_router(
            module.router, dependencies=[Depends(check_form)], include_in_schema=False
        )
    app.mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    return app


def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return refusal(request, error.status_code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        if isinstance(error.body, bytes):
            return refusal(request, 415, "Send JSON, with Content-Type: application/json.")
        problems = (f"{'.'.join(map(str, e['loc']))[:100]}: {e['msg']}" for e in error.errors()[:5])
        return refusal(request, 422, "; ".join(problems) + ".")
    status = next(status for kind, status in _STATUSES if isinstance(error, kind))
    return refusal(request, status, str(error))
