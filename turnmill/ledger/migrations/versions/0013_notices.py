"""Subscriptions, and the outbox of their notices."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "turnmill_subscriptions",
        sa.Column("batch_id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("receiver", sa.LargeBinary, nullable=False),
        sa.Column("each_row", sa.Boolean, nullable=False),
        sa.Column("watched", sa.Boolean, nullable=False),
        sa.Column("told", sa.LargeBinary, nullable=False),
        sa.Column("edition", sa.BigInteger, server_default="0", nullable=False),
        sa.Column("failures", sa.BigInteger, server_default="0", nullable=False),
        sa.Column("due_at", sa.Double, nullable=False),
    )
    op.create_table(
        "turnmill_notices",
        sa.Column("id", Id, primary_key=True),
        sa.Column("batch_id", sa.Integer, nullable=False),
        sa.Column("type", sa.String, nullable=False),
        sa.Column("row", sa.Integer),
        sa.Column("data", sa.LargeBinary, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("tries", sa.BigInteger, server_default="0", nullable=False),
        sa.Column("due_at", sa.Double, nullable=False),
    )
    op.create_index("turnmill_notices_in_order", "turnmill_notices", ["batch_id", "at"])
