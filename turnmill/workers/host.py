"""The two threads of a worker: an event loop that runs the steps, and Celery's consumer."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from typing import Any

from turnmill.errors import ServerError
from turnmill.workers.app import create_app, workers
from turnmill.workers.celery_internals.consumer import Consumer
from turnmill.workers.celery_internals.pool import AsyncioPool, Intake


def new_intake(loop: asyncio.AbstractEventLoop) -> Intake:
    # The consumer's thread asks while the loop's may be adding a worker, hence the copy.
    return Intake(loop, lambda: sum(worker.tasks.capacity for worker in tuple(workers.values())))


def start_consumer(
    intake: Intake,
    *,
    url: str,
    transport: type,
    options: dict[str, Any],
    queues: Sequence[str],
    name: str,
    concurrency: int,
    remote: bool,
    on_exit: Callable[[BaseException | None], object],
) -> None:
    """Start a Celery worker on a daemon thread. Only a `remote` one can be seen from Flower.

    If it ends, `on_exit` is called on that thread with the cause, or None if it was told to.
    """
    options = {"intake": intake, **options}
    app = create_app(url, transport, options, worker_enable_remote_control=remote)
    app.intake = intake
    controller = app.WorkController(
        hostname=name,
        queues=list(queues),
        concurrency=concurrency,
        pool_cls=AsyncioPool,
        consumer_cls=Consumer,
        without_mingle=True,
        without_gossip=True,
        without_heartbeat=not remote,
    )

    def consume() -> None:
        try:
            controller.start()
        except BaseException as error:
            on_exit(error)
        else:
            # Celery has logged the cause of such an end.
            failure = ServerError(f"Celery's consumer ended with status {controller.exitcode}.")
            on_exit(failure if controller.exitcode else None)

    threading.Thread(target=consume, name="turnmill-consumer", daemon=True).start()
