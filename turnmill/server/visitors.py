"""Who is asking, and which role a request needs."""

import re
from dataclasses import dataclass

from fastapi import Request

from turnmill.api.tokens import ROLES, Role

# Any other request that changes something needs an operator.
_LESSER_WRITES: dict[Role, re.Pattern[str]] = {
    "viewer": re.compile(r"/logout"),
    "approver": re.compile(r"(/api)?(/approvals|/batches/[^/]+/rows/[^/]+/(rate|rating))"),
}


@dataclass(frozen=True)
class Visitor:
    """A `named` one has a token of their own. The server's token has the name that is typed."""

    name: str
    role: Role = "operator"
    named: bool = False

    def may(self, role: Role) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)

    def signs_as(self, typed: str) -> str:
        return self.name if self.named else typed


def visitor_of(request: Request) -> Visitor | None:
    found: Visitor | None = request.scope.get("visitor")
    return found


def role_needed(method: str, path: str) -> Role:
    if method in ("GET", "HEAD"):
        return "viewer"
    return next((role for role, it in _LESSER_WRITES.items() if it.fullmatch(path)), "operator")
