"""The person who submits each night's export, decides held calls and raises budgets."""

import itertools
import random
import time
from collections import Counter
from contextlib import suppress

import turnmill
from turnmill.errors import InputError, ServerError

# Of an export's rows, each night.
_REMOVED, _EDITED, _BACK = 0.4, 0.15, 0.05
# A night's budget, as a multiple of what its rows should cost. The first runs out.
_BUDGETS = 0.5, 3, 5, 10
_DOLLARS_A_CALL = 0.0006
# The share of a night's rows that have been answered when the next night comes.
_OVERLAPS = 0.3, 0.6, 0.9, 1


class Nights:
    """One agent's exports. `batches` has each night's batch and its editions."""

    def __init__(self, agent, calls_a_row, size, seed):
        self.agent, self.batches = agent, []
        self._cost_a_row, self._size = calls_a_row * _DOLLARS_A_CALL, size
        self._random = random.Random(f"{seed} {agent.name}")
        self._names = (f"{agent.name}-{number}" for number in itertools.count(1))
        self._edits, self._rows, self._fresh, self._seen = Counter(), [], set(), set()
        self._submitted = True

    def is_due(self, answered):
        if not (self._submitted and self.batches):
            return True
        return len(self._fresh & answered) >= self._overlap * len(self._fresh)

    def submit(self):
        """After an error it submits the same export again."""
        if self._submitted:
            self._export()
        editions = list(map(self._edition, self._rows))
        rows = [{"id": row, "edition": self._edition(row)} for row in self._rows]
        batch = turnmill.submit(self.agent, rows, name=self.agent.name, budget=self._budget)
        self.batches.append((batch, editions))
        self._submitted = True
        return batch

    def _export(self):
        def some(rows, share):
            return self._random.sample(rows, min(len(rows), 1 + int(share * self._size)))

        gone = sorted(self._edits.keys() - set(self._rows))
        removed = set(some(self._rows, _REMOVED))
        rows = [row for row in self._rows if row not in removed] + some(gone, _BACK)
        self._edits.update(some(rows, _EDITED))
        rows += itertools.islice(self._names, max(1, self._size - len(rows)))
        self._edits.update(dict.fromkeys(rows, 0))
        self._random.shuffle(rows)
        self._rows, self._fresh = rows, set(map(self._edition, rows)) - self._seen
        self._seen |= self._fresh
        self._budget = round(self._random.choice(_BUDGETS) * self._cost_a_row * len(self._fresh), 4)
        self._overlap, self._submitted = self._random.choice(_OVERLAPS), False

    def _edition(self, row):
        return f"{row}.{self._edits[row]}"


class Office:
    def __init__(self, series, model, tools, stops):
        self.series, self.held, self.counts = series, {}, Counter()
        self.statuses = []  # all that were seen
        self.unfinished = {}
        self._model, self._tools, self._stops = model, tools, stops

    def attend(self, closing=False):
        """Look at every unfinished batch once. Unless `closing`, submit the nights that are due."""
        with suppress(ServerError):
            newest = {nights.batches[-1][0].id for nights in self.series if nights.batches}
            states = {
                id: self._attend(batch, waits=id in newest and not closing)
                for id, batch in self.unfinished.copy().items()
            }
            for nights in () if closing else self.series:
                state = states.get(nights.batches[-1][0].id) if nights.batches else None
                if state != "running" or nights.is_due(self._model.editions_answered):
                    batch = nights.submit()
                    self.unfinished[batch.id] = batch
                    self.counts[f"after one that was {state or 'finished'}"] += (
                        len(nights.batches) > 1
                    )

    def _attend(self, batch, waits):
        """If it `waits`, the next night takes over what its budget leaves undone."""
        self.statuses.append(status := batch.status())
        for call in batch.approvals() if status.held_calls else ():
            self._decide(batch, call)
        if status.state in ("finished", "cancelled"):
            del self.unfinished[batch.id]
        elif status.state == "paused":
            batch.resume()
        elif status.state == "out_of_budget" and not waits:
            batch.resume(budget=round(1.5 * status.budget_usd + 0.05, 4))
        return status.state

    def _decide(self, batch, call):
        """Look in the tool's own log, and supply the result or have the call run."""
        # A worker that is frozen or cut off may yet make the call, and a person must know that.
        may_yet = any(s.began < call.since and s.covers(time.time()) for s in self._stops)
        done = self._tools.read()[call.tool, call.arguments.get("row")]
        self.held[call.id] = call
        if done or not may_yet:
            with suppress(InputError):  # Its worker has reported, or its row has moved.
                batch.approve(call.id, result=done[-1].receipt if done else None, by="chaos")
