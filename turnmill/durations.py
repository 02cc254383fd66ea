"""Lengths of time, as people read and write them."""

import math
import re
from datetime import timedelta

from turnmill.errors import InputError

_SECONDS = {"w": 604800, "d": 86400, "h": 3600, "min": 60, "m": 60, "s": 1}
_PART = rf"([0-9]{{1,9}}(?:\.[0-9]+)?) ?({'|'.join(_SECONDS)}) ?"
_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


def duration(seconds: float) -> str:
    """A measured time, in at most two units."""
    if seconds < 0.1:
        return f"{1000 * max(0, seconds):.1f} ms"
    if seconds < 10:
        return f"{round(seconds, 2):g} s"
    whole = round(seconds)
    for (unit, size), (lesser, part) in zip(_UNITS, [*_UNITS[1:], ("s", 1)], strict=True):
        if whole >= size:
            return f"{whole // size} {unit} {whole % size // part} {lesser}"
    return f"{whole} s"


def roughly(seconds: float) -> str:
    """An estimate or an age, in the largest unit of which there are two."""
    for unit, size in _UNITS:
        if seconds >= 2 * size:
            decimals = int(unit != "min" and seconds < 10 * size)
            return f"{round(seconds / size, decimals):,g} {unit}"
    return f"{max(0, seconds):.0f} s"


def seconds_in(given: str | float | timedelta, what: str) -> float:
    """A length of time that a user gave: seconds, or text such as "90s", "2h" or "1d12h"."""
    seconds = math.nan
    if isinstance(given, timedelta):
        seconds = given.total_seconds()
    elif isinstance(given, int | float):
        seconds = given
    elif isinstance(given, str) and re.fullmatch(f"(?:{_PART})+", text := given.strip().lower()):
        seconds = sum(float(n) * _SECONDS[unit] for n, unit in re.findall(_PART, text))
    if not 0 < seconds < math.inf:
        raise InputError(f"{what} must be a length of time such as 90s, 2h or 7d, not {given!r}.")
    return seconds
