import os
from pathlib import Path

import psycopg
import pytest

from tests.servers import Postgres

CACHE = Path(__file__).parents[2] / ".cache"
os.environ.setdefault("FASTEMBED_CACHE_PATH", str(CACHE / "fastembed"))


@pytest.fixture(scope="session")
def pgvector():
    programs = CACHE / "pgvector/bin"
    assert programs.is_dir(), "Run scripts/install-pgvector."
    server = Postgres()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POSTGRES_BIN", str(programs))
        server.__enter__()
    yield server
    server.__exit__()


@pytest.fixture(params=["sqlite", pytest.param("pgvector", marks=pytest.mark.conda), "postgres"])
def database(request, stage):
    """Each way to keep vectors. The last is a PostgreSQL in which pgvector cannot be enabled."""
    if request.param == "sqlite":
        return request.param
    url = request.getfixturevalue(request.param).new_database()
    if request.param == "postgres":
        name = url.rpartition("/")[2]
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"CREATE ROLE {name} LOGIN; GRANT ALL ON SCHEMA public TO {name}")
        url = url.replace("//postgres@", f"//{name}@")
    os.environ["TURNMILL_DATABASE_URL"] = url
    return request.param
