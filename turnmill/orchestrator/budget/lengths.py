"""How long replies have been, and so how low `max_tokens` can go without wasting much.

Amounts are in output tokens. A call's `overhead` is the rest of its cost, in those.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from statistics import NormalDist

# The values that `max_tokens` may be lowered to, each a fifth above the last.
LADDER = [round(64 * 2 ** (step / 4)) for step in range(48)]
# The part of the bill that may go on replies that are cut and asked for again.
TOLERANCE = 0.012
# However cheap a cut is, it takes a second request, or a second wave.
_MOST_CUT = 0.03
# Older replies count half each time there are this many, since rows may be sorted by kind.
_REMEMBERED = 8000
# Turns from this one on are taken to be alike.
_LAST_TURN = 8


class _Sample:
    def __init__(self) -> None:
        # How many replies would have fitted first under each rung.
        self.counts = [0.0] * (len(LADDER) + 1)
        self.replies = self.tokens = self.overhead = self.logs = self.squared_logs = 0.0
        self.longest = 0

    @property
    def cost(self) -> float:
        return self.tokens + self.overhead

    def add(self, tokens: int, overhead: float) -> None:
        self.counts[bisect_right(LADDER, tokens)] += 1
        self.replies, self.longest = self.replies + 1, max(self.longest, tokens)
        self.tokens, self.overhead = self.tokens + tokens, self.overhead + overhead
        log = math.log(max(1, tokens))
        self.logs, self.squared_logs = self.logs + log, self.squared_logs + log**2

    def forget_half(self) -> None:
        self.counts = [count / 2 for count in self.counts]
        for name in ("replies", "tokens", "overhead", "logs", "squared_logs"):
            setattr(self, name, getattr(self, name) / 2)

    def limits(self, tolerance: float, unknown: int) -> Iterator[int]:
        """Those that would waste at most this part of the bill, given `unknown` longer replies."""
        mean = self.logs / self.replies
        # While there are few replies, they are taken to vary widely.
        scatter = max(0, self.squared_logs - mean * self.logs) + 2
        fit, longer = NormalDist(mean, math.sqrt(scatter / self.replies)), self.replies + unknown
        for limit, count in zip(LADDER, self.counts, strict=False):
            longer -= count
            # Past the longest reply, the tail comes from the fit. That overstates it for replies
            # of two kinds, so it is held to one that thins with the square of the length.
            fitted = self.replies * (1 - fit.cdf(math.log(limit)))
            cuts = max(longer, min(fitted, (self.longest / limit) ** 2, 1))
            waste = cuts * (limit + self.overhead / self.replies)
            if cuts < _MOST_CUT * self.replies and waste <= tolerance * self.cost:
                yield limit


class ReplyLengths:
    """All turns together say what is safe.

    Each turn must roughly agree, since a run's first replies tend to be short tool calls, and its
    last a long answer.
    """

    def __init__(self) -> None:
        # The part of the batch that is done.
        self.progress = 0.0
        self._all = _Sample()
        self._turns: defaultdict[int, _Sample] = defaultdict(_Sample)
        self._safe: dict[int, list[int]] = {}
        self._review_at: dict[int, float] = {}
        self._wasted = 0.0
        # Replies that were cut and have not come back in full. They may be of any length.
        self._unknown = 0

    def limit(self, turn: int, wanted: float) -> int | None:
        """The highest safe limit up to `wanted`, else the lowest, or None if none is known."""
        safe = self._safe.get(min(turn, _LAST_TURN))
        return safe[max(0, bisect_right(safe, wanted) - 1)] if safe else None

    def add(self, turn: int, tokens: int, overhead: float, *, after_cut: bool = False) -> bool:
        """Count a whole reply. True if the limits have changed."""
        turn = min(turn, _LAST_TURN)
        self._all.add(tokens, overhead)
        self._turns[turn].add(tokens, overhead)
        self._unknown -= after_cut and self._unknown > 0
        due = self._turns[turn].replies >= self._review_at.get(turn, 0)
        return (due or after_cut) and self._review()

    def add_cut(self, tokens: int, overhead: float) -> None:
        self._unknown += 1
        self._wasted += tokens + overhead
        if self._turns:
            self._review()

    def _review(self) -> bool:
        if self._all.replies > _REMEMBERED:
            for sample in (self._all, *self._turns.values()):
                sample.forget_half()
            # In a fleet, a reply that was cut here may come back to another worker.
            self._wasted, self._unknown = self._wasted / 2, self._unknown // 2
        # The rest of the batch may waste whatever its start has left of the tolerance.
        unused = TOLERANCE - self._wasted / max(1, self._all.cost)
        tolerance = TOLERANCE + unused * self.progress / max(0.4, 1 - self.progress)
        tolerance = min(max(TOLERANCE / 20, tolerance), 1.5 * TOLERANCE)
        safe, before = set(self._all.limits(tolerance, self._unknown)), self._safe
        self._safe = {
            turn: [limit for limit in sample.limits(3 * TOLERANCE, 0) if limit in safe]
            for turn, sample in self._turns.items()
        }
        self._review_at = {turn: 1.1 * sample.replies for turn, sample in self._turns.items()}
        return self._safe != before
