"""The HTTP API. Docstrings here become the OpenAPI document."""

from typing import Annotated, Any, cast

from fastapi import Header, Query, Response
from msgspec import Struct
from pydantic import BaseModel, Field

from turnmill.api import approvals, files, pages, ratings
from turnmill.api.approvals import HeldCall, HoldStatus, Verdict
from turnmill.api.entry import RunOptions
from turnmill.api.pages import BatchPage, Timeline
from turnmill.api.reexports import Result, Retried
from turnmill.api.status import BatchStatus
from turnmill.api.transcripts import Transcript
from turnmill.evaluation import Report, find_report
from turnmill.server.openapi import api_router, as_json, documented, route
from turnmill.server.parameters import (
    BatchName,
    Cursor,
    TheBatch,
    TheFilter,
    TheHost,
    TheRow,
    batch_named,
)
from turnmill.server.render import link

MAX_ROWS = 100_000

router = api_router()

Budget = Annotated[float | None, Field(description="A ceiling, in dollars, on the batch's bill.")]
By = Annotated[str, Field(min_length=1, max_length=100, description="The person to record.")]


class Submission(BaseModel, extra="forbid", strict=True):
    agent: str = Field(max_length=64, description="One that the server was started with.")
    rows: list[Any] = Field(
        min_length=1, max_length=MAX_ROWS, description="Objects, or strings that are prompts."
    )
    name: str | None = Field(None, max_length=100, description="How the batch's name starts.")
    budget: Budget = None
    priority: int | None = Field(None, description="Its share of a fleet, from 1 to 1000.")
    rpm: int | None = Field(None, description="A limit on requests a minute.")
    input_tpm: int | None = Field(None, description="A limit on input tokens a minute.")
    output_tpm: int | None = Field(None, description="A limit on output tokens a minute.")
    economy: bool = Field(False, description="Use Message Batches: half the price, and slow.")


class Resumption(BaseModel, extra="forbid", strict=True):
    budget: Budget = None


class Retry(BaseModel, extra="forbid"):
    kinds: list[Annotated[str, Field(pattern=r"^\w+$")]] = Field(
        [], max_length=100, description="Only rows with these errors."
    )
    tool_errors: bool = Field(False, description="Redo rows from their first failed tool call.")
    repeat_side_effects: bool = Field(False, description="Even where that repeats a side effect.")


class DecisionRequest(BaseModel, extra="forbid"):
    calls: list[str] = Field(min_length=1, description="The ids of held calls.")
    verdict: Verdict
    text: str = Field("", description="The reason or, if `supplied`, the call's result.")
    by: By = "api"


class SignedRating(ratings.Rating):
    by: By = "api"
    output: Any = Field(None, description="The answer that was seen. If it has changed: 409.")


class RowPage(Struct):
    """Pass `next` as `after` until it is null. A page can be short, or empty, before then."""

    rows: list[Result[Any]]
    next: int | None


@route(router, "GET", "/agents")
def list_agents(host: TheHost) -> dict[str, list[str]]:
    """The agents that take rows here, each with the columns that its rows must have."""
    return {name: agent.columns for name, agent in host.agents.items()}


@router.post("/batches", status_code=201, responses=documented(BatchStatus, 201, 200))
def submit_batch(
    host: TheHost,
    body: Submission,
    key: Annotated[
        str | None, Header(alias="Idempotency-Key", min_length=1, max_length=255)
    ] = None,
) -> Response:
    """Record a batch, and answer without waiting for it.

    The same key and body again give 200 and the same batch. Another body gives 409.
    """
    options = cast(RunOptions, body.model_dump(exclude={"agent", "rows"}, exclude_defaults=True))
    batch, new = host.submit(body.agent, body.rows, options, key)
    response = as_json(batch.status(), 201 if new else 200)
    response.headers["Location"] = link("api", "batches", batch.name)
    return response


@route(router, "GET", "/batches")
def list_batches(host: TheHost, before: Cursor = None) -> BatchPage:
    """Every batch in the ledger, newest first."""
    return pages.batch_page(host.deployment.database, before)


