import pytest

from turnmill.durations import duration, roughly


@pytest.mark.parametrize(
    ("seconds", "measured", "rough"),
    [
        (-1, "0.0 ms", "0 s"),
        (0.0123, "12.3 ms", "0 s"),
        (1.504, "1.5 s", "2 s"),
        (59.4, "59 s", "59 s"),
        (59.6, "1 min 0 s", "60 s"),
        (3599.7, "1 h 0 min", "60 min"),
        (9000, "2 h 30 min", "2.5 h"),
        (11 * 3600, "11 h 0 min", "11 h"),
        (3 * 86400 + 3600, "3 d 1 h", "3 d"),
    ],
)
def test_a_duration_carries_into_the_next_unit(seconds, measured, rough):
    assert (duration(seconds), roughly(seconds)) == (measured, rough)
