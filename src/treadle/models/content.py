"""A message's content as a model should get it."""

from base64 import b64decode

from treadle.files import decode_text
from treadle.messages import BaseMessage, FilePart, ImagePart, TextPart
from treadle.messages.media import media_type_of_base64
from treadle.messages.parts import Part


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
    if kind.startswith(("text/", "application/json")):
        return TextPart(f"[File: {part.get('filename') or 'unnamed'}]\n{_text_in(b64decode(data))}")
    if kind == stated and kind.startswith("image/") == isinstance(part, ImagePart):
        return part
    url = f"data:{kind};base64,{data}"
    if kind.startswith("image/"):
        return ImagePart(url, part.get("detail"))
    return FilePart(url, part.get("filename"))


def _text_in(data: bytes) -> str:
    try:
        return decode_text(data)
    except ValueError:  # The file is already in a thread, which an error here would block.
        return data.decode(errors="replace")
