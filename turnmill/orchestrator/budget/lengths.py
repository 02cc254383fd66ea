"""How long replies have been, and so how low `max_tokens` can go without wasting much.

Amounts are in output tokens. A call's `overhead` is the rest of its cost, in those.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from statistics import NormalDist

# The values that `max_tokens` may be lowered to, each 9% above the last.
LADDER = [round(64 * 2 ** (step / 8)) for step in range(96)]
# The part of the bill that goes on replies that are cut and asked for again, where that saves time.
# A batch makes up for its start if it would otherwise end below the first, or above the second.
_USUAL_WASTE, _MOST_WASTE = 0.015, 0.019
# How far it goes to do so. Any less would take several times as long, to save next to nothing.
_LEAST_TOLERANCE, _MOST_TOLERANCE = 0.006, 0.024
# One turn may waste this much of its own cost. Below the second, it has no need to heed the others.
_TURN_TOLERANCE, _NEGLIGIBLE = 0.048, 0.002
# A cut costs little if it is below this many times a call's mean cost.
_CHEAP = 3
# However cheap a cut is, it takes a second request, or a second wave.
_MOST_CUT = 0.03
# So many replies may be far longer than the others suggest, and mean nothing.
_FLUKES = 3
# Older replies count half each time there are this many, since rows may be sorted by kind.
_REMEMBERED = 8000
# A cut reply may come back to another worker, so it is awaited for about this many others.
_AWAITED = 200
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

    def limits(self, tolerance: float, unknown: float, hopeful: bool = True) -> Iterator[int]:
        """Those that would waste at most this part of the bill, given `unknown` longer replies."""
        mean = self.logs / self.replies
        # While there are few replies, they are taken to vary widely.
        scatter = max(0, self.squared_logs - mean * self.logs) + 2
        fit, longer = NormalDist(mean, math.sqrt(scatter / self.replies)), self.replies + unknown
        for limit, count in zip(LADDER, self.counts, strict=False):
            longer = max(0, longer - count)
            fitted, chance = self.replies * (1 - fit.cdf(math.log(limit))), math.sqrt(longer)
            # A few long replies say little, and going by them would send the rest in full. So the
            # `hopeful` put them down to chance, unless they show another kind of tail than the fit.
            hopeful = hopeful and longer <= 2 * fitted + _FLUKES
            least = longer - chance - 1 if hopeful else longer
            # Past the longest reply, the fit overstates the tail for replies of two kinds. So it is
            # held to one that thins with the square of the length.
            most = longer + chance + min(1, (self.longest / limit) ** 2)
            cuts = min(max(least, fitted), most)
            waste = cuts * (limit + self.overhead / self.replies)
            if cuts < _MOST_CUT * self.replies and waste <= tolerance * self.cost:
                yield limit


class ReplyLengths:
    """All turns together say what is safe.

    Each turn must roughly agree, since a run's first replies tend to be short tool calls, and its
    last a long answer.
    """

    def __init__(self) -> None:
        # The part of the batch that is done, and that was done before the first reply came here.
        self.progress = self._joined_at = 0.0
        self._all = _Sample()
        self._turns: defaultdict[int, _Sample] = defaultdict(_Sample)
        self._safe: dict[int, list[int]] = {}
        # The lowest limit that is safe for all turns together.
        self._common = math.inf
        self._review_at: dict[int, float] = {}
        self._cost = self._wasted = 0.0
        # Replies that were cut and have not come back in full. They may be of any length.
        self._unknown = 0.0

    def limit(self, turn: int, wanted: float) -> int | None:
        """A safe limit, up to `wanted` if there is one, or None if none is known."""
        if not (safe := self._safe.get(min(turn, _LAST_TURN))):
            return None
        # Where some turns must take more than their share, the others leave them all they can.
        return safe[0 if wanted < self._common else max(0, bisect_right(safe, wanted) - 1)]

    def add(self, turn: int, tokens: int, overhead: float, *, after_cut: bool = False) -> bool:
        """Count a whole reply. True if the limits have changed."""
        turn = min(turn, _LAST_TURN)
        if not self._turns:
            self._joined_at = self.progress
        self._cost += tokens + overhead
        self._all.add(tokens, overhead)
        self._turns[turn].add(tokens, overhead)
        self._unknown = max(0, self._unknown * (1 - 1 / _AWAITED) - after_cut)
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
        safe, before = set(self._all.limits(self._tolerance(), self._unknown)), self._safe
        self._common = min(safe, default=math.inf)
        self._safe = {turn: self._safe_for(sample, safe) for turn, sample in self._turns.items()}
        self._review_at = {turn: 1.1 * sample.replies for turn, sample in self._turns.items()}
        return self._safe != before

    def _safe_for(self, turn: _Sample, common: set[int]) -> list[int]:
        agreed = common.intersection(turn.limits(_TURN_TOLERANCE, 0))
        # Its own replies are fewer, so they are trusted only where a mistake is cheap.
        own = turn.limits(_NEGLIGIBLE, self._unknown, hopeful=False)
        cheap = (limit for limit in own if limit < _CHEAP * self._all.cost / self._all.replies)
        return sorted(agreed.union(cheap))

    def _tolerance(self) -> float:
        """The part of their cost that the replies to come may waste."""
        seen = max(self.progress - self._joined_at, 1e-9)
        # A long batch may be stopped at any time, so it does not put off making up.
        soon = _REMEMBERED * self._all.cost / self._all.replies
        ahead = max(1, min(self._cost * (1 - self.progress) / seen, soon))

        def to_end_at(part: float) -> float:
            return (part * (self._cost + ahead) - self._wasted) / ahead

        tolerance = min(max(_USUAL_WASTE, to_end_at(_USUAL_WASTE)), to_end_at(_MOST_WASTE))
        return min(max(_LEAST_TOLERANCE, tolerance), _MOST_TOLERANCE)
