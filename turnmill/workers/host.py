"""The two threads of a worker: an event loop that runs the steps, and Celery's consumer."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from typing import Any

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
    on_exit: Callable[[bool], object] = lambda failed: None,
) -> Any:
    """Start a Celery worker on a daemon thread. Only a `remote` one can be seen from Flower."""
    app = create_app(
        url,
        broker_transport=f"{transport.__module__}:{transport.__name__}",
        broker_transport_options={"intake": intake, **options},
        worker_enable_remote_control=remote,
    )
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
        failed = True
        try:
            controller.start()
            failed = bool(controller.exitcode)
        finally:
            on_exit(failed)

    threading.Thread(target=consume, name="turnmill-consumer", daemon=True).start()
    return controller
