"""A long-lived process that takes rows for its agents and, unless there is a fleet, runs them."""

import hashlib
import json
import math
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

from msgspec import Struct

from turnmill.agents.definition import Definition
from turnmill.agents.member import AnyAgent
from turnmill.api import approvals
from turnmill.api.approvals import Decided, Verdict
from turnmill.api.batch import DEFAULT_CONCURRENCY, Batch
from turnmill.api.deployment import Deployment
from turnmill.api.entry import RunOptions, enter, require_keys
from turnmill.api.notices.receivers import UntrustedUrl
from turnmill.api.status import BatchStatus, Progress, State
from turnmill.errors import DefinitionError, InputError, TurnmillError
from turnmill.ledger import actions, holds, hosting, leases, pages
from turnmill.ledger.batches import StoredBatch
from turnmill.ledger.transaction import Transaction
from turnmill.orchestrator.recovery.leases import dead_among, expire
from turnmill.redaction import redacted_logger

log = redacted_logger(__name__)

# Each batch at work has threads and connections of its own. Later ones wait their turn.
AT_ONCE = 8
_LOOK_EVERY = 1.0
_LONGEST_REST = 5.0
# A submitted batch's name ends in digests of its key and its request. The name is committed with
# the batch, so no crash can leave a batch that its key does not find.
_SUBMITTED = re.compile(r".+-[0-9a-f]{12}-[0-9a-f]{8}")


# A batch is "queued" while it waits for its turn here, and "stopped" while nothing will work on it.
Phase = State | Literal["pausing", "cancelling", "queued", "stopped"]


