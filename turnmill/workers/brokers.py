"""Ringing for steps, through Redis or within the process."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import redis
import redis.asyncio

from turnmill import codec
from turnmill.errors import ServerError, TurnmillError
from turnmill.ledger import ids
from turnmill.ledger.batches import StoredBatch
from turnmill.ledger.work import Ring
from turnmill.orchestrator.broker import queue_name
from turnmill.tools.redaction import redact
from turnmill.workers.app import FLEET
from turnmill.workers.celery_internals.messages import envelope
from turnmill.workers.celery_internals.pool import Intake
from turnmill.workers.celery_internals.transports import Mailbox

log = logging.getLogger(__name__)

REDIS_OPTIONS: dict[str, Any] = {"socket_timeout": 10, "socket_connect_timeout": 5}


class MemoryBroker:
    def __init__(self, mailbox: Mailbox, intake: Intake, route: str) -> None:
        self._mailbox, self._intake, self._route = mailbox, intake, route

    def ring(self, queue: str, batch: str, rings: Sequence[Ring]) -> None:
        messages = [envelope(ring, batch, queue, self._route) for ring in rings]
        self._mailbox.put(self._route + queue, messages)

    async def depths(self, queues: Sequence[str]) -> list[int] | None:
        return [self._mailbox.depth(self._route + queue) for queue in queues]

    def notice_room(self) -> None:
        self._intake.notice_room()


class RedisBroker:
    """Publishes in the background. A publish that fails is one more lost message."""

    def __init__(self, url: str, intake: Intake) -> None:
        self._redis: Any = redis.asyncio.from_url(url, retry=None, **REDIS_OPTIONS)
        self._intake = intake
        self._outbox: dict[str, list[bytes]] = defaultdict(list)
        self._publisher: asyncio.Task[None] | None = None
        self._away = False

    def ring(self, queue: str, batch: str, rings: Sequence[Ring]) -> None:
        self._outbox[queue] += [codec.dumps(envelope(ring, batch, queue, FLEET)) for ring in rings]
        if self._publisher is None:
            self._publisher = asyncio.create_task(self._publish())

    async def depths(self, queues: Sequence[str]) -> list[int] | None:
        depths = [await self._command("LLEN", queue) for queue in queues]
        return None if None in depths else depths

    def notice_room(self) -> None:
        self._intake.notice_room()

    async def close(self) -> None:
        if self._publisher:
            await self._publisher
        await self._redis.aclose()

    async def _publish(self) -> None:
        while self._outbox:
            queue = next(iter(self._outbox))
            await self._command("LPUSH", queue, *self._outbox.pop(queue))
        self._publisher = None

    async def _command(self, *words: str | bytes) -> Any:
        try:
            reply = await self._redis.execute_command(*words)
        except (redis.RedisError, OSError) as error:
            if not self._away:
                log.warning(
                    "The broker is away (%s). Steps wait in the ledger.", redact(str(error))
                )
            self._away = True
            return None
        self._away = False
        return reply


def check_broker(url: str) -> None:
    """Refuse a broker that cannot be used, before anything is recorded."""
    if urlsplit(url).scheme not in ("redis", "rediss"):
        raise TurnmillError("TURNMILL_BROKER_URL must look like redis://host:6379/0.")
    try:
        with redis.from_url(url, retry=None, **REDIS_OPTIONS) as client:
            client.ping()
    except (redis.RedisError, OSError, ValueError) as error:
        raise ServerError(redact(f"Cannot use the broker {url}: {error}")) from None


def announce(url: str, ledger: str, batch: StoredBatch) -> None:
    """Have a worker look at a batch now. If this is lost, each looks within a second anyway."""
    ring = Ring(ids.root_run(batch.id, 0), batch.id, "reconcile", "", "")
    queue = queue_name(ledger, batch.queue)
    with suppress(redis.RedisError, OSError), redis.from_url(url, **REDIS_OPTIONS) as client:
        client.lpush(queue, codec.dumps(envelope(ring, batch.name, queue, FLEET)))
