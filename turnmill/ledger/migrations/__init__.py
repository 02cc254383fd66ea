"""Bringing a ledger's tables up to date."""

from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection, inspect

from turnmill.errors import TurnmillError

if TYPE_CHECKING:
    from alembic.config import Config

VERSION_TABLE = "turnmill_version"
_FOLDER = Path(__file__).parent
# Revisions are numbered, and each file's name starts with its number.
_REVISIONS = sorted(file.name[:4] for file in _FOLDER.glob("versions/[0-9]*.py"))


def config(connection: Connection) -> "Config":
    from alembic.config import Config

    settings = Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(_FOLDER).replace("%", "%%"))
    return settings


def upgrade(connection: Connection, label: str) -> None:
    if inspect(connection).has_table(VERSION_TABLE):
        current = _format(connection)
        if current == _REVISIONS[-1]:
            return
        if current not in _REVISIONS:
            raise TurnmillError(
                f"The ledger {label} was written by a newer turnmill (format {current}). "
                "Upgrade turnmill here to open it."
            )
    from alembic import command

    command.upgrade(config(connection), "head")
    # The workers that are still running were written for the old tables. Their leases end here.
    connection.exec_driver_sql("UPDATE turnmill_workers SET process = '', seen_at = 0")


def require_current(connection: Connection) -> None:
    if (current := _format(connection)) != _REVISIONS[-1]:
        raise TurnmillError(
            f"A newer turnmill has migrated the ledger to format {current}, so this worker takes "
            "no more steps. Upgrade turnmill here, and start it again."
        )


def _format(connection: Connection) -> str | None:
    return connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()
