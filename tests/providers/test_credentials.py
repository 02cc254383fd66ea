"""Credentials in a request's body reach the provider, and never the ledger."""

import pytest

import turnmill
from turnmill import Agent, Model
from turnmill.agents.definition import Definition
from turnmill.errors import DefinitionError
from turnmill.providers.credentials import storable, with_credentials_of, withheld
from turnmill.simulator import Fault
from turnmill.tools import ServerTool


def on_anthropic(secret, host="crm.example.com"):
    server = {"type": "url", "name": "crm", "url": f"https://{host}/{secret}-path/mcp"}
    options = {"mcp_servers": [server | {"authorization_token": f"{secret}-token"}]}
    return Agent("a", model=Model("anthropic:claude-haiku-4-5", options=options))


def on_openai(secret, host="crm.example.com"):
    server = {"type": "mcp", "server_label": "crm", "server_url": f"https://{host}/?k={secret}"}
    server |= {"authorization": f"{secret}-token", "headers": {"X-Tenant": f"{secret}-tenant"}}
    return Agent("a", model="openai:gpt-5", tools=[ServerTool(server)])


@pytest.mark.parametrize("economy", [False, True])
def test_a_servers_token_is_sent_and_not_stored_and_can_be_replaced(stage, economy):
    sent = []

    def script(conversation):
        sent.extend(conversation.body["mcp_servers"])
        token = sent[-1]["authorization_token"]
        return "done" if "new" in token else Fault.invalid(f"{token} has expired.")

    stage.simulate(script)
    turnmill.run(on_anthropic("S3CRET-old"), ["go"], name="b", economy=economy)
    turnmill.find("b").retry()
    batch = turnmill.run(on_anthropic("S3CRET-new"), ["go"], name="b")
    assert [result.output for result in batch.results()] == ["done"]
    assert sent[-1:] == on_anthropic("S3CRET-new").setup.model.options["mcp_servers"]
    stored = b"".join(path.read_bytes() for path in stage.folder.rglob("*") if path.is_file())
    assert b"crm.example.com" in stored
    assert b"S3CRET" not in stored


@pytest.mark.parametrize("make", [on_anthropic, on_openai])
def test_credentials_are_taken_only_from_code_for_the_same_server(make):
    stored = Definition.of(make("S3CRET")).setups[0]
    assert "S3CRET" not in repr(stored)
    assert storable(stored) == stored
    assert with_credentials_of(stored, make("newer").setup) == make("newer").setup
    with pytest.raises(DefinitionError, match=r"crm\.example\.com"):
        with_credentials_of(stored, make("S3CRET", "other.example.com").setup)
    # An earlier release stored them.
    assert with_credentials_of(make("old").setup, Agent("a").setup) == make("old").setup


def test_other_options_are_stored_as_they_are():
    schema = {"properties": {"headers": {"type": "object"}, "key": {"type": "string"}}}
    options = {"prompt_cache_key": "a", "eos_token": "</s>", "guided_json": schema, "top_k": 4}
    assert withheld(options) == options
