"""A row's workspace, one file at a time."""

from typing import Any

from turnmill.api.batch import Batch
from turnmill.ledger import ids, workspaces
from turnmill.tools import PRIVATE
from turnmill.tools.toolbox.images import as_image as as_image


def sizes(batch: Batch[Any], row: int) -> dict[str, int]:
    found = batch.deployment.database.read(workspaces.sizes, ids.root_run(batch.id, row))
    return {path: found[path] for path in sorted(found) if not path.startswith(PRIVATE)}


def content(batch: Batch[Any], row: int, path: str) -> bytes | None:
    if path.startswith(PRIVATE):
        return None
    return batch.deployment.database.read(
        workspaces.fetch, ids.root_run(batch.id, row), [path]
    ).get(path)
