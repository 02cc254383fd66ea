"""What routes are given: the host, and the batch, row and filter that the address names."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Path, Query, Request

from turnmill.api import pages, results
from turnmill.api.batch import Batch
from turnmill.api.entry import find
from turnmill.api.host import Host
from turnmill.api.reexports import MAX_ROWS, Result, Status
from turnmill.errors import InputError

_NAME = r"^[\w.~-]+$"


async def _host(request: Request) -> Host:
    host: Host = request.app.state.host
    return host


async def _person(request: Request) -> str:
    return str(request.session["person"])


TheHost = Annotated[Host, Depends(_host)]
Person = Annotated[str, Depends(_person)]
Cursor = Annotated[int | None, Query(ge=0, le=MAX_ROWS)]
BatchName = Annotated[str | None, Query(pattern=_NAME, description="A batch's name.")]


def batch_named(host: TheHost, name: Annotated[str, Path(pattern=_NAME)]) -> Batch[Any]:
    try:
        return find(name, host.deployment)
    except InputError as error:
        raise HTTPException(404, str(error)) from None


TheBatch = Annotated[Batch[Any], Depends(batch_named)]


def _row(batch: TheBatch, row: int) -> int:
    try:
        return batch.deployment.database.read(results.check_row, batch.id, row)
    except InputError as error:
        raise HTTPException(404, str(error)) from None


TheRow = Annotated[int, Depends(_row)]


@dataclass
class RowFilter:
    status: Status | None = None
    kind: Annotated[str | None, Query(description="Only rows that failed with this error.")] = None
    after: Annotated[int, Query(ge=0, le=MAX_ROWS, description="A page's `next`.")] = 0
    limit: Annotated[int, Query(ge=1, le=200)] = 50

    def apply(self, batch: Batch[Any]) -> tuple[Iterator[Result[Any]], int | None]:
        database = batch.deployment.database
        numbers, next = database.read(
            pages.row_page, batch.id, self.status, self.kind or None, self.after, self.limit
        )
        found = results.read(database, batch.id, numbers)
        return (result for result in found if self.status in (None, result.status)), next


TheFilter = Annotated[RowFilter, Depends()]
