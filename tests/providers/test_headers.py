import copy
import pickle

import pytest
from aiohttp import web

import turnmill
from tests.providers.chat import NAMES
from turnmill import Agent, Model, Pipeline, codec
from turnmill.errors import DefinitionError
from turnmill.providers import Client
from turnmill.simulator import Fault
from turnmill.simulator.fronts import Front

TOKEN = "gateway-token-0123456789"


@pytest.fixture
def seen(monkeypatch):
    """The headers of each request that the simulator gets."""
    seen, authorize = [], Front.authorize

    def note(front, request: web.Request, body=b""):
        seen.append(request.headers)
        authorize(front, request, body)

    monkeypatch.setattr(Front, "authorize", note)
    return seen


async def test_headers_are_sent_and_can_carry_the_credentials(sim, connect, wire, seen):
    url = sim.url if wire == "anthropic" else f"{sim.url}/v1"
    headers = {"Authorization": f"Bearer {sim.api_key}", "X-Team": "billing", "User-Agent": "ours"}
    await connect({"base_url": url, "headers": headers}, stream=True).say("Hello.")
    assert {name: seen[0].getall(name) for name in headers} == {n: [v] for n, v in headers.items()}


async def test_a_server_that_takes_no_key_is_sent_none(sim, connect, wire, seen):
    sim.api_key = None
    await connect({"base_url": sim.url if wire == "anthropic" else f"{sim.url}/v1"}).say("Hello.")
    assert "authorization" not in seen[0]


@pytest.mark.parametrize("economy", [False, True])
def test_each_members_headers_reach_its_calls_and_never_the_ledger(stage, seen, economy):
    def member(name):
        headers = {"x-gateway": f"{TOKEN}-{name}"}
        return Agent(name, model=Model(NAMES["anthropic"], headers=headers))

    stage.simulate(lambda talk: "Next." if talk.prompt == "Go." else Fault.invalid(f"{TOKEN}-b?"))
    team = Pipeline("team", stages=[member("a"), member("b")])
    [row] = turnmill.run(team, ["Go."], economy=economy).results()
    assert [*dict.fromkeys(headers["x-gateway"] for headers in seen)] == [
        f"{TOKEN}-{n}" for n in "ab"
    ]
    assert "400" in row.error.message or "invalid_request" in row.error.message
    stored = b"".join(path.read_bytes() for path in stage.folder.rglob("*") if path.is_file())
    assert b"x-gateway" in stored
    assert TOKEN.encode() not in stored


def test_a_stored_model_takes_headers_only_from_code_for_the_same_server():
    model = Model("openai:m", base_url="http://127.0.0.1:1", headers={"X-Key": TOKEN})
    stored = codec.decode(codec.dumps(model), Model)
    assert TOKEN not in repr(model) + repr(stored)
    for same in (
        stored.with_headers_of(model),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert same.sent_headers == {"x-key": TOKEN}
    elsewhere = Model("openai:m", base_url="http://127.0.0.1:2", headers={"X-Key": TOKEN})
    with pytest.raises(DefinitionError, match="header x-key"):
        Client(stored.with_headers_of(elsewhere), 1)


async def test_a_workspace_has_a_quota_of_its_own_and_a_beta_has_not(connect):
    plain = connect().client.account
    assert connect({"headers": {"anthropic-beta": "new"}}).client.account == plain
    assert connect({"headers": {"Anthropic-Workspace-Id": "w1"}}).client.account != plain


@pytest.mark.parametrize(
    "headers",
    [{"X-A": "secret\r\nX-B: 1"}, {"X-A": None}, {"Key: secret": ""}, {"Host": "secret"}, "secret"],
)
def test_a_bad_header_is_refused_unquoted(headers):
    with pytest.raises(DefinitionError, match="header") as caught:
        Model("openai:m", headers=headers)
    assert "secret" not in str(caught.value)
