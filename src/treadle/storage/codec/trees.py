"""Python values to tagged JSON trees and back, as the same types.

Plain JSON data is its own tree. Anything else is `{"$": tag, "v": ...}`; a dict with a "$" key is too.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, fields
from enum import Enum, EnumType
from functools import cached_property, lru_cache, partial
from itertools import compress, count, repeat
from math import isfinite
from operator import is_, is_not
from typing import Any, NamedTuple, TypeAlias, TypeVar

from treadle.errors import StorageError
from treadle.storage.codec import classes
from treadle.storage.codec.standard_types import FORMS, FORMS_BY_TAG, TUPLES

Tree: TypeAlias = Any
C = TypeVar("C", bound=type)

_MEMO_SIZE = 4096
_set = object.__setattr__


class FrozenTree(dict[str, Any]):
    """The tree of a deeply immutable object, which the log stores once however often it appears."""

    __slots__ = ()


def register_type(
    cls: C,
    *,
    name: str | None = None,
    encode: Callable[[Any], Any] | None = None,
    decode: Callable[[Any], Any] | None = None,
    sparse: bool = False,
) -> C:
    """Let instances of a class be stored.

    `encode` turns one into storable values and `decode` turns those back; dataclasses, pydantic models,
    enums and named tuples need neither. A `name` outlives renaming the class. With `sparse`, a
    dataclass's fields that hold their default are left out, so the defaults may never change.
    """
    if (encode is None) != (decode is None) or (encode is None and not classes.holds_data(cls)):
        raise TypeError(f"To store {cls.__qualname__}, give register_type both encode= and decode=.")
    classes.register(cls, classes.Registration(name or classes.name_of(cls), sparse, encode, decode))
    _layout.cache_clear()
    return cls


def encode(value: Any, where: str = "the value") -> Tree:
    return Encoder({}, {}, {}).encode(value, where)


def decode(tree: Tree) -> Any:
    return Decoder().decode(tree)


def shared_prefix(one: Sequence[Any], other: Sequence[Any]) -> int:
    """How many leading items are the very same objects."""
    if all(map(is_, one, other)):
        return min(len(one), len(other))
    return next(compress(count(), map(is_not, one, other)))


class _Layout(NamedTuple):
    """A dataclass's fields."""

    names: tuple[str, ...]
    omitted: tuple[Any, ...]
    """The value at which each is left out."""
    defaults: dict[str, Any]
    factories: dict[str, Callable[[], Any]]
    frozen: bool


@lru_cache(maxsize=1024)
def _layout(cls: Any) -> _Layout:
    sparse = cls in classes.registrations and classes.registrations[cls].sparse
    return _Layout(
        tuple(field.name for field in fields(cls)),
        tuple(field.default if sparse else MISSING for field in fields(cls)),
        {field.name: field.default for field in fields(cls) if field.default is not MISSING},
        {field.name: field.default_factory for field in fields(cls) if field.default_factory is not MISSING},
        cls.__dataclass_params__.frozen,
    )


class _UnstorableError(Exception):
    pass


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


Memo: TypeAlias = dict[int, tuple[Any, FrozenTree]]
"""Immutable objects that were encoded lately, by id."""


