import asyncio
import os
import runpy

import pytest
from aiohttp.test_utils import TestServer

import turnmill
from turnmill.agents.importer import load_agent


@pytest.fixture
async def web(example):
    application = runpy.run_path(example.folder / "local_web.py")["application"]
    async with TestServer(application(), host="127.0.0.1") as server:
        os.environ["SEARXNG_URL"] = url = f"http://127.0.0.1:{server.port}"
        yield url


async def research(stage, example):
    stage.simulate(example.script)
    return await asyncio.to_thread(turnmill.run, load_agent(str(example.agent)), example.rows)


async def test_the_report_quotes_the_pages_that_the_search_found(stage, example, web):
    os.environ["ALLOW_PRIVATE"] = "127.0.0.1"
    batch = await research(stage, example)
    pages = [{"status-429", "retry-after"}, {"backoff", "jitter"}, {"wal", "writers"}]
    for result, names in zip(batch.results(), pages, strict=True):
        assert set(result.output.sources) == {f"{web}/pages/{name}.html" for name in names}
    claim = "SQLite allows one writer at a time, even in WAL mode."
    assert claim in batch.result(3).output.summary
    assert batch.files(3).keys() == {"notes.md", "report.md"}
    assert f"{claim} <{web}/pages/writers.html>" in batch.files(3)["report.md"].decode()


async def test_local_pages_are_refused_unless_allowed(stage, example, web):
    os.environ.pop("ALLOW_PRIVATE", None)
    findings = (await research(stage, example)).result(1).output
    assert "private address" in findings.summary
    assert findings.sources == []


def test_without_searxng_the_provider_is_asked_to_search(stage, example):
    os.environ.pop("SEARXNG_URL", None)
    provider = stage.simulate([{"summary": "Nothing.", "sources": []}])
    stage.cli("run", example.agent, example.rows, "-o", "out.jsonl", "--budget", 5)
    offered = {tool["name"]: tool for tool in provider.requests[0].body["tools"]}
    assert offered["web_search"]["max_uses"] == 3
    assert "search_web" not in offered
