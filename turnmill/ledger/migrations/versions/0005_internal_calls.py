"""A call says whether turnmill made it for itself, and earlier workers are shut out."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    for table in ("turnmill_steps", "turnmill_records"):
        op.add_column(
            table,
            sa.Column("internal", sa.Boolean, server_default=sa.text("false"), nullable=False),
        )
        op.execute(f"UPDATE {table} SET internal = true WHERE kind = 'tool' AND name LIKE '%:%'")
    # A worker of format 0002 would take a new lease without a look at the format. It names this
    # column whenever it joins, claims or commits.
    op.alter_column("turnmill_workers", "serial", new_column_name="last_group")
