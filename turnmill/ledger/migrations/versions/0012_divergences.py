"""The rows that a replay found to diverge."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.create_table(
        "turnmill_divergences",
        sa.Column("batch_id", sa.Integer(), primary_key=True),
        sa.Column("row", sa.Integer(), primary_key=True),
    )
