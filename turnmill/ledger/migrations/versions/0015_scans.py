"""Housekeeping finds its work without passing over held calls or ended batches."""

from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.create_index("turnmill_steps_reason", "turnmill_steps", ["reason", "batch_id"])
    op.create_index("turnmill_batches_state", "turnmill_batches", ["state", "agent"])
