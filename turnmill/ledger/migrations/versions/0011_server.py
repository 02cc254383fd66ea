"""Named tokens, who controlled a batch, and the batches that servers have taken on."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
Key = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "turnmill_tokens",
        sa.Column("name", Id, primary_key=True),
        sa.Column("digest", sa.String(), nullable=False, index=True),
        sa.Column("role", sa.String(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
    )
    op.create_table(
        "turnmill_actions",
        sa.Column("id", Key, primary_key=True),
        sa.Column("batch_id", sa.Integer(), nullable=False, index=True),
        sa.Column("action", sa.String(), nullable=False),
        sa.Column("person", sa.LargeBinary(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
    )
    op.create_table(
        "turnmill_hosting",
        sa.Column("batch_id", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("concurrency", sa.Integer()),
        sa.Column("out", sa.LargeBinary()),
        sa.Column("adopted_at", sa.Double()),
    )
