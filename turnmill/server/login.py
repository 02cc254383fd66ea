"""Trading the token for a session, so that the token is in no address and no cookie."""

from typing import Annotated

from fastapi import APIRouter, Form, Request, Response

from turnmill.server.access import local
from turnmill.server.render import page, redirect

router = APIRouter()


@router.get("/login")
def login_form(request: Request, back: str = "/") -> Response:
    return page(request, "login", back=local(back), name="", wrong=False)


@router.post("/login")
def log_in(
    request: Request,
    token: Annotated[str, Form()],
    name: Annotated[str, Form(max_length=100)] = "",
    back: Annotated[str, Form()] = "/",
) -> Response:
    if not request.app.state.access.accepts(token.strip()):
        return page(request, "login", 401, back=local(back), name=name, wrong=True)
    request.session.clear()
    request.session["person"] = name.strip() or "console"
    return redirect(request, local(back))


@router.post("/logout")
def log_out(request: Request) -> Response:
    request.session.clear()
    return redirect(request, "/login")
