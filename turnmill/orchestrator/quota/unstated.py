"""A limit that no header states, found by being refused."""

import math

from msgspec import Struct, field

_RAMP_FROM, _RAMP_GAIN, _RAMP_ENDS_AFTER = 100.0, 2.0, 1000
_RECENT = 3.0
_REGAINS_IN = 6.0
# By then, every worker has reported what it sent before a refusal.
_REPORTS_TAKE = 0.6
_EARLY_TOO_OFTEN = 4
_RUSH, _SHORTEST_RUSH, _LONGEST_RUSH = 4, 3, 60


class Flow(Struct):
    """The calls that were taken, and those that were answered, in so many seconds."""

    taken: float = 0
    answered: float = 0
    seconds: float = 0

    def add(self, more: "Flow", kept: float) -> None:
        self.taken = self.taken * kept + more.taken
        self.answered = self.answered * kept + more.answered
        self.seconds = self.seconds * kept + more.seconds

    @property
    def rate(self) -> float:
        """Requests and input are charged as a call is taken, and output until it is answered."""
        return max(self.taken, self.answered) / self.seconds


class UnstatedLimit(Struct):
    """Calls a second, whichever of the provider's buckets it is that binds.

    A refusal shows that the bucket is empty. So between two refusals the provider took exactly
    what the bucket gained, which gives its `rate`. The pace keeps near that for a while, and then
    rises ever faster until the next refusal, in case the limit has gone up.

    Before the first refusal the pace grows with the calls that were taken, so that a small quota
    is not met with the fleet's whole window at once.
    """

    rate: float | None = None
    doubles_in: float = 0
    cycle: Flow = field(default_factory=Flow)
    past: Flow = field(default_factory=Flow)
    empty_at: float = 0
    resumed_at: float = 0
    # A refusal that is not yet reckoned with.
    refused_at: float | None = None
    # The first call after a refusal goes ahead alone, in case the bucket is still in debt.
    scouting: bool = False
    # Refusals in a row that came sooner than a bucket would explain, and the rate before a rush.
    early: int = 0
    rushed_from: float | None = None
    # The rate before the provider last took nothing for a while, which is soon tried again.
    sustained: float = 0
    recent: float = 0
    recent_at: float = 0

    def at(self, now: float) -> float:
        if self.rate is None:
            taken = self.cycle.taken
            return _RAMP_FROM + _RAMP_GAIN * taken if taken < _RAMP_ENDS_AFTER else math.inf
        calm = max(0, now - self.resumed_at)
        pace = self.rate * (1 + (calm / self.doubles_in) ** 3) * (_RUSH if self.rushed_from else 1)
        # A small drop is a debt of output being paid off, and a large one may be an outage.
        lost = self.sustained - self.rate if self.rate < 0.8 * self.sustained else 0
        return pace + lost * min(1, calm / _REGAINS_IN) ** 4

    def count(self, now: float, taken: int, answered: float) -> None:
        self.empty_at = self.empty_at or now
        self.cycle.taken += taken
        self.cycle.answered += answered
        self.recent = self.recent * math.exp((self.recent_at - now) / _RECENT) + taken / _RECENT
        self.recent_at = now

    def learn(self, now: float, refused: bool, blocked_until: float, latency: float) -> None:
        """`latency` is that of the calls in flight, and 0 if there are none."""
        self.scouting |= refused
        if refused and self.refused_at is None:
            self.refused_at = now
        if self.refused_at is None:
            return
        self.resumed_at = max(now, blocked_until)
        if now >= self.refused_at + _REPORTS_TAKE:
            self.cycle.seconds = self.refused_at - self.empty_at
            self._reckon(self.recent * math.exp((now - self.refused_at) / _RECENT), latency)
            self.cycle, self.empty_at, self.refused_at = Flow(), self.refused_at, None

    def _reckon(self, lately: float, latency: float) -> None:
        cycle, past = self.cycle, self.past
        if self.rate is None:
            if cycle.taken >= 1:
                self.rate, self.doubles_in = max(lately, 1), 4 + 2 * latency
                self.sustained = self.rate if cycle.seconds > max(5, 2 * latency) else 0
            return
        # A provider that takes nothing and owes no answer is down, which says nothing of its limit.
        if cycle.taken < 1 and not latency:
            return
        past.add(cycle, math.exp(-cycle.seconds / max(5, 3 * latency)))
        # The fleet may have had little to ask for much of that time.
        self.rate = max(past.rate, min(self.rate, lately) / 2, 0.01)
        longest = max(40, 600 / self.rate, 15 * latency)
        self.doubles_in = min(max(self.doubles_in, 6 * latency, 3 * past.seconds), longest)
        if cycle.taken >= 1:
            self.doubles_in = min(2 * self.doubles_in, longest)
            self.sustained = self.rate
            self._weigh_rush(self.rate, cycle.seconds < longest / 5)

    def _weigh_rush(self, rate: float, early: bool) -> None:
        """Refusals that come at any pace would slow it without end. Going faster tells them apart.

        A bucket yields no more for it. Where more is taken, the rush goes on.
        """
        self.early = self.early + 1 if early or self.rushed_from else 0
        rushes = self.early - _EARLY_TOO_OFTEN
        if not rushes:
            self.rushed_from, self.past = rate, Flow()
        elif self.rushed_from:
            in_vain = rushes >= _SHORTEST_RUSH and rate < 1.2 * self.rushed_from
            if in_vain or rushes == _LONGEST_RUSH:
                self.rushed_from, self.early = None, 0
