"""Rows whose traces are still to be sent."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
Key = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "turnmill_traces",
        sa.Column("id", Key, primary_key=True),
        sa.Column("run_id", Id, nullable=False),
        sa.Column("ended_at", sa.Double, nullable=False),
        sa.Column("error_kind", sa.String),
        sa.Column("owner", Id),
        sqlite_autoincrement=True,
    )
