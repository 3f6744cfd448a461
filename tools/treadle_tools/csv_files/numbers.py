"""Reading one cell as a number."""

import math
import re
from decimal import Decimal
from typing import NamedTuple

MARKS = ".,"
"""The decimal marks."""

_MISSING = re.compile(r"n/?a|n\.a\.|nan|null|none|[-+]?inf(inity)?|[-\u2013\u2014]+|#[a-z/0]+[!?]?|\\N", re.I)
_MONEY = (
    r"[A-Z]{0,2}\$|[¢£¤¥\u20a0-\u20c0]|[kK]r\.?|zł|Kč|Ft|lei|лв\.?|S?Fr\.|Rs\.?|Rp|円|元|"
    r"USD|EUR|GBP|CHF|JPY|CAD|AUD|NZD|SEK|NOK|DKK|ISK|PLN|CZK|HUF|RON|TRY|INR|CNY|HKD|SGD|KRW|BRL|MXN|ZAR"
)
_MEASURE = r"%|‰|° ?[CF]?|[km]?g|[kc]m|mm|ml|lbs?|oz|kWh|pcs|(?<= )(?:m[²³]?|[lLhs]|min|ms|[kMGT]B)"
_UNIT = re.compile(rf"^([-+(]? ?)({_MONEY}) ?| ?({_MONEY}|{_MEASURE})(?=\)?$)")
_NUMBERS = {
    mark: re.compile(
        rf"(?P<sign>[-+]?)(?P<whole>0|[1-9][0-9]*|[1-9][0-9]{{0,2}}(?P<group>[{other} '])"
        rf"(?:[0-9]{{3}}(?P=group))*[0-9]{{3}}|[1-9][0-9]?(?:{re.escape(other)}[0-9]{{2}})+[{other}][0-9]{{3}}|)"
        rf"(?:[{mark}](?P<fraction>[0-9]*))?(?P<exponent>[eE][-+]?[0-9]{{1,3}})?"
    )
    for mark, other in (".,", ",.")
}
_AS_TYPED = str.maketrans(
    {
        "\u2212": "-",
        "\u2013": "-",
        "\u2019": "'",
        "\u2009": " ",
        "\u202f": " ",
        "\u200e": None,
        "\u200f": None,
    }
    | {chr(wide): chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)}
)
_HAS_A_WORD = re.compile(r"[A-Za-z]{4}")  # No unit is that long.
_LONGEST = 400


class Number(NamedTuple):
    value: int | float
    unit: str = ""
    fraction: str = ""
    """The digits after the decimal mark, as written."""
    is_bare: bool = True
    """Whether it has only digits and a decimal mark, as a version or a list of two items might."""
    is_exact: bool = True
    """Whether `value` keeps every digit."""


def is_missing(cell: str) -> bool:
    return not cell or _MISSING.fullmatch(cell) is not None


def is_number(cell: str) -> bool:
    return any(read_number(cell, mark) is not None for mark in MARKS)


def is_unit(cell: str) -> bool:
    return _plain(f"1 {cell}", ".")[0] == "1"


def read_number(cell: str, mark: str) -> Number | None:
    """The number under this decimal mark. Digits with a leading zero are a code, and not a number."""
    if len(cell) > _LONGEST:
        return None
    text, unit = cell, ""
    if not (found := _NUMBERS[mark].fullmatch(text)):
        if _HAS_A_WORD.search(cell):
            return None
        text, unit = _plain(cell, mark)
        found = _NUMBERS[mark].fullmatch(text)
    if not found:
        return None
    sign, whole, _, fraction, exponent = found.groups("")
    # Without a fraction or a sign in its exponent, 12E3 is more likely a part number.
    if not (whole or fraction) or (exponent[1:].isdigit() and not fraction):
        return None
    digits = whole if whole.isdigit() else re.sub(r"\D", "", whole)
    is_bare = text == cell and digits == whole and not (sign or exponent)
    value, is_exact = _value(f"{sign}{digits or 0}.{fraction or 0}{exponent}")
    return Number(value, unit, fraction, is_bare, is_exact)


def _plain(cell: str, mark: str) -> tuple[str, str]:
    """The cell without its unit, and with an accountant's way of writing a minus put the usual way."""
    text, unit = cell.translate(_AS_TYPED), ""
    if found := _UNIT.search(text):
        text = f"{text[: found.start()]}{found[1] or ''}{text[found.end() :]}"
        unit = (found[2] or found[3]).rstrip(".")
    text = re.sub(rf"[{mark}]-+$", "", text.strip())  # A price with no cents may be written 99,-.
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1].strip()}"
    elif text.endswith("-"):
        text = f"-{text[:-1].strip()}"
    return re.sub(r"^([-+]) ", r"\1", text), unit


def _value(text: str) -> tuple[int | float, bool]:
    number = float(text)
    if len(text) <= 15 and "e" not in text.lower():  # A float holds any 15 digits.
        return int(number) if number.is_integer() else number, True
    written = Decimal(text)
    if written == written.to_integral_value() and abs(written) < 2**63:
        return int(written), True
    digits = len(text.lower().partition("e")[0].replace(".", "").lstrip("+-0").rstrip("0")) or 1
    is_long_code = text.endswith(".0")
    return number, math.isfinite(number) and not is_long_code and Decimal(f"{number:.{digits}g}") == written
