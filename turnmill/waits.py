"""How long a server asks its client to wait, from headers whose names are in lower case."""

import math
import time
from collections.abc import Mapping
from datetime import datetime
from email.utils import parsedate_to_datetime


def retry_after(headers: Mapping[str, str]) -> float | None:
    if (milliseconds := header_number(headers.get("retry-after-ms"))) is not None:
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    if (seconds := header_number(value)) is not None:
        return seconds
    try:
        return seconds_until(parsedate_to_datetime(value))
    except (ValueError, OverflowError):
        return None


def seconds_until(moment: datetime) -> float:
    return max(moment.timestamp() - time.time(), 0.0)


def header_number(value: str | None) -> float | None:
    try:
        number = float(value or "")
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None
