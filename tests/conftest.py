import contextlib
import os

import pytest
from hypothesis import settings

from tests.servers import Postgres, Redis
from tests.stage import Stage

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_environment():
    """No test sees the developer's keys or ledger, and none leaves settings behind."""
    before = dict(os.environ)
    for name in before:
        if name.startswith(("TURNMILL_", "ANTHROPIC_", "OPENAI_")):
            del os.environ[name]
    # With no key, the SDK would fall back on the developer's profile.
    os.environ["ANTHROPIC_CONFIG_DIR"] = os.devnull
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    return postgres.new_database()


@pytest.fixture
def redis():
    with Redis() as server:
        yield server


@pytest.fixture
def stage(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:
        stage = Stage(tmp_path, request, stack)
        yield stage
    for process in stage.processes:
        print(process.args, process.output, sep="\n")


@pytest.fixture(params=["sqlite", "postgres"])
def ledger(request, stage):
    """Runs a test once on each database."""
    if request.param == "postgres":
        stage.use_postgres()
    return request.param


@pytest.fixture
def short_waits(monkeypatch):
    """Failed calls of this process are soon made again."""
    monkeypatch.setattr("turnmill.orchestrator.retries.FIRST_DELAY", 0.01)