class Outlook(Struct):
    """What is going on with a batch. `obstacle` says what keeps it from moving, and what to do.

    One that is `resumable` would be run by this host if a person resumed it. In a `rehearsal`,
    only a pilot runs until a person starts the rest.
    """

    phase: Phase
    obstacle: str = ""
    resumable: bool = False
    rehearsal: bool = False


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
        self._troubles: dict[int, str] = {}
        self._connected_since = time.monotonic()
        self._at_work: dict[int, Batch[Any]] = {}
        self._stirred, self._closing = threading.Event(), False

    def agent(self, name: str) -> AnyAgent[Any]:
        if name not in self.agents:
            raise InputError(
                f"This server has no agent {name!r}. It has: {', '.join(self.agents) or 'none'}. "
                "Name agents when you start it: turnmill serve AGENT..."
            )
        return self.agents[name]

    def submit(
        self, agent: str, rows: list[Any], options: RunOptions, key: str | None, by: str
    ) -> tuple[Batch[Any], bool]:
        """The batch for this request, and whether it is new. `options["name"]` starts its name."""
        chosen = self.agent(agent)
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
            if url := options.get("notify"):
                named["notify"] = UntrustedUrl(url)
            batch, _ = enter(self.deployment, chosen, rows, named, lambda question: None)
        database.write(actions.note, batch.id, "submitted", by)
        self._stirred.set()
        return batch, True

    def decide(self, calls: Sequence[str], verdict: Verdict, text: str, by: str) -> Decided:
        decided = approvals.decide(self.deployment.database, calls, verdict, text, by)
        for id in decided.batches:
            self.adopt(id)
        return decided

    def adopt(self, id: int) -> None:
        """Work on a batch that a person has just let go on, wherever it came from."""
        self.deployment.database.write(hosting.adopt, id)
        self._stirred.set()

    def look_at(self, id: int) -> tuple[BatchStatus, Outlook]:
        database = self.deployment.database
        with database.reading() as tx:
            progress = Progress(tx, database, id)
            return progress.status(), self.outlook(tx, progress)

    def outlook(self, tx: Transaction, progress: Progress) -> Outlook:
        found = self._outlook(tx, progress)
        found.rehearsal = progress.batch.options.rehearsal
        return found

    def _outlook(self, tx: Transaction, progress: Progress) -> Outlook:
        batch = progress.batch
        if progress.state != "running":
            return Outlook(progress.state)
        if batch.state in ("paused", "cancelled"):
            return Outlook("pausing" if batch.state == "paused" else "cancelling")
        if progress.serving:
            return Outlook("running")
        nobody = "Nothing is working on this batch."
        if batch.options.trial:
            return Outlook("stopped", f"{nobody} It runs only in its `try` or `eval` command.")
        if self.deployment.broker_url:
            start = f"Start a worker for agent {batch.agent}: turnmill worker AGENT"
            return Outlook("stopped", f"{nobody} {start}")
        if batch.queue not in self._queues:
            lack = "other code for" if batch.agent in self.agents else "not been given"
            ways = "Give its `turnmill run` command again, or restart with: turnmill serve AGENT"
            return Outlook(
                "stopped", f"{nobody} This server has {lack} agent {batch.agent}. {ways}"
            )
        if not _is_ours(batch, hosting.of(tx, [batch.id])[batch.id]):
            ways = "Resume it to run it in this server, or give its `turnmill run` command again."
            return Outlook("stopped", f"{nobody} {ways}", resumable=True)
        if trouble := self._troubles.get(batch.id):
            return Outlook("stopped", f"This server cannot run it, and keeps trying. {trouble}")
        if batch.id not in self._at_work and len(self._at_work) >= AT_ONCE:
            return Outlook("queued", f"It waits its turn: the server runs {AT_ONCE} at a time.")
        return Outlook("running")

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
        while not self._closing:
            self._stirred.clear()
            start = time.monotonic()
            with _logging_trouble():
                self._recover()
                self._tend()
            # Looking takes a while if very many steps wait, and must not crowd out the work.
            self._stirred.wait(min(_LOOK_EVERY + 10 * (time.monotonic() - start), _LONGEST_REST))
        with _logging_trouble(), ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(Batch.stop, self._at_work.values()))

    def _recover(self) -> None:
        """Do as a worker would for its dead peers, so that their cut-off calls are listed."""
        database, since = self.deployment.database, self._connected_since
        self._connected_since = math.inf
        workers = database.read(leases.list_workers, database)
        self._connected_since = since = min(since, time.monotonic())
        for worker in dead_among(workers, time.monotonic() - since):
            database.write(expire, worker.id, worker.offer, not worker.known_dead)

    def _tend(self) -> None:
        movable = dict(self._movable())
        for id in self._at_work.keys() - movable.keys():
            self._troubles.pop(id, None)
            with _logging_trouble():
                self._at_work.pop(id).stop()
        for id, handle in movable.items():
            if id not in self._at_work and len(self._at_work) < AT_ONCE:
                self._at_work[id] = handle()
        for id, batch in self._at_work.items():
            with _logging_trouble(partial(self._troubles.__setitem__, id)):
                batch.start()

    def _movable(self) -> Iterator[tuple[int, Callable[[], Batch[Any]]]]:
        database, begun = self.deployment.database, []
        with database.reading() as tx:
            found = pages.open_batches(tx, self._queues) if self._queues else []
            hosted = hosting.of(tx, [batch.id for batch in found])
            for batch in (each for each in found if _is_ours(each, hosted[each.id])):
                progress = Progress(tx, database, batch.id)
                if not batch.options.rehearsal and any(
                    group.reason == "rehearsal" for group in progress.steps
                ):
                    begun.append(batch.id)
                # A second worker beside its own `run` command would double its concurrency.
                free = batch.id in self._at_work or not progress.serving
                if progress.state == "running" and free:
                    how = (
                        self._queues[batch.queue],
                        hosted[batch.id].concurrency or DEFAULT_CONCURRENCY,
                    )
                    yield batch.id, partial(Batch, self.deployment, batch.id, batch.name, *how)
        # Started in mid-pilot, its worker may have held a call and left before it heard of that.
        for id in begun:
            database.write(holds.end_rehearsal, id)


def _is_ours(batch: StoredBatch, hosted: hosting.Hosting) -> bool:
    return bool(hosted.adopted_at or _SUBMITTED.fullmatch(batch.name))


@contextmanager
def _logging_trouble(tell: Callable[[str], None] = lambda trouble: None) -> Iterator[None]:
    """One batch's trouble, or an outage, must not end the work on the others."""
    try:
        yield
    except Exception as error:
        foreseen = isinstance(error, TurnmillError)
        log.error("%s", error, exc_info=not foreseen)
        tell(str(error) if foreseen else "The server's log has the cause.")


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
