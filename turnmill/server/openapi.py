"""Routes that answer with structs, and the OpenAPI document that describes them."""

from collections.abc import Callable
from functools import wraps
from http import HTTPStatus
from typing import Any, ParamSpec, TypeVar, get_type_hints

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from msgspec import Struct
from msgspec.json import schema_components

from turnmill import codec
from turnmill.server.render import page

P = ParamSpec("P")
T = TypeVar("T")

router = APIRouter(include_in_schema=False)
_schemas: dict[str, Any] = {}


class Problem(Struct):
    """What went wrong, and the way out."""

    error: str


def _described(shape: Any, description: str) -> dict[str, Any]:
    (schema,), named = schema_components([shape], ref_template="#/components/schemas/{name}")
    _schemas.update(named)
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def api_router() -> APIRouter:
    return APIRouter(
        prefix="/api",
        responses={"4XX": _described(Problem, "Refused")},
        generate_unique_id_function=lambda route: route.name,
    )


def as_json(value: object, code: int = 200) -> Response:
    return Response(codec.dumps(value), code, media_type="application/json")


def documented(shape: Any, *codes: int) -> dict[int | str, dict[str, Any]]:
    return {code: _described(shape, HTTPStatus(code).phrase) for code in codes}


def route(api: APIRouter, method: str, path: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Serve a function's result as JSON. FastAPI itself can neither encode nor describe structs."""

    def register(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def respond(*args: P.args, **kwargs: P.kwargs) -> Response:
            return as_json(function(*args, **kwargs))

        answers = documented(get_type_hints(function)["return"], 200)
        api.add_api_route(path, respond, methods=[method], response_model=None, responses=answers)
        return function

    return register


def _document(request: Request) -> dict[str, Any]:
    document: dict[str, Any] = request.app.openapi()
    document["security"] = [{"token": []}]
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["components"]["schemas"] |= _schemas
    return document


@router.get("/api/openapi.json")
def description(request: Request) -> Response:
    return JSONResponse(_document(request))


@router.get("/reference")
def reference(request: Request) -> Response:
    return page(request, "reference", document=_document(request))
