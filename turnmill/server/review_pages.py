"""Pages on which a person judges: the inbox of held calls, and rating answers."""

from typing import Annotated

from fastapi import APIRouter, Form, Request, Response

from turnmill import codec
from turnmill.api import ratings
from turnmill.errors import InputError
from turnmill.server import json_api
from turnmill.server.bodies import MAX_DEPTH, Nesting
from turnmill.server.parameters import BatchName, Person, TheBatch, TheHost, TheRow
from turnmill.server.render import link, page, redirect

_CALLS_A_PAGE = 50

router = APIRouter()


class DecisionForm(json_api.DecisionRequest, extra="ignore"):
    pass


class RatingForm(ratings.Rating, extra="ignore"):
    expected: str = ""


@router.get("/approvals")
def inbox(request: Request, host: TheHost, batch: BatchName = None) -> Response:
    calls = json_api.list_held_calls(host, batch, _CALLS_A_PAGE)
    return page(request, "approvals", calls=calls, batch=batch, full=len(calls) == _CALLS_A_PAGE)


@router.post("/approvals")
def decide(
    request: Request,
    host: TheHost,
    person: Person,
    form: Annotated[DecisionForm, Form()],
    batch: BatchName = None,
) -> Response:
    decided = host.decide(form.calls, form.verdict, form.text, person)
    notice = f"{form.verdict.capitalize()}: {len(decided.ids):,}."
    if late := decided.stale:
        notice += f" No longer waiting: {len(late):,}. {late[0].message}"
    return redirect(request, link("approvals", batch=batch), notice)


@router.get("/batches/{name}/rate")
def next_to_rate(request: Request, batch: TheBatch, person: Person, after: int = 0) -> Response:
    """On to the next row of the sample that this person has not rated, round and round."""
    with batch.deployment.database.reading() as tx:
        sample, standing = ratings.sample(tx, batch.id), ratings.standing(tx, batch.id, person)
    start = sample.index(after) + 1 if after in sample else 0
    for row in sample[start:] + sample[:start]:
        if row not in standing.own:
            return redirect(request, link("batches", batch.name, "rows", row, "rate"))
    notice = "You have rated the whole sample." if sample else "There is no answer to rate yet."
    return redirect(request, link("batches", batch.name), notice)


@router.get("/batches/{name}/rows/{row}/rate")
def rating_form(request: Request, batch: TheBatch, row: TheRow, person: Person) -> Response:
    with batch.deployment.database.reading() as tx:
        sample, standing = ratings.sample(tx, batch.id), ratings.standing(tx, batch.id, person)
    transcript = batch.transcript(row)
    return page(
        request,
        "rate",
        name=batch.name,
        transcript=transcript,
        criteria=ratings.CRITERIA,
        earlier=next((r for r in transcript.result.ratings or [] if r["by"] == person), {}),
        done=len(standing.own.intersection(sample)),
        size=len(sample),
    )


@router.post("/batches/{name}/rows/{row}/rate")
def rate(
    request: Request,
    batch: TheBatch,
    row: TheRow,
    person: Person,
    form: Annotated[RatingForm, Form()],
) -> Response:
    text = form.expected.replace("\r\n", "\n").strip()
    typed = text and batch.definition.members[""].output
    corrected = form.model_copy(update={"expected": _parse(text) if typed else text})
    ratings.rate(batch, row, person, corrected)
    return redirect(request, link("batches", batch.name, "rate", after=row))


def _parse(text: str) -> object:
    advice = "This agent's answers are JSON, so the right answer must be too. Go back and edit it"
    nesting = Nesting()
    nesting.feed(data := text.encode())
    if nesting.deepest > MAX_DEPTH:
        raise InputError(f"{advice}: it is nested more than {MAX_DEPTH} levels deep.")
    try:
        return codec.loads(data)
    except ValueError as error:
        raise InputError(f"{advice}: {error}.") from None