@route(router, "GET", "/batches/{name}")
def get_batch(batch: TheBatch) -> BatchStatus:
    """How far it has got, what it has cost, and why it is not moving."""
    return batch.status()


@route(router, "DELETE", "/batches/{name}")
def delete_batch(batch: TheBatch) -> list[str]:
    """Remove it and its results for good, and list any warnings."""
    return batch.delete()


@route(router, "GET", "/batches/{name}/timeline")
def get_timeline(batch: TheBatch) -> Timeline:
    """Ended rows and cost over time."""
    return batch.deployment.database.read(pages.timeline, batch.id)


@route(router, "POST", "/batches/{name}/pause")
def pause_batch(batch: TheBatch) -> BatchStatus:
    """Start no more steps. Those under way finish."""
    batch.pause()
    return batch.status()


@route(router, "POST", "/batches/{name}/resume")
def resume_batch(host: TheHost, batch: TheBatch, body: Resumption | None = None) -> BatchStatus:
    """Let it go on, with a new budget if one is given."""
    batch.resume(body.budget if body else None)
    host.adopt(batch.id)
    return batch.status()


@route(router, "POST", "/batches/{name}/cancel")
def cancel_batch(batch: TheBatch) -> BatchStatus:
    """End every row that has not ended. Results so far are kept, and warnings join `reasons`."""
    warnings, status = batch.cancel(), batch.status()
    status.reasons += warnings
    return status


@route(router, "POST", "/batches/{name}/retry")
def retry_batch(host: TheHost, batch: TheBatch, body: Retry | None = None) -> Retried:
    """Continue rows that did not succeed, from the step that failed."""
    report = batch.retry(**dict(body or ()))
    host.adopt(batch.id)
    return report


@route(router, "GET", "/batches/{name}/rows")
def list_rows(batch: TheBatch, filter: TheFilter) -> RowPage:
    """Results in input order."""
    found, next = filter.apply(batch)
    return RowPage(list(found), next)


@route(router, "GET", "/batches/{name}/rows/{row}")
def get_transcript(batch: TheBatch, row: TheRow) -> Transcript:
    """A row's result, and every step that led to it."""
    return batch.transcript(row)


@route(router, "GET", "/batches/{name}/rows/{row}/files")
def list_files(batch: TheBatch, row: TheRow) -> dict[str, int]:
    """The paths in a row's workspace, with their sizes in bytes."""
    return files.sizes(batch, row)


@route(router, "PUT", "/batches/{name}/rows/{row}/rating")
def rate_row(batch: TheBatch, row: TheRow, body: SignedRating) -> Result[Any]:
    """Rate an ended row. It replaces the same person's earlier rating."""
    scores = {name: value for name, value in body if name not in ("by", "output")}
    seen = ratings.digest(body.output) if "output" in body.model_fields_set else None
    ratings.rate(batch, row, body.by, ratings.Rating(**scores), seen)
    return batch.result(row)


@route(router, "GET", "/batches/{name}/evaluation")
def get_evaluation(batch: TheBatch) -> Report:
    """The report of a batch that was an evaluation."""
    return find_report(batch.name, batch.deployment)


@route(router, "GET", "/approvals")
def list_held_calls(
    host: TheHost, batch: BatchName = None, limit: Annotated[int, Query(ge=1, le=1000)] = 100
) -> list[HeldCall]:
    """The tool calls that wait for a person, oldest first."""
    id = batch_named(host, batch).id if batch else None
    return approvals.held_calls(host.deployment.database, id, limit)


@route(router, "GET", "/approvals/{id}")
def get_hold(host: TheHost, id: str) -> HoldStatus:
    """Whether a call is still held, or else what became of it, and by whom."""
    return approvals.statuses(host.deployment.database, [id])[0]


@route(router, "POST", "/approvals")
def decide_calls(host: TheHost, body: DecisionRequest) -> list[str]:
    """Decide held calls, and list those that were still waiting. The others stay as they are."""
    return host.decide(body.calls, body.verdict, body.text, body.by).ids
