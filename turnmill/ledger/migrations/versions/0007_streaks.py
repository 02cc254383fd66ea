"""Streaks of failed tool calls, and crashes in approval rules, are counted in the ledger."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column(
        "turnmill_steps",
        sa.Column("screenings", sa.BigInteger(), server_default="0", nullable=False),
    )
    op.create_table(
        "turnmill_streaks",
        sa.Column("batch_id", sa.Integer(), primary_key=True),
        sa.Column("tool", Id, primary_key=True),
        sa.Column("state", sa.LargeBinary(), nullable=False),
    )
