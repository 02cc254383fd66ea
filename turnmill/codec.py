"""JSON as bytes, for any Python text.

msgspec is fast and keeps integers of any size, but refuses lone surrogates, which files, tools
and models all produce now and then. Those values take the standard library's slower road.
"""

import json
import re
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
Json = dict[str, Any]

# With the closing quote optional, a string that never closes is scanned only once.
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_ESCAPES = {code: f"\\u{code:04x}" for code in range(32)}


def _plain(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"Encoding objects of type {type(value).__name__} is unsupported")
    return str.__str__(value)


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def dumps(value: object) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        plain = msgspec.to_builtins(value, enc_hook=_plain)
        return json.dumps(plain, separators=(",", ":")).encode()


def loads(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        return json.loads(data)


def decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError:
        return msgspec.convert(json.loads(data), kind)


def printable(text: str) -> str:
    """Spell out lone surrogates, for places that must hold valid UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def escape_controls(text: str) -> str:
    """Mend JSON text whose strings hold bare line breaks and tabs, as models write them."""
    return _STRING.sub(lambda string: string[0].translate(_ESCAPES), text)
