"""How long replies have been, and so how low `max_tokens` can go without wasting much."""

from bisect import bisect_right

# The values that `max_tokens` may be lowered to, each a fifth above the last.
LADDER = [round(64 * 2 ** (step / 4)) for step in range(48)]
# The part of the bill that may go on replies that are cut and asked for again.
TOLERANCE = 0.013
# However cheap a cut is, it takes a second request, or a second wave.
_MOST_CUT = 0.03
# Older replies count half each time there are this many, since rows may be sorted by kind.
_REMEMBERED = 8000


class ReplyLengths:
    """Amounts are in output tokens. A call's `overhead` is the rest of its cost, in those."""

    def __init__(self) -> None:
        # The part of the batch that is done.
        self.progress = 0.0
        # How many replies would have fitted first under each rung.
        self._counts = [0.0] * (len(LADDER) + 1)
        self._replies = self._tokens = self._overhead = self._wasted = 0.0
        self._longest = 0
        # Replies that were cut and have not come back in full. They may be of any length.
        self._unknown = 0
        self._review_at = 0.0
        self._safe: list[int] = []

    def limit(self, wanted: float) -> int | None:
        """The highest safe limit up to `wanted`, else the lowest, or None if none is known."""
        return self._safe[max(0, bisect_right(self._safe, wanted) - 1)] if self._safe else None

    def add(self, tokens: int, overhead: float, *, after_cut: bool = False) -> bool:
        """Count a whole reply. True if the limits have changed."""
        self._counts[bisect_right(LADDER, tokens)] += 1
        self._replies, self._longest = self._replies + 1, max(self._longest, tokens)
        self._tokens, self._overhead = self._tokens + tokens, self._overhead + overhead
        self._unknown -= after_cut and self._unknown > 0
        return (after_cut or self._replies >= self._review_at) and self._review()

    def add_cut(self, tokens: int, overhead: float) -> None:
        self._unknown += 1
        self._wasted += tokens + overhead
        self._review()

    def _review(self) -> bool:
        if self._replies > _REMEMBERED:
            self._forget_half()
        self._review_at = self._replies * 1.05
        spent, overhead = self._tokens + self._overhead, self._overhead / max(1, self._replies)
        # The rest of the batch may waste whatever its start has left of the tolerance.
        unused = (TOLERANCE * spent - self._wasted) * self.progress / max(0.4, 1 - self.progress)
        allowed = TOLERANCE * spent + min(unused, TOLERANCE * spent / 2)
        before, longer, self._safe = self._safe, self._replies + self._unknown, []
        for limit, count in zip(LADDER, self._counts, strict=False):
            longer -= count
            # Past the longest reply, the tail is taken to thin with the square of the length.
            cuts = max(longer, min(1, (self._longest / limit) ** 2))
            if cuts < _MOST_CUT * self._replies and cuts * (limit + overhead) <= allowed:
                self._safe.append(limit)
        return self._safe != before

    def _forget_half(self) -> None:
        """In a fleet, a reply that was cut here may come back to another worker."""
        self._counts = [count / 2 for count in self._counts]
        self._replies, self._tokens = self._replies / 2, self._tokens / 2
        self._overhead, self._wasted = self._overhead / 2, self._wasted / 2
        self._unknown //= 2
