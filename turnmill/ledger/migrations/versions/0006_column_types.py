"""A batch remembers the types and number formats of its input's cells."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("turnmill_batches", sa.Column("column_types", sa.LargeBinary))