class Encoder:
    """`known` holds stored values and `trees` their trees, so that a long history is encoded once."""

    __slots__ = ("_known", "_memo", "_trees", "mutables")

    def __init__(self, known: dict[str, Any], trees: dict[str, Tree], memo: Memo) -> None:
        self._known = known
        self._trees = trees
        self._memo = memo
        self.mutables = 0
        """How many mutable values were met."""

    def encode(self, value: Any, where: str, *names: str) -> Tree:
        """`where` describes the value for an error, with `{!r}` for each of the `names`."""
        try:
            return self._tree(value)
        except RecursionError:
            problem = "it contains itself, or is nested too deeply."
        except _UnstorableError as error:
            name = error.args[0].__qualname__
            problem = (
                f"it holds a {name}. Write plain data, a dataclass or a pydantic "
                f"model, or call treadle.register_type({name}, encode=..., decode=...)."
            )
        raise StorageError(f"Cannot store {where.format(*names) if names else where}: {problem}")

    def _tree(self, value: Any) -> Tree:
        cls = type(value)
        if cls is str:
            if value.isascii() or _is_unicode(value):
                return value
        elif cls is list:
            self.mutables += 1
            return self._items(value)
        elif cls is int:
            if -(2**63) <= value < 2**63:
                return value
        elif cls is dict:
            tree = {}
            for key, item in value.items():
                if type(key) is not str or key == "$" or not (key.isascii() or _is_unicode(key)):
                    break
                tree[key] = self._tree(item)
            else:
                self.mutables += 1
                return tree
        elif remembered := self._memo.get(id(value)):
            return remembered[1]
        elif value is None or cls is bool or (cls is float and isfinite(value)):
            return value
        elif cls in TUPLES:
            return {"$": "tuple", "v": self._items(value)}
        return self._object(cls, value)

    def _items(self, items: Sequence[Any]) -> list[Tree]:
        trees: list[Tree] = []
        if len(items) > 2:
            for key, known in self._known.items():
                if type(known) is list and known and known[0] is items[0]:
                    trees = self._trees[key][: shared_prefix(known, items)]
                    items = items[len(trees) :]
                    break
        for item in items:
            trees.append(self._tree(item))
        return trees

    def _object(self, cls: type, value: Any) -> Tree:
        registration = classes.registrations.get(cls)
        if registration is None:
            if form := FORMS.get((cls.__module__.partition(".")[0], cls.__name__)):
                self.mutables += not form.immutable
                reduced = form.reduce(value)
                return {"$": form.tag, "v": (self._items if type(reduced) is tuple else self._tree)(reduced)}
            if not classes.holds_data(cls):
                raise _UnstorableError(cls)
        mutables = self.mutables
        if registration and registration.encode:
            self.mutables += 1
            parts = self._tree(registration.encode(value))
        else:
            parts = self._fields(cls, value)
        tree = {"$": "object", "class": classes.remember(cls), "v": parts}
        if self.mutables == mutables:
            if len(self._memo) > _MEMO_SIZE:
                self._memo.clear()
            tree = FrozenTree(tree)
            self._memo[id(value)] = value, tree
        return tree

    def _fields(self, cls: Any, value: Any) -> Tree:
        if hasattr(cls, "__dataclass_fields__") and not isinstance(cls, EnumType):
            names, omitted, _, _, frozen = _layout(cls)
            self.mutables += not frozen
            tree = {}
            for name in compress(names, map(is_not, map(getattr, repeat(value), names, omitted), omitted)):
                item = getattr(value, name)
                tree[name] = item if type(item) is str and item.isascii() else self._tree(item)
            for name in getattr(value, "__dict__", ()):
                if name not in names and not isinstance(getattr(cls, name, None), cached_property):
                    tree[name] = self._tree(getattr(value, name))
            return tree
        if isinstance(value, Enum):
            return self._tree(value.value)
        if isinstance(value, tuple):
            return {name: self._tree(item) for name, item in zip(cls._fields, value, strict=True)}
        self.mutables += not cls.model_config.get("frozen")
        present = [name for name in cls.__pydantic_fields__ if name in value.__dict__]
        tree = {"fields": {name: self._tree(value.__dict__[name]) for name in present}}
        if unset := [name for name in present if name not in value.model_fields_set]:
            tree["unset"] = unset
        for part in ("extra", "private"):
            if items := getattr(value, f"__pydantic_{part}__", None):
                tree[part] = self._tree(items)
        return tree


