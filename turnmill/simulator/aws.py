"""AWS's Signature Version 4 and its event streams, written from their specifications."""

import hashlib
import hmac
import re
import struct
import zlib
from urllib.parse import quote

from aiohttp import web

AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(?P<key_id>[^/]+)/(?P<scope>\d{8}/[^/]+/bedrock/aws4_request), "
    r"?SignedHeaders=(?P<signed>[^,]+), ?Signature=(?P<signature>[0-9a-f]{64})"
)
_STRING = 7


def signature(request: web.Request, body: bytes, secret: str, scope: str, signed: str) -> str:
    names = signed.split(";")
    lines = [f"{name}:{' '.join(request.headers.get(name, '').split())}" for name in names]
    # The path is escaped a second time, for every service but S3.
    path, query = quote(request.rel_url.raw_path), request.rel_url.raw_query_string
    canonical = "\n".join([request.method, path, query, *lines, "", signed, _digest(body)])
    date = request.headers.get("x-amz-date", "")
    key = f"AWS4{secret}".encode()
    told = "\n".join(["AWS4-HMAC-SHA256", date, scope, _digest(canonical.encode())])
    for part in (*scope.split("/"), told):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


def message(headers: dict[str, str], payload: bytes) -> bytes:
    head = b"".join(
        struct.pack(">B", len(name))
        + name.encode()
        + struct.pack(">BH", _STRING, len(value))
        + value.encode()
        for name, value in headers.items()
    )
    prelude = struct.pack(">II", 16 + len(head) + len(payload), len(head))
    checked = prelude + struct.pack(">I", zlib.crc32(prelude)) + head + payload
    return checked + struct.pack(">I", zlib.crc32(checked))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
