"""Rows can be erased, and a memory names the row that it was made for."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column("turnmill_rows", sa.Column("remains", sa.LargeBinary))
    op.create_table("turnmill_tombstones", sa.Column("mark", Id, primary_key=True))
    op.add_column("turnmill_memories", sa.Column("subject", Id))
    made = sa.text("subject IS NOT NULL")
    op.create_index(
        "turnmill_memories_subject",
        "turnmill_memories",
        ["subject"],
        postgresql_where=made,
        sqlite_where=made,
    )
