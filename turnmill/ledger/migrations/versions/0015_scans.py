"""Indexes that keep held calls, ended batches and healthy rows out of frequent queries."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.create_index("turnmill_steps_reason", "turnmill_steps", ["reason", "batch_id"])
    op.create_index("turnmill_batches_state", "turnmill_batches", ["state", "agent"])
    mark = sa.text("substr(name, length(name) - 20, 12)")
    op.create_index("turnmill_batches_mark", "turnmill_batches", [mark])
    troubled = sa.text("tool_errors > 0")
    op.create_index(
        "turnmill_runs_tool_errors",
        "turnmill_runs",
        ["row_key"],
        postgresql_where=troubled,
        sqlite_where=troubled,
    )
