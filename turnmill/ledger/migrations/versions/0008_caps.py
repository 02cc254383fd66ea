"""Monthly caps, what a finished row costs, and a model call's lowered `max_tokens`."""

from datetime import UTC, datetime

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
batches = sa.table("turnmill_batches", *map(sa.column, ("id", "agent", "state", "created_at")))


def upgrade() -> None:
    for table, name in [
        ("turnmill_steps", "max_tokens"),
        ("turnmill_tallies", "sampled"),
        ("turnmill_tallies", "sampled_cost"),
    ]:
        op.add_column(table, sa.Column(name, sa.BigInteger, server_default="0", nullable=False))
    op.create_table(
        "turnmill_caps",
        sa.Column("agent", Id, primary_key=True),
        sa.Column("amount", sa.BigInteger, nullable=False),
    )
    months = op.create_table(
        "turnmill_months",
        sa.Column("batch", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("agent", sa.String, nullable=False),
        sa.Column("month", sa.String, nullable=False, index=True),
        sa.Column("opening", sa.BigInteger, nullable=False),
        sa.Column("closing", sa.BigInteger),
    )
    # Nothing says when an earlier batch spent its money, so it is put down to its first month.
    kept = sa.select(batches).where(batches.c.state.not_in(["loading", "deleting"]))
    found = [
        {"batch": id, "agent": agent, "month": f"{datetime.fromtimestamp(at, UTC):%Y-%m}"}
        for id, agent, _, at in op.get_bind().execute(kept)
    ]
    op.bulk_insert(months, [each | {"opening": 0} for each in found])
