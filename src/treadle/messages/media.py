"""Bytes as `data:` URLs, under the media type that they really have.

A file's name and a caller's label are often wrong, and providers refuse bytes that are not of their stated
type. So the first bytes decide, wherever they belong to a known format.
"""

import os
import re
from binascii import a2b_base64, b2a_base64

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/bmp": rb"BM....\0\0\0\0",
    "image/tiff": rb"II\*\0|MM\0\*",
    "image/heic": rb"....ftyphei[cx]",
    "image/avif": rb"....ftypavif",
    "application/pdf": rb"%PDF-\d",
}


def media_type_of(data: bytes, stated: str) -> str:
    found = (kind for kind, signature in _SIGNATURES.items() if re.match(signature, data, re.DOTALL))
    return next(found, stated)


def media_type_of_base64(text: str, stated: str) -> str:
    try:
        return media_type_of(a2b_base64(text[:24]), stated)
    except ValueError:
        return stated


def data_url(data: bytes, media_type: str) -> str:
    return f"data:{media_type_of(data, media_type)};base64,{b2a_base64(data, newline=False).decode()}"


def file_url(path: str | os.PathLike[str]) -> str:
    from mimetypes import guess_type

    with open(path, "rb") as file:
        return data_url(file.read(), guess_type(path)[0] or "application/octet-stream")


def is_media_url(url: str) -> bool:
    if not url.startswith("data:"):
        return "://" in url
    header, _, data = url.partition(",")
    try:
        a2b_base64(data)
    except ValueError:
        return False
    return header.endswith(";base64")