class Decoder:
    """`declared` are a graph's own classes. With `lenient`, an object of an unknown class is a plain dict."""

    def __init__(self, declared: Iterable[type] = (), *, lenient: bool = False) -> None:
        self._declared = declared
        self._lenient = lenient
        self._builders: dict[str, Callable[[Tree], Any]] = {}
        self.mutables = 0

    def decode(self, tree: Tree) -> Any:
        kind = type(tree)
        if kind is list:
            self.mutables += 1
            return [self.decode(item) for item in tree]
        if kind is not dict and kind is not FrozenTree:
            return tree
        tag = tree.get("$")
        if tag is None:
            self.mutables += 1
            return {key: self.decode(item) for key, item in tree.items()}
        try:
            if tag == "object":
                if (name := tree["class"]) not in self._builders:
                    self._builders[name] = self._builder(name)
                return self._builders[name](tree["v"])
            form, reduced = FORMS_BY_TAG[tag], tree["v"]
            self.mutables += not form.immutable
            return form.build([*map(self.decode, reduced)] if type(reduced) is list else self.decode(reduced))
        except StorageError:
            raise
        except Exception as error:
            raise StorageError(
                f"A stored {tree.get('class', tag)} cannot be rebuilt ({error!r}). "
                "If its class has changed, make it accept what was stored."
            ) from error

    def _builder(self, name: str) -> Callable[[Tree], Any]:
        cls: Any = classes.resolve(name, self._declared)
        if cls is None:
            if not self._lenient:
                raise StorageError(
                    f"The thread holds a {name}, and this process has no such class. Name it in the state "
                    f"schema, import its module, or call treadle.register_type(TheClass, name={name!r})."
                )
            return self._unknown
        registration = classes.registrations.get(cls)
        if registration and registration.decode:
            return partial(self._registered, registration.decode)
        if issubclass(cls, Enum):
            return lambda tree: cls(self.decode(tree))
        if hasattr(cls, "__dataclass_fields__"):
            return partial(self._dataclass, cls, _layout(cls))
        if issubclass(cls, tuple):
            return lambda tree: cls(**{name: self.decode(item) for name, item in tree.items()})
        return partial(self._model, cls)

    def _unknown(self, tree: Tree) -> Any:
        self.mutables += 1
        is_model = (
            type(tree) is dict and "fields" in tree and {*tree} <= {"fields", "unset", "extra", "private"}
        )
        return self.decode(tree["fields"] if is_model else tree)

    def _registered(self, build: Callable[[Any], Any], tree: Tree) -> Any:
        self.mutables += 1
        return build(self.decode(tree))

    def _dataclass(self, cls: type, layout: _Layout, tree: Tree) -> Any:
        names, _, defaults, factories, frozen = layout
        self.mutables += not frozen
        value: Any = object.__new__(cls)
        for name, default in defaults.items():
            if name not in tree:
                _set(value, name, default)
        for name, item in tree.items():
            if name in names or hasattr(value, "__dict__"):
                _set(value, name, item if type(item) is str else self.decode(item))
        for name in factories:
            if name not in tree:
                _set(value, name, factories[name]())
        return value

    def _model(self, cls: Any, tree: Tree) -> Any:
        self.mutables += not cls.model_config.get("frozen")
        stored = {name: self.decode(item) for name, item in tree["fields"].items()}
        extra = self.decode(tree["extra"]) if "extra" in tree else {}
        fields_set = {*stored, *extra} - {*tree.get("unset", ())}
        values: dict[str, Any] = {}
        for name, field in cls.__pydantic_fields__.items():
            if name in stored:
                values[name] = stored[name]
            elif not field.is_required():
                values[name] = field.get_default(call_default_factory=True, validated_data=values)
        private = self.decode(tree["private"]) if "private" in tree else {}
        value = cls.__new__(cls)
        # As unpickling does. `model_construct` would run hooks again, and take some names for aliases.
        value.__setstate__(
            {
                "__dict__": values,
                "__pydantic_fields_set__": fields_set,
                "__pydantic_extra__": extra if cls.model_config.get("extra") == "allow" else None,
                "__pydantic_private__": private if cls.__private_attributes__ else None,
            }
        )
        return value
