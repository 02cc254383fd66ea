"""Bringing over the runs that a batch follows in older ones, once their calls have come back."""

import time
from collections.abc import Iterable
from contextlib import suppress

from turnmill.errors import TurnmillError
from turnmill.ledger import handover
from turnmill.ledger.session import Session
from turnmill.orchestrator.served import ServedBatch

_LEAST_REST = 0.25


class Takeover:
    def __init__(self, session: Session) -> None:
        self._session, self._next_at = session, 0.0

    async def catch_up(self, batches: Iterable[ServedBatch]) -> bool:
        """True if steps may have come over, which are then due."""
        moved, began = False, time.monotonic()
        if began < self._next_at:
            return False
        for served in (each for each in batches if each.tally.following):
            with suppress(TurnmillError):  # It has been deleted.
                if await self._session.read(handover.can_move, served.batch):
                    await self._session.write(handover.catch_up, served.batch.id)
                    moved = True
            # A wave may keep very many rows out for hours, and then looking is dear.
            self._next_at = began + max(_LEAST_REST, 10 * (time.monotonic() - began))
        return moved
