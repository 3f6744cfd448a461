"""Text to plain words, before either database sees it. Both then index alike, and no query is syntax."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

MAX_INDEXED_CHARACTERS = 200_000
MAX_QUERY_WORDS = 256

_MAX_WORD = 100
_ACCENTS = "[\u0300-\u036f]"
_UNSPACED = "\u0e01-\u0e3a\u0e40-\u0e4e\u3041-\u3096\u30a1-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7a3"
_INDIC = "\u0900-\u0963\u0971-\u0dff"  # Their vowel signs are not letters to `re`.
_WORD = f"([{_UNSPACED}]+)|((?:[^\\W_{_UNSPACED}]|[{_INDIC}])+)"
_COMMON = (
    "a about am an and any are as at be been but by can could d did do does for from had has have he her "
    "him his how i if in is it its ll m me my of on or our re s she should so t that the their them there "
    "these they this to us ve was we were what when where which who whom why with would you your"
)


def indexed_words(texts: Iterable[str]) -> str:
    text = " ".join(texts)[:MAX_INDEXED_CHARACTERS]
    return " ".join(_words(text, singles=True))[:MAX_INDEXED_CHARACTERS]


def query_words(query: str) -> list[str]:
    """The words worth looking for. Those like "what" and "the" count only if there are no others."""
    words = dict.fromkeys(_words(query[:MAX_INDEXED_CHARACTERS], singles=False))
    common = set(_COMMON.split())
    return ([word for word in words if word not in common] or list(words))[:MAX_QUERY_WORDS]


def _words(text: str, singles: bool) -> Iterator[str]:
    bare = re.sub(_ACCENTS, "", unicodedata.normalize("NFKD", text).casefold())
    for run, word in re.findall(_WORD, unicodedata.normalize("NFC", bare)):
        if word:
            yield word[:_MAX_WORD]
            continue
        # Where a script does not mark its words, each pair of characters stands for one.
        yield from (run[start : start + 2] for start in range(len(run) - 1))
        if singles or len(run) == 1:
            yield from run
