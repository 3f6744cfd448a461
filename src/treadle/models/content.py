"""A message's content as a model should get it."""

import re
from base64 import b64decode
from codecs import BOM_UTF16_BE, BOM_UTF16_LE

from treadle.files import decode_text
from treadle.messages import BaseMessage, FilePart, ImagePart, TextPart
from treadle.messages.media import media_type_of_base64
from treadle.messages.parts import Part

# A file with an unknown ending, such as .log, is an octet stream, and Windows calls a .csv an Excel file.
_MAY_BE_TEXT = re.compile(
    r"application/(octet-stream|vnd\.ms-excel|(x-)?(yaml|toml|xml|sql|sh|javascript|ndjson)|.+\+(json|xml))"
)


def parts_of(message: BaseMessage) -> list[Part]:
    """A message's parts. Text files become text, and other media get the type that their bytes have."""
    if isinstance(message.content, str):
        return [TextPart(message.content)]
    return [part if isinstance(part, TextPart) else _as_it_is(part) for part in message.content]


def _as_it_is(part: ImagePart | FilePart) -> Part:
    if (inline := part.inline) is None:
        return part
    stated, data = inline
    kind = media_type_of_base64(data, stated)
    if (text := _text_in(data, kind)) is not None:
        return TextPart(f"[File: {part.get('filename') or 'unnamed'}]\n{text}")
    if kind == stated and kind.startswith("image/") == isinstance(part, ImagePart):
        return part
    url = f"data:{kind};base64,{data}"
    if kind.startswith("image/"):
        return ImagePart(url, part.get("detail"))
    return FilePart(url, part.get("filename"))


def _text_in(base64: str, kind: str) -> str | None:
    is_text = kind.startswith(("text/", "application/json"))
    if not is_text and not _MAY_BE_TEXT.fullmatch(kind):
        return None
    data = b64decode(base64)
    if not is_text and b"\0" in data[:1000] and not data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        return None
    try:
        return decode_text(data)
    except ValueError:  # The file is already in a thread, which an error here would block.
        return data.decode(errors="replace") if is_text else None
