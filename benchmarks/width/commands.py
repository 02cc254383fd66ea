"""The command line."""

import io
from collections.abc import Iterable
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path

import typer

from benchmarks.width import subject
from benchmarks.width.servers import WEB
from benchmarks.width.timing import Stopwatch, grows
from turnmill import Agent, cli
from turnmill.api.deployment import Deployment
from turnmill.api.entry import enter
from turnmill.rows import write_lines
from turnmill.tools import Tool

AGENT = subject.__name__
RUN = f"{AGENT} rows.jsonl --name b -o out.jsonl"
_parser = cache(lambda: typer.main.get_command(cli.app))


def command(timed: Stopwatch, name: str, arguments: str = "", expect: int = 0) -> None:
    printed, words = io.StringIO(), f"{name} {arguments}".split()
    with redirect_stdout(printed), redirect_stderr(printed), timed(f"turnmill {name}"):
        status = _parser().main(words, "turnmill", standalone_mode=False)
    assert (status or 0) == expect, (words, status, printed.getvalue())


def write_prompts(prompts: Iterable[str]) -> None:
    write_lines("rows.jsonl", ({"prompt": prompt} for prompt in prompts))


def record(count: int, name: str = "b") -> None:
    """A batch that nothing works on."""
    rows, deployment = [f"Row {n}" for n in range(count)], Deployment.from_environment()
    enter(deployment, subject.agent, rows, {"name": name}, lambda question: None)


def _run_and_read(timed: Stopwatch, prompts: list[str]) -> None:
    write_prompts(prompts)
    command(timed, "run", RUN)
    command(timed, "show", "1")
    command(timed, "export --transcripts", "-o transcripts.jsonl")
    command(timed, "replay", AGENT)


@grows("rows", 10)
def ended_rows(timed: Stopwatch, size: int) -> None:
    _run_and_read(timed, [f"Row {n}" for n in range(size)])
    for name in ("status", "wait", "migrate"):
        command(timed, name)
    command(timed, "export", "-o again.csv")
    command(timed, "delete", "b --yes")


@grows("rows", 200)
def pending_rows(timed: Stopwatch, size: int) -> None:
    write_prompts(f"Row {n}" for n in range(size))
    command(timed, "submit", f"{AGENT} rows.jsonl --name b")
    command(timed, "estimate", f"{AGENT} rows.jsonl --name c --pilot 10 --yes")
    for name in ("pause", "resume", "cancel"):
        command(timed, name, "b")


@grows("turns", 2)
def turns(timed: Stopwatch, size: int) -> None:
    _run_and_read(timed, [f"turns {size}"])


@grows("calls in a turn", 3)
def parallel_calls(timed: Stopwatch, size: int) -> None:
    _run_and_read(timed, [f"calls {size}"])


@grows("words in an answer", 60)
def answers(timed: Stopwatch, size: int) -> None:
    _run_and_read(timed, [f"words {size}"])


@grows("failed rows", 5)
def failed_rows(timed: Stopwatch, size: int) -> None:
    write_prompts(["fail"] * size)
    command(timed, "run", RUN, expect=1)
    command(timed, "status")
    command(timed, "retry", "b")


@grows("held calls", 4)
def held_calls(timed: Stopwatch, size: int) -> None:
    write_prompts(["hold 2"] * (size // 2))
    command(timed, "run", RUN, expect=3)
    command(timed, "status")
    command(timed, "approvals")
    command(timed, "approve", "--all --batch b")
    command(Stopwatch(), "run", f"{AGENT} rows.jsonl --name c -o c.jsonl", expect=3)
    command(timed, "reject", "--all --batch c")


@grows("batches", 2)
def batches(timed: Stopwatch, size: int) -> None:
    for n in range(size):
        record(1, f"b{n}")
    command(timed, "batches")
    command(timed, "status")


@grows("files", 20)
def exported_files(timed: Stopwatch, size: int) -> None:
    subject.succeed(subject.agent, [f"files {size}"])
    command(timed, "export --files", "files")


def evaluate(timed: Stopwatch, cases: int) -> None:
    write_lines("cases.jsonl", ({"prompt": f"Case {n}", "expected": "Done."} for n in range(cases)))
    command(timed, "eval", f"{AGENT} cases.jsonl --name e")


@grows("cases", 5)
def cases(timed: Stopwatch, size: int) -> None:
    evaluate(timed, size)
    command(timed, "report")
    command(timed, "report --against", "e")


def _find(number: int) -> str:
    return "Sent."


def with_tools(count: int) -> Agent:
    about = "Find the order that has this number, in warehouse {}."
    tools = [Tool(_find, name=f"find_{n}", description=about.format(n)) for n in range(count)]
    return Agent("wide", tools=tools)


@grows("tools", 1)
def checked_tools(timed: Stopwatch, size: int) -> None:
    Path("wide.py").write_text(f"from {__name__} import with_tools\nagent = with_tools({size})\n")
    command(timed, "check", "wide.py")


@grows("documents", 1)
def documents(timed: Stopwatch, size: int) -> None:
    Path("documents").mkdir()
    for n in range(size):
        Path(f"documents/{n}.txt").write_text(f"Document {n} states a fact.")
    _remember(timed, "documents")


@grows("sentences in a document", 200)
def long_document(timed: Stopwatch, size: int) -> None:
    Path("long.txt").write_text("".join(f"Sentence {n} states a fact. " for n in range(size)))
    _remember(timed, "long.txt")


def _remember(timed: Stopwatch, path: str) -> None:
    embedder = f"--embedder openai:random --base-url {WEB}"
    command(timed, "memory add", f"{path} {embedder}")
    command(timed, "memory search", f"fact {embedder}")
    command(timed, "memory list")
    command(timed, "memory forget", "default --yes")
