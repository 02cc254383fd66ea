"""How many calls may be in flight at once."""

import math

from msgspec import Struct

from turnmill.orchestrator.quota.meter import capacity_of
from turnmill.providers import Bucket

# Averages run over about this many calls.
_WINDOW = 300
_REGAINS_IN = 4.0


class Averages(Struct):
    """Sums over recent calls. `expected_input` is what their input was guessed to be."""

    calls: float = 0
    seconds: float = 0
    input: float = 0
    expected_input: float = 0
    output: float = 0

    def add(self, more: "Averages", kept: float = 1) -> None:
        self.calls = self.calls * kept + more.calls
        self.seconds = self.seconds * kept + more.seconds
        self.input = self.input * kept + more.input
        self.expected_input = self.expected_input * kept + more.expected_input
        self.output = self.output * kept + more.output

    def move_on(self, more: "Averages") -> None:
        self.add(more, math.exp(-more.calls / _WINDOW))

    @property
    def input_factor(self) -> float:
        """What a guess at a call's input must be multiplied by."""
        return (self.input + 100) / (self.expected_input + 100)

    @property
    def mean_output(self) -> float:
        return max(1, self.output / self.calls) if self.calls else 1


class OutputBucket(Struct):
    """Output is charged as it is produced, and a reply's length is unknown until it ends.

    But a model writes at a steady speed, so the bucket drains in proportion to the calls in flight,
    however long their replies turn out. That number is steered to keep the bucket part full: an
    empty bucket throttles, and a full one wastes its refill.
    """

    limit: float
    capacity: float
    level: float
    at: float
    trim: float = 1

    def correct(self, reading: Bucket, at: float) -> None:
        if reading.limit != self.limit:
            self.limit, self.capacity = reading.limit, 0
        self.capacity = max(self.capacity, capacity_of(reading))
        if at >= self.at:
            self.level, self.at = reading.remaining, at

    def most_in_flight(self, now: float, in_flight: int, recent: Averages) -> float:
        if not recent.calls:
            return 1
        excess, latency = self._excess(now, in_flight, recent), recent.seconds / recent.calls
        calls = (self.trim * latency * self.limit / 60 + excess) / recent.mean_output
        # The first replies are the short ones, and make the model look slower than it is.
        calls /= 1 + max(0, 8 / recent.calls - 0.05)
        return max(calls, 1 if excess >= 0 else 0)

    def steer(self, now: float, elapsed: float, in_flight: int, recent: Averages) -> None:
        """While this bucket is what holds calls back, wear away any steady error."""
        latency = max(0.5, recent.seconds / max(1, recent.calls))
        error = self._excess(now, in_flight, recent) / (self.limit / 60) / latency
        # A large error is a large bucket being spent or refilled, and will pass by itself.
        if abs(error) * latency < 2:
            self.trim = min(2, max(0.5, self.trim + error * elapsed / (3 * latency)))

    def _excess(self, now: float, in_flight: int, recent: Averages) -> float:
        rate, latency = self.limit / 60, recent.seconds / max(1, recent.calls)
        drain = in_flight * recent.output / max(recent.seconds, 0.001)
        level = min(self.capacity, self.level + max(0, rate - drain) * max(0, now - self.at))
        return level - min(0.6 * self.capacity, max(1.2, 2 * latency) * rate)


class Congestion(Struct):
    """A limit found by trial, for the overloads and timeouts that no header explains.

    Each takes one call off the limit and each answer adds a twentieth, so a few random errors do
    not slow the fleet. The longer there is no trouble, the faster the limit grows back.

    Where refusals are `prompt`, trying for more costs little and is soon known to have failed. Then
    the limit is back at its `peak` within seconds, however long answers take.
    """

    limit: float
    troubled_at: float
    peak: float = 0
    prompt: bool = False

    def at(self, now: float) -> float:
        regained = (max(0, now - self.troubled_at) / _REGAINS_IN) ** 4 if self.prompt else 0
        return self.limit + max(1, self.peak - self.limit) * regained

    def refused(self, count: int, now: float, in_flight: float, prompt: bool) -> None:
        reached = max(self.limit, min(self.at(now), in_flight))
        if reached > 2 * in_flight:
            reached = in_flight
        self.limit, self.troubled_at = max(1, reached - count), now
        self.peak, self.prompt = max(self.peak, in_flight), prompt

    def answered(self, count: float, now: float) -> None:
        self.limit += count * min(1, 0.05 * (1 + (now - self.troubled_at) / 10))
