"""A long-lived process that takes rows for its agents and, unless there is a fleet, runs them."""

import hashlib
import json
import logging
import re
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from turnmill.agents.definition import Definition
from turnmill.agents.member import AnyAgent
from turnmill.api import approvals
from turnmill.api.approvals import Decided, Verdict
from turnmill.api.batch import Batch
from turnmill.api.deployment import Deployment
from turnmill.api.entry import RunOptions, enter, require_keys
from turnmill.api.status import Progress
from turnmill.errors import DefinitionError, InputError, TurnmillError
from turnmill.ledger import batches, pages

log = logging.getLogger(__name__)

# Each batch at work has threads and connections of its own. Later ones wait their turn.
AT_ONCE = 8
_LOOK_EVERY = 1.0
_LONGEST_REST = 5.0
# A submitted batch's name ends in digests of its key and its request. The name is committed with
# the batch, so no crash can leave a batch that its key does not find.
_SUBMITTED = re.compile(r".+-[0-9a-f]{12}-[0-9a-f]{8}")


class KeyReused(InputError):
    """An idempotency key came with another request than it did the first time."""


class Host:
    def __init__(self, deployment: Deployment, agents: Sequence[AnyAgent[Any]]) -> None:
        self.deployment = deployment
        self.agents = {agent.name: agent for agent in agents}
        if len(self.agents) < len(agents):
            raise DefinitionError("Two of these agents have the same name. Rename one.")
        self._queues: dict[str, AnyAgent[Any]] = {}
        if not deployment.broker_url:
            for agent in agents:
                require_keys(agent)
                self._queues[Definition.of(agent).queue] = agent
        self._adopted: set[int] = set()
        self._at_work: dict[int, Batch[Any]] = {}
        self._stirred, self._closing = threading.Event(), False

    def submit(
        self, agent: str, rows: list[Any], options: RunOptions, key: str | None
    ) -> tuple[Batch[Any], bool]:
        """The batch for this request, and whether it is new. `options["name"]` starts its name."""
        if agent not in self.agents:
            raise InputError(
                f"This server has no agent {agent!r}. It has: {', '.join(self.agents) or 'none'}. "
                "Name agents when you start it: turnmill serve AGENT..."
            )
        database, mark = self.deployment.database, _digest(key or secrets.token_hex())[:12]
        ending = f"-{mark}-{_digest([agent, rows, options])[:8]}"
        with database.exclusive(f"key {mark[:2]}"):
            for old in database.read(pages.named_like, f"%-{mark}-{'_' * 8}"):
                if not old.name.endswith(ending):
                    raise KeyReused(
                        f"This Idempotency-Key made batch {old.name} from another request. "
                        "Use a new key for a new request."
                    )
                return Batch(self.deployment, old.id, old.name), False
            named: RunOptions = {**options, "name": (options.get("name") or agent) + ending}
            batch, _ = enter(
                self.deployment, self.agents[agent], rows, named, lambda question: None
            )
        self._stirred.set()
        return batch, True

    def decide(self, calls: Sequence[str], verdict: Verdict, text: str, by: str) -> Decided:
        decided = approvals.decide(self.deployment.database, calls, verdict, text, by)
        for id in decided.batches:
            self.adopt(id)
        return decided

    def adopt(self, id: int) -> None:
        """Work on a batch that a person has just let go on, wherever it came from."""
        self._adopted.add(id)
        self._stirred.set()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Work in the background. On the way out, the calls in flight finish."""
        thread = threading.Thread(target=self._work, name="turnmill-host", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._closing = True
            self._stirred.set()
            thread.join()

    def _work(self) -> None:
        # It looks on a timer too, because commands in other processes also approve and resume.
        while self._queues and not self._closing:
            self._stirred.clear()
            start = time.monotonic()
            with _logging_trouble():
                self._tend()
            # Looking takes a while if very many steps wait, and must not crowd out the work.
            self._stirred.wait(min(_LOOK_EVERY + 10 * (time.monotonic() - start), _LONGEST_REST))
        with _logging_trouble(), ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(Batch.stop, self._at_work.values()))

    def _tend(self) -> None:
        movable = {batch.id: batch for batch in self._movable()}
        for id in self._at_work.keys() - movable.keys():
            with _logging_trouble():
                self._at_work.pop(id).stop()
        for id, batch in movable.items():
            if id not in self._at_work and len(self._at_work) < AT_ONCE:
                self._at_work[id] = Batch(
                    self.deployment, id, batch.name, self._queues[batch.queue]
                )
        for handle in self._at_work.values():
            with _logging_trouble():
                handle.start()

    def _movable(self) -> Iterator[batches.StoredBatch]:
        database = self.deployment.database
        with database.reading() as tx:
            for batch in pages.open_batches(tx, self._queues):
                ours = batch.id in self._adopted or _SUBMITTED.fullmatch(batch.name)
                if ours and Progress(tx, database, batch.id).state == "running":
                    yield batch


@contextmanager
def _logging_trouble() -> Iterator[None]:
    """One batch's trouble, or an outage, must not end the work on the others."""
    try:
        yield
    except Exception as error:
        log.error("%s", error, exc_info=not isinstance(error, TurnmillError))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
