"""The apostrophe that keeps a spreadsheet from evaluating text in a CSV file, on and off."""

import re
from collections.abc import Sequence

# Text that has apostrophes there already gets one more, so that taking one off is always right.
_FORMULA = re.compile(r"'*[\s\x00]*[-+=@\uff0b\uff0d\uff1d\uff20]")
# A signed number, an amount, a phone number in groups or a lone dash has nothing to evaluate.
_HARMLESS = re.compile(r"\s*[-+](?:[$€£]?[\d.,][\d.,() ]*(?:[eE][-+]?\d+)?[%$€£]?)?")
# Such as +1-555-0100, which a spreadsheet would subtract. It can call and read nothing.
_DIGITS = re.compile(r"\s*[-+][-\d.,() /]*")
_SIGNS_OF_EXPORT = {"_status", "_error_kind", "_row"}


def escape(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not _HARMLESS.fullmatch(text) else text


def escape_own(text: str) -> str:
    """For a cell of the user's own CSV file, where digits and dashes can stay as they were."""
    return text if _DIGITS.fullmatch(text) else escape(text)


def unescape(text: str) -> str:
    return text[1:] if text[:1] == "'" and escape(text[1:]) == text else text


def is_export(titles: Sequence[str]) -> bool:
    """Only in a file that turnmill wrote is an apostrophe known not to be the user's."""
    return _SIGNS_OF_EXPORT.issubset(titles)
