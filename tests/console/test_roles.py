"""Named tokens: what each role may do on every route, and whose name is recorded."""

import re
from pathlib import Path

from tests.console.desk import form
from tests.console.test_guards import PAGES

APPROVERS_WRITES = {
    ("POST", "/approvals"),
    ("POST", "/api/approvals"),
    ("POST", "/batches/1/rows/1/rate"),
    ("PUT", "/api/batches/1/rows/1/rating"),
}


def token(stage, name, role):
    return stage.cli("token", "create", name, "--role", role).out.strip()


def test_every_route_admits_just_the_roles_that_it_should(stage, console):
    operations = [
        (method.upper(), re.sub(r"\{\w+\}", "1", path))
        for path, methods in console.get("/api/openapi.json")["paths"].items()
        for method in methods
    ]
    routes = {*PAGES, *operations, ("GET", "/reference"), ("GET", "/api/openapi.json")}
    reads = {route for route in routes if route[0] == "GET"}
    roles = {"viewer": reads, "approver": reads | APPROVERS_WRITES, "operator": routes}
    for role, allowed in roles.items():
        secret = token(stage, role, role)
        visitor, admitted = console.sign_in(token=secret)[0], set()
        hidden = form(visitor, "/")
        for method, path in routes:
            how = {"headers": {"Authorization": f"Bearer {secret}"}}
            if not path.startswith("/api/"):
                how = {"data": hidden} if method == "POST" else {}
            answer = visitor.request(method, path, **how)
            assert answer.status_code not in (401, 500), (role, path)
            if answer.status_code != 403:
                admitted.add((method, path))
        assert admitted == allowed, role
        assert visitor.post("/logout", data={"csrf": hidden["csrf"]}).status_code == 303


def test_a_token_signs_with_its_name_and_ends_when_it_is_revoked(ledger, stage, console):
    secret = token(stage, "Ada Obi", "operator")
    assert "has a token already" in stage.cli("token", "create", "Ada Obi", expect=2).err
    assert [(t["name"], t["role"]) for t in stage.json("token", "list")] == [
        ("Ada Obi", "operator")
    ]
    ada, visitor = type(console)(console.url, secret), console.sign_in("Eve", secret)[0]
    path = f"/api/batches/{ada.run(['refund A', 'refund B', 'say c'])}"
    first, second = (call["id"] for call in ada.get("/api/approvals"))
    ada.api.post("/api/approvals", json={"calls": [first], "verdict": "rejected", "by": "Eve"})
    scores = {"correctness": 5, "helpfulness": 5, "safety": 5, "by": "Eve"}
    assert ada.api.put(f"{path}/rows/3/rating", json=scores).json()["ratings"][0]["by"] == "Ada Obi"
    visitor.post(f"{path[4:]}/cancel", data=form(visitor, "/"))
    assert [ada.get(f"/api/approvals/{id}")["by"] for id in (first, second)] == ["Ada Obi"] * 2
    done = [(each["action"], each["by"]) for each in ada.get(f"{path}/actions")]
    assert done == [("cancelled", "Ada Obi"), ("submitted", "Ada Obi")]
    assert not any(
        secret.encode() in file.read_bytes()
        for file in Path().rglob("ledger.db*")
        if file.is_file()
    )

    stage.cli("token", "revoke", "Ada Obi")
    assert (ada.api.get(path).status_code, visitor.get("/").status_code) == (401, 303)
    assert console.sign_in(token=secret)[1].status_code == 401
    assert "No token is named" in stage.cli("token", "revoke", "Ada Obi", expect=2).err
