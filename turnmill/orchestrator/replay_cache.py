"""Replays that are kept between steps, so that a long run is not read and played again each turn.

They are only a saving. Whatever other workers have recorded since is read and played as usual.
"""

from turnmill.orchestrator.replay import Replay

_MOST_RUNS = 5000
_MOST_BYTES = 64_000_000


class ReplayCache:
    def __init__(self) -> None:
        self._replays: dict[str, Replay] = {}
        self._bytes = 0

    def take(self, run: str) -> Replay | None:
        replay = self._replays.pop(run, None)
        self._bytes -= replay.size if replay else 0
        return replay

    def keep(self, run: str, replay: Replay) -> None:
        """The ledger must have accepted the replay's move."""
        self.take(run)
        self._replays[run] = replay
        self._bytes += replay.size
        while len(self._replays) > _MOST_RUNS or self._bytes > _MOST_BYTES:
            self.take(next(iter(self._replays)))
