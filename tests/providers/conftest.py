import json

import pytest
from aiohttp import web

from tests.providers.chat import NAMES, TOOLS, Chat
from turnmill.providers import Client, Model, Setup
from turnmill.simulator import Simulator


@pytest.fixture(autouse=True)
def no_ambient_provider(monkeypatch):
    for vendor in "ANTHROPIC", "OPENAI":
        for setting in "API_KEY", "AUTH_TOKEN", "BASE_URL", "CUSTOM_HEADERS":
            monkeypatch.delenv(f"{vendor}_{setting}", raising=False)


@pytest.fixture
def sim(monkeypatch, no_ambient_provider):
    with Simulator("Done.") as simulator:
        for variable, value in simulator.env.items():
            monkeypatch.setenv(variable, value)
        yield simulator


@pytest.fixture(params=NAMES)
def wire(request):
    return request.param


@pytest.fixture
async def connect(sim, wire):
    """Opens a conversation with the simulator, in the format under test."""
    clients = []

    def connect(model=None, *, stream=False, connections=4, tools=TOOLS, **setup):
        model = Model(**{"name": NAMES[wire], **(model or {})})
        clients.append(Client(model, connections))
        return Chat(clients[-1], Setup(model, tools=tools, **setup), stream)

    yield connect
    for client in clients:
        await client.close()


@pytest.fixture(params=[False, True], ids=["plain", "streamed"])
def chat(request, connect):
    return connect(stream=request.param)


@pytest.fixture
async def canned(connect, wire):
    """Opens a conversation with a server that gives one response: JSON, or a list of events."""
    runners = []

    async def canned(body, status=200, headers=None, **setup):
        streamed = status == 200 and isinstance(body, list)

        async def respond(request):
            if not streamed:
                return web.json_response(body, status=status, headers=headers)
            data = (event if isinstance(event, str) else json.dumps(event) for event in body)
            text = "".join(f"data: {each}\n\n" for each in data)
            return web.Response(text=text, content_type="text/event-stream")

        runners.append(web.ServerRunner(web.Server(respond)))
        await runners[-1].setup()
        await web.TCPSite(runners[-1], "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{runners[-1].addresses[0][1]}"
        name = f"{wire}:open-weights"
        return connect({"name": name, "base_url": url}, stream=streamed, **setup)

    yield canned
    for runner in runners:
        await runner.cleanup()
