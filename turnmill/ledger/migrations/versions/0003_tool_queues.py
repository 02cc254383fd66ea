"""A tool's own queue goes by that name."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

workers = sa.table("turnmill_workers", sa.column("id"), sa.column("offer", sa.LargeBinary))


def upgrade() -> None:
    op.alter_column("turnmill_steps", "lane", new_column_name="tool_queue")
    connection = op.get_bind()
    for id, stored in connection.execute(sa.select(workers)).all():
        offer = json.loads(stored)
        offer["tool_queues"] = offer.pop("lanes")
        renamed = json.dumps(offer).encode()
        connection.execute(sa.update(workers).where(workers.c.id == id).values(offer=renamed))
