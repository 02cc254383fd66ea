"""Pages for batches, rows and files, and the forms that control a batch."""

from typing import Annotated

from fastapi import APIRouter, Form, Request, Response

from turnmill.api import files, pages, ratings
from turnmill.money import money
from turnmill.server import json_api
from turnmill.server.charts import curve
from turnmill.server.downloads import content_of
from turnmill.server.parameters import (
    Cursor,
    Person,
    TheBatch,
    TheFilter,
    TheHost,
    TheRow,
)
from turnmill.server.render import compact, link, page, redirect

_PREVIEW_BYTES = 200_000

router = APIRouter()


@router.get("/")
def batches_page(request: Request, host: TheHost, before: Cursor = None) -> Response:
    return page(request, "batches", listing=json_api.list_batches(host, before))


@router.get("/batches/{name}")
def batch_page(request: Request, batch: TheBatch, person: Person) -> Response:
    with batch.deployment.database.reading() as tx:
        timeline, standing = pages.timeline(tx, batch.id), ratings.standing(tx, batch.id, person)
    return page(
        request,
        "batch",
        status=batch.status(),
        models=sorted({model.name for model in batch.definition.models}),
        progress=curve([(m.at, m.ended_rows) for m in timeline.moments], compact),
        spending=curve([(m.at, m.cost_usd) for m in timeline.moments], money),
        exact=timeline.exact,
        standing=standing,
    )


@router.get("/batches/{name}/rows")
def rows_page(request: Request, batch: TheBatch, filter: TheFilter) -> Response:
    found, next = filter.apply(batch)
    return page(request, "rows", status=batch.status(), filter=filter, rows=found, next=next)


@router.get("/batches/{name}/go")
def go_to_row(request: Request, batch: TheBatch, row: TheRow) -> Response:
    return redirect(request, link("batches", batch.name, "rows", row))


@router.get("/batches/{name}/rows/{row}")
def row_page(request: Request, batch: TheBatch, row: TheRow) -> Response:
    transcript = batch.transcript(row)
    return page(
        request,
        "row",
        name=batch.name,
        transcript=transcript,
        files=files.sizes(batch, row),
        is_case=ratings.case_of(transcript.result) is not None,
    )


@router.get("/batches/{name}/rows/{row}/file")
def file_page(request: Request, batch: TheBatch, row: TheRow, path: str) -> Response:
    data = content_of(batch, row, path)
    start = data[:_PREVIEW_BYTES]
    return page(
        request,
        "file",
        name=batch.name,
        row=row,
        path=path,
        size=len(data),
        image=files.as_image(data),
        text=None if b"\0" in start else start.decode(errors="replace"),
        cut=len(start) < len(data),
    )


@router.post("/batches/{name}/pause")
def pause(request: Request, batch: TheBatch) -> Response:
    batch.pause()
    return redirect(request, link("batches", batch.name), "Paused. Steps under way will finish.")


@router.post("/batches/{name}/resume")
def resume(
    request: Request, host: TheHost, batch: TheBatch, budget: Annotated[float | None, Form()] = None
) -> Response:
    json_api.resume_batch(host, batch, json_api.Resumption(budget=budget))
    return redirect(request, link("batches", batch.name), "Resumed.")


@router.post("/batches/{name}/cancel")
def cancel(request: Request, batch: TheBatch) -> Response:
    notice = ["Cancelled. Results so far are kept.", *batch.cancel()]
    return redirect(request, link("batches", batch.name), " ".join(notice))


class RetryForm(json_api.Retry, extra="ignore"):
    pass


@router.post("/batches/{name}/retry")
def retry(
    request: Request, host: TheHost, batch: TheBatch, form: Annotated[RetryForm, Form()]
) -> Response:
    done = json_api.retry_batch(host, batch, form)
    notice = f"Rows taken up again: {done.rows:,}."
    if done.would_repeat_side_effects:
        notice += f" Left, as a side effect would be repeated: {done.would_repeat_side_effects:,}."
    if done.still_running:
        notice += f" Left, as a step is still under way: {done.still_running:,}."
    return redirect(request, link("batches", batch.name), notice)


@router.post("/batches/{name}/delete")
def delete(request: Request, batch: TheBatch) -> Response:
    return redirect(request, "/", " ".join([f"Deleted {batch.name}.", *batch.delete()]))
