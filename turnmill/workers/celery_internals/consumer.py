"""Celery's consumer, less the work that a doorbell does not need."""

from collections.abc import Callable
from typing import Any

from celery.utils.functional import noop
from celery.worker import consumer

from turnmill.redaction import redacted_logger

log = redacted_logger(__name__)

_EVENTS_AT_ONCE = 100_000
_FLUSH_EVENTS_EVERY = 0.5


class Consumer(consumer.Consumer):  # type: ignore[misc]
    def create_task_handler(self, **_: Any) -> Callable[[Any], None]:
        strategies, stock = self.strategies, super().create_task_handler()

        def on_message(message: Any) -> None:
            strategy = strategies.get(message.headers.get("task"))
            if strategy is None:
                stock(message)
            else:
                strategy(message, None, noop, noop, ())

        self.app.intake.on_message = on_message
        return on_message

    def on_close(self) -> None:
        """Celery's own forgets the tasks that have yet to start, which here start all the same."""
        self.app.intake.on_message = None

    def ensure_connected(self, connection: Any) -> Any:
        """Celery's own tries are up to 30 s apart, which would outlast the outage by as much."""
        connection.ensure_connection(
            lambda error, _: log.debug("The broker is still away: %s", error),
            interval_start=0.2,
            interval_step=0.2,
            interval_max=1,
        )
        self.first_connection_attempt = False
        return connection

    def register_with_event_loop(self, hub: Any) -> None:
        super().register_with_event_loop(hub)
        self.app.intake.wake_consumer = lambda: hub.call_soon(noop)
        # Events for Flower go out together and from this thread, so they never block the loop.
        self.event_dispatcher.buffer_limit = _EVENTS_AT_ONCE
        self.event_dispatcher.on_send_buffered = None
        hub.call_repeatedly(_FLUSH_EVENTS_EVERY, self._flush_events)
