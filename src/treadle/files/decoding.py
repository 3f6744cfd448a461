"""The one place where the bytes of a user's file become text."""


def decode_text(data: bytes, name: str = "The file") -> str:
    """The text in UTF-8, UTF-16 or Windows-1252 bytes, without a byte-order mark.

    Anything that is not text raises a ValueError, which calls the bytes `name`.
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
    return text
