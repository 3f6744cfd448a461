"""How the standard library's values are stored. Each is reduced to simpler values, and built from them."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from datetime import datetime, time


class Form(NamedTuple):
    tag: str
    reduce: Callable[[Any], Any]
    build: Callable[[Any], Any]
    immutable: bool = True


def _imported(module: str, name: str) -> Any:
    return getattr(import_module(module), name)


def _later(module: str, name: str) -> Callable[[Any], Any]:
    return lambda value: _imported(module, name)(value)


def _to_base64(value: bytes) -> str:
    return str(import_module("base64").b64encode(value), "ascii")


_from_base64 = _later("base64", "b64decode")
_dated = partial(_imported, "datetime")
_FACTORIES = {factory.__name__: factory for factory in (list, dict, set, int, float, str)}


def _clock(name: str) -> Form:
    """The form of a `datetime` or a `time`."""

    def build(parts: list[Any]) -> Any:
        return _dated(name).fromisoformat(parts[0]).replace(tzinfo=parts[1], fold=parts[2])

    return Form(name, lambda at: (at.replace(tzinfo=None).isoformat(), _portable_zone(at), at.fold), build)


def _portable_zone(value: "datetime | time") -> Any:
    """Zones of other libraries are kept as the offset that they give at that moment."""
    timezone = _dated("timezone")
    if type(value.tzinfo) is timezone or getattr(value.tzinfo, "key", None):
        return value.tzinfo
    offset = value.utcoffset()
    return None if offset is None else timezone(offset)


def _reduce_defaultdict(value: defaultdict[Any, Any]) -> tuple[Any, ...]:
    factory = value.default_factory
    # Any other factory stays as it is, to be refused by name.
    return next((name for name, known in _FACTORIES.items() if known is factory), factory), dict(value)


def _in_order(items: set[Any]) -> list[Any]:
    """A steady order keeps the difference between two versions of a set small."""
    return sorted(items, key=repr)


# Keyed by package and class name, so that no module is imported just to be recognised.
FORMS: dict[tuple[str, str], Form] = {
    ("builtins", "int"): Form("int", hex, lambda text: int(text, 16)),
    ("builtins", "float"): Form("float", repr, float),
    ("builtins", "str"): Form(
        "str",
        lambda text: text.encode("utf-8", "surrogatepass"),
        lambda data: data.decode("utf-8", "surrogatepass"),
    ),
    ("builtins", "bytes"): Form("bytes", _to_base64, _from_base64),
    ("builtins", "bytearray"): Form("bytearray", bytes, bytearray, immutable=False),
    ("builtins", "complex"): Form("complex", repr, complex),
    ("builtins", "range"): Form("range", lambda r: (r.start, r.stop, r.step), lambda v: range(*v)),
    ("builtins", "tuple"): Form("tuple", tuple, tuple),
    ("builtins", "frozenset"): Form("frozenset", lambda s: tuple(_in_order(s)), frozenset),
    ("builtins", "set"): Form("set", _in_order, set, immutable=False),
    ("builtins", "dict"): Form("dict", lambda d: tuple(d.items()), dict, immutable=False),
    ("collections", "OrderedDict"): Form("ordereddict", dict, OrderedDict, immutable=False),
    ("collections", "Counter"): Form("counter", dict, Counter, immutable=False),
    ("collections", "deque"): Form("deque", lambda d: (d.maxlen, *d), lambda v: deque(v[1:], v[0]), False),
    ("collections", "defaultdict"): Form(
        "defaultdict", _reduce_defaultdict, lambda v: defaultdict(_FACTORIES.get(v[0]), v[1]), immutable=False
    ),
    ("datetime", "date"): Form("date", str, lambda text: _dated("date").fromisoformat(text)),
    ("datetime", "datetime"): _clock("datetime"),
    ("datetime", "time"): _clock("time"),
    ("datetime", "timedelta"): Form(
        "timedelta", lambda d: (d.days, d.seconds, d.microseconds), lambda v: _dated("timedelta")(*v)
    ),
    ("datetime", "timezone"): Form(
        "timezone", lambda z: z.__getinitargs__(), lambda v: _dated("timezone")(*v)
    ),
    ("zoneinfo", "ZoneInfo"): Form("zoneinfo", lambda zone: zone.key, _later("zoneinfo", "ZoneInfo")),
    ("decimal", "Decimal"): Form("decimal", str, _later("decimal", "Decimal")),
    ("fractions", "Fraction"): Form("fraction", str, _later("fractions", "Fraction")),
    ("uuid", "UUID"): Form("uuid", str, _later("uuid", "UUID")),
    ("pathlib", "PosixPath"): Form("path", str, _later("pathlib", "Path")),
    ("pathlib", "WindowsPath"): Form("path", str, _later("pathlib", "Path")),
    **{
        ("pydantic", name): Form(name.lower(), str, _later("pydantic", name))
        for name in ("AnyUrl", "AnyHttpUrl", "HttpUrl")
    },
}
FORMS_BY_TAG = {form.tag: form for form in FORMS.values()}
TUPLES: set[type] = {tuple}
"""The classes that are stored as plain tuples."""
STAND_INS: dict[type, Callable[[Any], Any]] = {}
"""The classes that are stored as the plain list or dict that their function gives."""


def form_of(cls: type) -> Form | None:
    return FORMS.get((cls.__module__.partition(".")[0], cls.__name__))
