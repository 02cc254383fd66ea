"""Each hold has an id, and each rating names the answer that was rated."""

import hashlib
import json
import secrets

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
steps = sa.table("turnmill_steps", *map(sa.column, ("id", "reason", "hold_id")))
runs = sa.table("turnmill_runs", sa.column("id"), sa.column("output", sa.LargeBinary))
ratings = sa.table("turnmill_ratings", *map(sa.column, ("batch_id", "row", "answer")))


def upgrade() -> None:
    held = sa.text("hold_id IS NOT NULL")
    op.add_column("turnmill_steps", sa.Column("hold_id", sa.String()))
    op.create_index(
        "turnmill_steps_held",
        "turnmill_steps",
        ["hold_id"],
        postgresql_where=held,
        sqlite_where=held,
    )
    op.add_column("turnmill_decisions", sa.Column("hold_id", sa.String()))
    op.create_index("ix_turnmill_decisions_hold_id", "turnmill_decisions", ["hold_id"])
    op.create_table(
        "turnmill_lapses",
        sa.Column("hold_id", Id, primary_key=True),
        sa.Column("step_id", Id, nullable=False, index=True),
        sa.Column("cause", sa.String(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
    )
    op.add_column("turnmill_ratings", sa.Column("answer", sa.String()))
    _name_holds(op.get_bind())
    _name_answers(op.get_bind())


def _name_holds(connection: sa.Connection) -> None:
    held = steps.c.reason.in_(["approval", "crash", "doubt", "rehearsal"])
    found = connection.scalars(sa.select(steps.c.id).where(held))
    if named := [{"step": id, "hold_id": secrets.token_hex(8)} for id in found]:
        connection.execute(sa.update(steps).where(steps.c.id == sa.bindparam("step")), named)


def _name_answers(connection: sa.Connection) -> None:
    rated = sa.select(ratings.c.batch_id, ratings.c.row).distinct()
    for batch, row in connection.execute(rated).all():
        output = connection.scalar(sa.select(runs.c.output).where(runs.c.id == f"{batch}-{row}"))
        text = json.dumps(json.loads(output or b"null"), sort_keys=True)
        same = sa.update(ratings).where(ratings.c.batch_id == batch, ratings.c.row == row)
        connection.execute(same.values(answer=hashlib.sha256(text.encode()).hexdigest()[:16]))
