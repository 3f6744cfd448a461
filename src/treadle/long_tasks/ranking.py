"""Ranking tools for a few words, by BM25 over their names, descriptions and arguments."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from math import log

from treadle.models import ToolSpec

_NAME_WEIGHT = 3
_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")
_ENDING = re.compile(r"(?<=...)(?:ies|ied|ing|ed|es|(?<!s)s|e|y)$")


class ToolIndex:
    def __init__(self, specs: Iterable[ToolSpec]) -> None:
        counts = {spec.name: Counter(_words_of(spec)) for spec in specs}
        average = sum(each.total() for each in counts.values()) / max(len(counts), 1) or 1
        self._size = len(counts)
        self._weights: dict[str, dict[str, float]] = defaultdict(dict)
        for name, words in counts.items():
            damping = _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * words.total() / average)
            for word, count in words.items():
                self._weights[word][name] = count / (count + damping)

    def best(self, query: str, most: int) -> list[str]:
        """The names of the tools that share a word with the query, best first."""
        scores: dict[str, float] = defaultdict(float)
        for word in dict.fromkeys(_words(query)):
            weights = self._weights.get(word, {})
            rarity = log(1 + (self._size - len(weights) + 0.5) / (len(weights) + 0.5))
            for name, weight in weights.items():
                scores[name] += rarity * weight
        return sorted(scores, key=lambda name: -scores[name])[:most]


def _words_of(spec: ToolSpec) -> list[str]:
    arguments = [
        f"{name} {schema.get('description', '') if isinstance(schema, dict) else ''}"
        for name, schema in spec.parameters.get("properties", {}).items()
    ]
    return _words(spec.name) * _NAME_WEIGHT + _words(" ".join([spec.description, *arguments]))


def _words(text: str) -> list[str]:
    return [_ENDING.sub("", word) for word in _WORD.findall(_HUMP.sub(" ", text).casefold())]
