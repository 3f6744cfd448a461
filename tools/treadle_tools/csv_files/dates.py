"""Reading a column as dates, in every way that fits all of its cells."""

import re
from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    spelling: number
    for number, name in enumerate(_MONTHS.split(), 1)
    for spelling in (name, name[:3], name[:4])
}
_CLOCK = r"(?:(?:,? |T| at )([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d)(\.\d{1,6})?)?(?:\s?([ap])\.?m\.?)?)?"
_NUMERIC = re.compile(rf"(\d{{1,4}})([-/.]) ?(\d\d?)\2 ?(\d{{1,4}}){_CLOCK}", re.I)
_NAMED = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(\d\d?|[a-z]{3,9})(?:st|nd|rd|th)?\.?([-/ ])"
    rf"(\d\d?|[a-z]{{3,9}})(?:st|nd|rd|th)?\.?,?[-/ ](\d{{4}}|\d\d){_CLOCK}",
    re.I,
)
_YEARS_AHEAD = 5
_YEARS_BACK = 60


class Written(NamedTuple):
    """A date's three parts in the order written, and what stands between and after them."""

    parts: tuple[str, str, str]
    separator: str
    clock: str


class Reading(NamedTuple):
    order: str
    """Which part comes first: `day`, `month` or `year`."""
    days: dict[str, date]
    short_years: dict[str, int]
    """The year that was taken for each cell that gives only two digits of it."""


def split_date(cell: str) -> Written | None:
    """The parts of a cell that has the shape of a date."""
    if not (found := _NUMERIC.fullmatch(cell) or _NAMED.fullmatch(cell)):
        return None
    first, separator, second, third, hour, minute, second_of_minute, fraction, half = found.groups("")
    if not all(part.isdigit() or part.lower() in _MONTH_NUMBERS for part in (first, second)):
        return None
    clock = ""
    if hour:
        hours = int(hour) % 12 + 12 * (half.lower() == "p") if half else int(hour)
        clock = f" {hours:02}:{minute}:{second_of_minute or '00'}{fraction}"
    return Written((first, second, third), separator, clock)


def readings(cells: dict[str, Written], *, are_past: bool) -> list[Reading]:
    """Each order of day, month and year under which all of the cells are dates."""
    found = {
        order: reading for order in ("day", "month", "year") if (reading := _read(cells, order, are_past))
    }
    usual = [reading for order, reading in found.items() if order != "year"]
    # Nearly any 15.01.26 could also be 26 January 2015. That is worth asking about only where it is
    # spelt as ISO dates are, or where it would bring the column's dates closer together.
    if usual and "year" in found:
        is_like_iso = all(each.separator == "-" and each.parts[1].isdigit() for each in cells.values())
        if not is_like_iso and _span(found["year"]) >= min(map(_span, usual)):
            return usual
    return list(found.values())


def is_near(year: int) -> bool:
    """Whether a year is close enough to today for two digits to mean it."""
    return -_YEARS_BACK < year - date.today().year <= _YEARS_AHEAD


def _span(reading: Reading) -> int:
    return (max(reading.days.values()) - min(reading.days.values())).days


def _read(cells: dict[str, Written], order: str, are_past: bool) -> Reading | None:
    reading, today = Reading(order, {}, {}), date.today()
    latest = today if are_past else date(today.year + _YEARS_AHEAD, 12, 31)
    for cell, written in cells.items():
        if not (parts := _in_order(written, order)):
            return None
        try:
            year, month, day = (_MONTH_NUMBERS.get(part.lower()) or int(part) for part in parts)
            if len(parts[0]) == 2:
                year += latest.year // 100 * 100
                year -= 100 * ((year, month, day) > (latest.year, latest.month, latest.day))
                reading.short_years[cell] = year
            reading.days[cell] = date(year, month, day)
        except ValueError:
            return None
    return reading


def _in_order(written: Written, order: str) -> Sequence[str] | None:
    """The year, month and day. A month's name or a first part of four digits settles the cell's own order."""
    first, second, third = written.parts
    if len(first) == 4 and first.isdigit():
        order = "year"
    elif not (first + second).isdigit():
        order = "day" if first.isdigit() else "month"
    elif order == "month" and written.separator == ".":
        return None  # Those who put the month first do not write dots.
    parts = {"day": (third, second, first), "month": (third, first, second), "year": written.parts}[order]
    return parts if len(parts[0]) in (2, 4) and len(parts[2]) <= 2 else None
