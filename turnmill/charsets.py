"""Which encoding a file's text is in."""

import re
from typing import BinaryIO

_SAMPLE_BYTES = 200_000
_BLOCK = 1 << 16
_PLAIN_LINE = re.compile(rb"(?<=\n)[\t\r -~]*\n")
# What spreadsheets and editors save. Every further candidate makes a wrong guess likelier.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1258))),
    *("gb18030", "big5"),
)


def detect_encoding(file: BinaryIO) -> str:
    """The name of a Python codec. The file is left at its start."""
    import chardet

    # A file's first accent can be megabytes in, and plain lines would outweigh the few that tell.
    sample = b""
    while len(sample) <= _SAMPLE_BYTES and (block := file.read(_BLOCK) + file.readline(_BLOCK)):
        if b"\0" in block or not block.isascii():
            sample += _PLAIN_LINE.sub(b"", block)
    file.seek(0)
    found = chardet.detect(
        sample, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS, compat_names=False
    )
    return found["encoding"] or "utf-8"
