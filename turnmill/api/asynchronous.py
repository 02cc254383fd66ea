"""The same API for a program with an event loop, which it never blocks."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import wraps
from itertools import islice
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, Unpack

from turnmill.agents.member import AnyAgent, OutputT
from turnmill.api import entry
from turnmill.api.batch import Batch
from turnmill.api.entry import RunOptions
from turnmill.api.status import BatchStatus
from turnmill.api.submission import Source
from turnmill.rows import Result, Status

P = ParamSpec("P")
T = TypeVar("T")


def _threaded(
    method: Callable[Concatenate[Batch[Any], P], T],
) -> Callable[Concatenate["AsyncBatch[Any]", P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(self: "AsyncBatch[Any]", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(method, self.blocking, *args, **kwargs)

    return call


async def _each(items: Iterator[T], at_once: int = 1) -> AsyncIterator[T]:
    # Watching sleeps between looks, which must not tie up the host's own executor.
    with ThreadPoolExecutor(1, "turnmill-reader") as thread:
        while True:
            reading = asyncio.wrap_future(thread.submit(lambda: list(islice(items, at_once))))
            try:
                some = await asyncio.shield(reading)
            finally:
                # A look that outlived its cancelled caller could start a worker again.
                await asyncio.wait([reading])
            if not some:
                return
            for item in some:
                yield item


class AsyncBatch(Generic[OutputT]):
    """A `Batch` whose methods are awaited."""

    def __init__(self, blocking: Batch[OutputT]) -> None:
        self.blocking, self.name = blocking, blocking.name

    def __repr__(self) -> str:
        return f"<AsyncBatch {self.name}>"

    status = _threaded(Batch.status)
    transcript = _threaded(Batch.transcript)
    files = _threaded(Batch.files)
    export = _threaded(Batch.export)
    export_files = _threaded(Batch.export_files)
    pause = _threaded(Batch.pause)
    resume = _threaded(Batch.resume)
    cancel = _threaded(Batch.cancel)
    older_copies = _threaded(Batch.older_copies)
    delete = _threaded(Batch.delete)
    retry = _threaded(Batch.retry)
    approvals = _threaded(Batch.approvals)
    hold_status = _threaded(Batch.hold_status)
    approve = _threaded(Batch.approve)
    reject = _threaded(Batch.reject)
    start = _threaded(Batch.start)
    stop = _threaded(Batch.stop)

    async def wait(self, timeout: float | None = None) -> BatchStatus:
        """Wait until the batch has ended, or cannot go on without a person."""
        async for status in self.watch(timeout):
            latest = status
        return latest

    async def result(self, row: int) -> Result[OutputT]:
        return await asyncio.to_thread(self.blocking.result, row)

    @asynccontextmanager
    async def feed(self, url: str, *, into: str, flatten: bool = False) -> AsyncIterator[None]:
        feeding = self.blocking.feed(url, into=into, flatten=flatten)
        await asyncio.to_thread(feeding.__enter__)
        try:
            yield
        finally:
            await asyncio.to_thread(feeding.__exit__, *sys.exc_info())

    def watch(self, timeout: float | None = None) -> AsyncIterator[BatchStatus]:
        return _each(self.blocking.watch(timeout))

    def results(self, status: Status | None = None) -> AsyncIterator[Result[OutputT]]:
        return _each(self.blocking.results(status), 500)

    async def as_completed(self) -> AsyncIterator[Result[OutputT]]:
        # One look at a time, so that a cancelled wait leaves no thread waiting for the next row.
        async for ended in _each(self.blocking.completions()):
            async for result in _each(ended, 500):
                yield result


async def submit_async(
    agent: AnyAgent[OutputT], rows: Source, **options: Unpack[RunOptions]
) -> AsyncBatch[OutputT]:
    submitting = asyncio.create_task(
        asyncio.to_thread(lambda: entry.submit(agent, rows, **options))
    )
    try:
        return AsyncBatch(await asyncio.shield(submitting))
    except asyncio.CancelledError:
        # A thread cannot be interrupted, and would leave a batch spending with no handle on it.
        with suppress(Exception):
            await AsyncBatch(await submitting).stop()
        raise


async def run_async(
    agent: AnyAgent[OutputT], rows: Source, **options: Unpack[RunOptions]
) -> AsyncBatch[OutputT]:
    with entry.keeping_folder():
        batch = await submit_async(agent, rows, **options)
        try:
            await batch.wait()
        finally:
            await batch.stop()
    return batch
