"""What a column's name says about its cells. It only settles doubts that the cells leave open."""

import re

_LABELS = re.compile(
    r"(version|ver|release|build|section|chapter|clause|id|code|sku|zip|postcode|isbn|ean|iban|"
    r"phone|telephone|tel|mobile|fax|item|tag|choice|option)s?"
)
_QUANTITIES = re.compile(
    r"(amount|price|cost|total|sum|balance|value|revenue|sale|fee|rate|tax|salary|weight|height|length|"
    r"paid|duration|quantity|qty|count|score|hour|percent|temperature|betrag|preis|prix|montant|precio|importe|belopp)s?"
)
_BIRTHS = re.compile(r"born|birth\w*|dob|geb\w*|naissance|nacimiento")
_DATES = re.compile(r"\w*(date|datum)|day|dato|fecha")


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def names_labels(name: str) -> bool:
    """Whether the cells identify things, as versions and telephone numbers do, and are not amounts."""
    words = _words(name)
    return bool(words and _LABELS.fullmatch(words[-1]) and not names_quantities(name)) or "version" in words


def names_quantities(name: str) -> bool:
    return any(map(_QUANTITIES.fullmatch, _words(name)))


def names_births(name: str) -> bool:
    return any(map(_BIRTHS.fullmatch, _words(name)))


def names_dates(name: str) -> bool:
    return any(map(_DATES.fullmatch, _words(name)))
