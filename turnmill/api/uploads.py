"""A file that a person hands to a server: recorded, estimated, and started when they say so."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import IO, Any

from msgspec import Struct

from turnmill.api import activation, estimates, results
from turnmill.api.batch import DEFAULT_CONCURRENCY, Batch
from turnmill.api.budgets import check_budget
from turnmill.api.entry import RunOptions, enter
from turnmill.api.estimates import Estimate
from turnmill.api.host import Host
from turnmill.errors import InputError
from turnmill.ledger import actions, batches, pilots
from turnmill.rows import Result

_SHOWN = 20


class Preview(Struct):
    """The first rows that would run, each with whether it has run before, and an estimate.

    That is None until the pilot has come to rest.
    """

    to_run: int
    rows: list[tuple[Result[Any], bool]]
    estimate: Estimate | None


def take(
    host: Host, agent: str, name: str, file: IO[bytes], options: RunOptions, by: str
) -> tuple[Batch[Any], list[str]]:
    """Record the rows and start a pilot. Returns the batch, and what was assumed about the file."""
    database, chosen = host.deployment.database, host.agent(agent)
    plain = re.sub(r"[^\w. -]+", "-", re.split(r"[/\\]", name)[-1]).strip(". ")[-60:] or "rows"
    with tempfile.TemporaryDirectory(prefix="turnmill-") as folder:
        path = Path(folder, plain)
        with path.open("wb") as copy:
            shutil.copyfileobj(file, copy)
        try:
            batch, made = enter(
                host.deployment, chosen, str(path), options, lambda question: None, rehearsal=True
            )
        except InputError as error:
            error.args = (str(error).replace(f"{folder}/", ""),)
            raise
    host.adopt(batch.id)
    estimates.start_pilot(batch)
    database.write(actions.note, batch.id, "submitted", by)
    return batch, [note.replace(f"{folder}/", "") for note in made.notes]


def preview(batch: Batch[Any]) -> Preview:
    database, status = batch.deployment.database, batch.status()
    came = status.came_as
    to_run = came.new + came.changed + came.redone if came else status.total
    first = database.read(pilots.first_to_run, batch.id, _SHOWN)
    rows = zip(results.read(database, batch.id, list(first)), first.values(), strict=True)
    tried = database.read(pilots.tried, batch.id) if status.state in ("waiting", "finished") else []
    found = estimates.predict(batch, status, tried, to_run, DEFAULT_CONCURRENCY) if tried else None
    return Preview(to_run, list(rows), found)


def start(host: Host, batch: Batch[Any], budget: float | None) -> list[str] | None:
    """Begin the real run, and return any notes. None if it had been begun already."""
    database, amount = host.deployment.database, check_budget(batch.definition, budget)
    stored = database.read(batches.get, batch.id)
    if not stored.options.rehearsal:
        return None
    if stored.state == "cancelled":
        raise InputError(f"Batch {batch.name} was cancelled. Delete it, and give the file again.")
    # First, so that no crash leaves a batch that was started and that no server will run.
    host.adopt(batch.id)
    notes = activation.start_rehearsed(database, batch.id, amount)
    database.write(actions.note, batch.id, "started", batch.by)
    return notes
