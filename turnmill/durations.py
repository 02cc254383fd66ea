"""Lengths of time, for people to read."""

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
