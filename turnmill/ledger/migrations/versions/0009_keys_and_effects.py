"""Rows have identities and homes, and the calls that had effects so far are put on record."""

import hashlib
import json
import secrets
import uuid
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from alembic import op

from turnmill import codec
from turnmill.digests import canonical, salted

revision = "0009"
down_revision = "0008"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
_PAGE = 2000

_MADE = """
SELECT c.run_id, c.turn, c.position, c.name, c.input, c.started_at, r.opening
FROM turnmill_records c JOIN turnmill_runs u ON u.id = c.run_id
JOIN turnmill_rows r ON r.key = u.row_key
WHERE c.effect AND c.kind = 'tool' AND NOT c.internal AND c.run_id < :end
    AND (c.run_id, c.turn, c.position) > (:run, :turn, :position)
ORDER BY c.run_id, c.turn, c.position LIMIT :most
"""
_BEGUN = """
SELECT s.id, s.name, s.input, s.since FROM turnmill_steps s
WHERE s.batch_id = :batch AND s.kind = 'tool' AND NOT s.internal AND s.attempt > 0
"""


def upgrade() -> None:
    _add_columns()
    effects = _add_tables()
    connection, salt = op.get_bind(), secrets.token_hex(16)
    connection.execute(sa.text("UPDATE turnmill_identity SET salt = :salt"), {"salt": salt})
    listed = "SELECT id, name, token, agent, definition, options FROM turnmill_batches"
    for id, name, token, agent, definition, options in connection.execute(sa.text(listed)).all():
        origin, how = salted(salt, "origin", name.partition("~")[0]), json.loads(options)
        # What an evaluation did was faked.
        how["trial"] = json.loads(definition)["members"][""]["kind"] in ("Examiner", "EvalAgent")
        amend = "UPDATE turnmill_batches SET origin = :origin, options = :options WHERE id = :id"
        values = {"origin": origin, "options": json.dumps(how).encode(), "id": id}
        connection.execute(sa.text(amend), values)
        for page in () if how["trial"] else _calls(connection, id):
            op.bulk_insert(effects, [_effect(salt, token, agent, origin, *call) for call in page])


def _calls(connection: sa.Connection, batch: int) -> Iterator[list[Any]]:
    """Those that had an effect or may have, and those that are between two tries."""
    after = {"run": f"{batch}-", "turn": 0, "position": 0, "end": f"{batch}.", "most": _PAGE}
    while page := connection.execute(sa.text(_MADE), after).all():
        yield list(page)
        after |= dict(zip(("run", "turn", "position"), page[-1], strict=False))
    opening = sa.text("SELECT opening FROM turnmill_rows WHERE key = :key")
    for id, name, call, since in connection.execute(sa.text(_BEGUN), {"batch": batch}).all():
        run, _, place = id.rpartition(":")
        key = batch << 32 | int(run.partition(":")[0].partition("-")[2])
        prompt = connection.execute(opening, {"key": key}).scalar()
        yield [(run, *map(int, place.split(".")), name, call, since, prompt)]


def _effect(salt: str, token: str, agent: str, origin: str, *stored: Any) -> dict[str, Any]:
    run, turn, position, name, input, at, opening = stored
    call = json.loads(input)
    # The key that its tries have had so far.
    named = codec.dumps([token, f"{run}:{turn}.{position}", call["tool"], call["arguments"]])
    return {
        "run_id": run,
        "turn": turn,
        "position": position,
        "id": secrets.token_hex(8),
        "name": name,
        "arguments": salted(salt, "arguments", canonical(call["arguments"])),
        "subject": run.partition(":")[0],
        "prompt": f"{salted(salt, 'prompt', agent, bytes(opening))}:{origin}",
        "key": str(uuid.UUID(bytes=hashlib.sha256(named).digest()[:16], version=4)),
        "at": at or 1,
    }


def _add_columns() -> None:
    columns: dict[str, list[sa.Column[Any]]] = {
        "identity": [sa.Column("salt", sa.String)],
        "batches": [sa.Column("origin", sa.String)],
        "rows": [
            sa.Column("identity", Id),
            sa.Column("prompt", sa.String),
            sa.Column("previous", sa.BigInteger),
            sa.Column("home", sa.BigInteger),
            sa.Column("kept_in", sa.Integer),
            sa.Column("following", sa.Boolean, server_default=sa.text("false"), nullable=False),
            sa.Column("lifted_at", sa.Double),
        ],
        "runs": [sa.Column("model", sa.String)],
        "steps": [sa.Column("repeats", sa.String), sa.Column("once", sa.String)],
        "tallies": [
            sa.Column(name, sa.BigInteger, server_default="0", nullable=False)
            for name in ("following", "kept", "kept_cost")
        ],
    }
    for table, new in columns.items():
        for column in new:
            op.add_column(f"turnmill_{table}", column)
    op.create_index("ix_turnmill_batches_agent", "turnmill_batches", ["agent"])
    _index_some("turnmill_rows_kept", "rows", ["kept_in", "home"], "kept_in IS NOT NULL")
    _index_some("turnmill_rows_following", "rows", ["home"], "following")
    _index_some("turnmill_rows_previous", "rows", ["previous"], "previous IS NOT NULL")


def _add_tables() -> sa.Table:
    op.create_table(
        "turnmill_latest",
        sa.Column("identity", Id, primary_key=True),
        sa.Column("row_key", sa.BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "turnmill_indexed",
        sa.Column("scheme", Id, primary_key=True),
        sa.Column("batch_id", sa.Integer, primary_key=True, index=True),
        sa.Column("rows", sa.Integer, nullable=False),
        sa.Column("native", sa.Boolean, nullable=False),
    )
    op.create_table(
        "turnmill_keys",
        sa.Column("agent", Id, primary_key=True),
        sa.Column("titles", sa.LargeBinary, primary_key=True),
        sa.Column("space", sa.String, nullable=False),
        sa.Column("used_at", sa.Double, nullable=False),
    )
    op.create_table(
        "turnmill_aliases",
        sa.Column("identity", Id, primary_key=True),
        sa.Column("older", Id, primary_key=True, index=True),
    )
    effects = op.create_table(
        "turnmill_effects",
        sa.Column("run_id", Id, primary_key=True),
        sa.Column("turn", sa.Integer, primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("id", Id, primary_key=True),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("arguments", sa.String, nullable=False),
        sa.Column("subject", Id, nullable=False, index=True),
        sa.Column("prompt", Id, nullable=False, index=True),
        sa.Column("once", Id),
        sa.Column("key", sa.String, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("state", sa.String),
        sa.Column("call", sa.LargeBinary),
        sa.Column("result", sa.LargeBinary),
    )
    _index_some("turnmill_effects_once", "effects", ["once"], "once IS NOT NULL")
    return effects


def _index_some(name: str, table: str, columns: list[str], which: str) -> None:
    where = sa.text(which)
    op.create_index(name, f"turnmill_{table}", columns, postgresql_where=where, sqlite_where=where)
