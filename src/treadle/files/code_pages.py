"""Telling Windows-1252 text from text in another old code page.

Nearly any bytes are valid Windows-1252, so decoding proves nothing: Polish comes out as `Wroc³aw` and Russian
as `Ìîñêâà`. The other code page cannot be named from a short file, but such words can be noticed.
"""

import re
from itertools import islice

_ALPHABETS = (
    "àâæçéèêëîïôœùûüÿ",  # French
    "äöüßéèàç",  # German
    "áàçéèíïñóòúü",  # Spanish and Catalan
    "áàâãçéêíóôõúü",  # Portuguese
    "àèéìòóù",  # Italian
    "æøåéèêóòô",  # Danish and Norwegian
    "åäöéüšž",  # Swedish and Finnish
    "õäöüšž",  # Estonian
    "áðéíóúýþæö",  # Icelandic
)
_WORD = re.compile(r"(?<![A-Za-z])[A-Za-z]*[^\0-\x7f\xa0][A-Za-z\x80-\x9f\xa1-\uffff]*")
_SIGNS = r"\xa1-\xa9\xab\xac\xaf\xb1\xb3\xb6\xb8\xb9\xbc-\xbe\xf7\u201a\u201e†‡\u02c6‰\u2039\u02dc"
_NOT_WESTERN = re.compile(
    rf"[A-Za-zà-ÿ][{_SIGNS}]+[a-zà-ÿ]|^[£¥¯³¼¾][a-zà-ÿ]{{3}}"  # A sign stands where a letter belongs.
    r"|([¡-¿])(?!\1\1)[¡-¿]{2}"  # Chinese and Korean come out as runs of signs.
    r"|[a-z][À-ÖØ-ÞŠŒŽŸƒ]|[Ÿƒ][a-z]"  # The code pages of DOS and the old Mac put capitals inside words.
    r"|[ÂÃ][¡-¿]|â€"  # This is UTF-8, with a stray byte somewhere else.
    r"|[a-z]þ|[bcdfgjkmpqvwxz]ý[a-z]"  # Turkish has its own letters where Icelandic has these.
)
_MOST_WORDS = 2000


def foreign_line(text: str) -> int | None:
    """The number of a line that shows that this text was not Windows-1252, if enough of its words do."""
    words = list(islice(_WORD.finditer(text), _MOST_WORDS))
    odd = [word for word in words if not _is_western(word[0])]
    return text.count("\n", 0, odd[0].start()) + 1 if len(odd) * 10 > len(words) else None


def _is_western(word: str) -> bool:
    letters = {letter for letter in word.lower() if letter.isalpha() and letter >= "ß"}
    return not _NOT_WESTERN.search(word) and any(letters.issubset(alphabet) for alphabet in _ALPHABETS)
