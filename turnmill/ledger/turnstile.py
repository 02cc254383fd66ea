"""A limit on the threads that use a ledger at once, since each needs a connection."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE = 1.0


class Turnstile:
    """Threads wait their turn only while the line moves.

    Those inside may be slow, or waiting for one that is outside, and must not hold up the rest.
    """

    def __init__(self, size: int) -> None:
        self._places, self._passed = threading.Semaphore(size), 0

    @contextmanager
    def turn(self) -> Iterator[None]:
        placed, seen = False, None
        while not placed and seen != self._passed:
            seen = self._passed
            placed = self._places.acquire(timeout=_PATIENCE)
        try:
            yield
        finally:
            if placed:
                self._passed += 1
                self._places.release()
