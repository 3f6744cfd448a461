"""The one place where the bytes of a user's file become text, and text becomes such bytes again."""

import codecs

from treadle.files.code_pages import foreign_line

_FORMS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (b"", "utf-8"),
    (b"", "cp1252"),
)


class CodePageError(ValueError):
    """The bytes are text, but their encoding cannot be told."""


def decode_text(data: bytes, name: str = "The file") -> str:
    """The text in UTF-8, UTF-16 or Windows-1252 bytes, without a byte-order mark.

    What is not text, or seems to be in another code page, raises a ValueError that calls the bytes `name`.
    """
    from charset_normalizer import from_bytes

    # These settings turn off the scoring of how natural a text looks, so the first encoding that fits every
    # byte wins. Scoring refuses a column of prices in pounds, and garbles some valid UTF-8.
    match = from_bytes(
        data,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        steps=1,
        chunk_size=0,
        preemptive_behaviour=False,
    ).best()
    text = "" if match is None else str(match)
    is_binary = text.count("\0", 0, 1000) * 20 > min(len(text), 1000) or text.startswith("%PDF-")
    if match is None or is_binary:
        raise ValueError(f"{name} is not UTF-8, UTF-16 or Windows-1252 text. Save it as text, in UTF-8.")
    if match.encoding == "cp1252" and (line := foreign_line(text)):
        raise CodePageError(
            f"{name} is not UTF-8, and line {line} makes no sense as Windows-1252, so it seems to be in "
            "another code page or in a mix of two. Save it as UTF-8."
        )
    return text


def encode_like(text: str, original: bytes, name: str = "The file") -> bytes:
    """The text in the encoding of `original`, and with its byte-order mark if it has one."""
    before = decode_text(original, name) if original else ""
    for mark, encoding in _FORMS:
        if mark + before.encode(encoding, "replace") == original:
            try:
                return mark + text.encode(encoding)
            except UnicodeEncodeError as error:
                raise ValueError(
                    f"{name} is saved as {encoding}, which has no {text[error.start]!r}. Spell it otherwise."
                ) from None
    raise ValueError(f"{name} could not be saved again in its own encoding. Save it as UTF-8 first.")
