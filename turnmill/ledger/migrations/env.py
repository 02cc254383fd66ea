"""Alembic runs this file, on the connection that `upgrade` hands it."""

from alembic import context

# These add to the metadata.
from turnmill.ledger import memory_tables, notice_tables, server_tables  # noqa: F401
from turnmill.ledger.migrations import VERSION_TABLE
from turnmill.ledger.tables import metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    version_table=VERSION_TABLE,
)
context.run_migrations()
