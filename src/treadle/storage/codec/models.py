"""Rebuilding objects from their stored fields, though their classes may have changed since.

No constructor or validator runs, as what was stored has been through them once.
"""

from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields, is_dataclass
from enum import Enum
from functools import lru_cache, partial
from typing import Any

from treadle.storage.codec import classes

MODEL_PARTS = frozenset({"fields", "unset", "extra", "private"})
ON_LOAD = "treadle.on_load"
"""In a dataclass field's metadata: a function that gives its stored value the type that the class wants."""

_set = object.__setattr__


@dataclass(eq=False, repr=False, slots=True)
class Layout:
    """A dataclass's fields."""

    names: tuple[str, ...]
    omitted: dict[str, Any]
    """Each name, with the value at which that field is left out."""
    defaults: dict[str, Any]
    factories: dict[str, Callable[[], Any]]
    on_load: dict[str, Callable[[Any], Any]]
    frozen: bool
    is_lean: bool
    """An instance's `__dict__` need hold only the fields that are stored, as its class has the defaults."""


@classes.cached
@lru_cache(maxsize=1024)
def layout_of(cls: Any) -> Layout:
    sparse = cls in classes.registrations and classes.registrations[cls].sparse
    defaults = {field.name: field.default for field in fields(cls) if field.default is not MISSING}
    factories = {
        each.name: each.default_factory for each in fields(cls) if each.default_factory is not MISSING
    }
    for name, field in getattr(cls, "__pydantic_fields__", {}).items():  # Its defaults may be `Field`s.
        defaults.pop(name, None)
        if not field.is_required():
            factories[name] = partial(field.get_default, call_default_factory=True, validated_data={})
    has_defaults = all(getattr(cls, each.name, MISSING) is each.default for each in fields(cls))
    return Layout(
        tuple(field.name for field in fields(cls)),
        {field.name: field.default if sparse else MISSING for field in fields(cls)},
        defaults,
        factories,
        {field.name: field.metadata[ON_LOAD] for field in fields(cls) if ON_LOAD in field.metadata},
        cls.__dataclass_params__.frozen,
        sparse and has_defaults and not factories and bool(cls.__dictoffset__),
    )


@classes.cached
@lru_cache(maxsize=1024)
def dataclass_layout(cls: type) -> Layout | None:
    """None for any other kind of class, and for an enum whose members are dataclasses."""
    return layout_of(cls) if is_dataclass(cls) and not issubclass(cls, Enum) else None


def is_model_tree(tree: Any) -> bool:
    return isinstance(tree, dict) and type(tree.get("fields")) is dict and tree.keys() <= MODEL_PARTS


def fields_in(tree: Any) -> dict[str, Any]:
    """The stored fields of an object of any kind."""
    if is_model_tree(tree):
        return {**tree["fields"], **tree.get("extra", {})}
    return tree if isinstance(tree, dict) else {}


@lru_cache(maxsize=1024)
def _aliases(cls: Any) -> tuple[tuple[str, tuple[Any, ...]], ...]:
    """Each field with a path under which pydantic also accepts it. A plain alias is a path of one."""
    found = []
    for name, field in getattr(cls, "__pydantic_fields__", {}).items():
        alias = field.validation_alias or field.alias
        for choice in getattr(alias, "choices", [alias] if alias else []):
            found.append((name, tuple(getattr(choice, "path", [choice]))))
    return tuple(found)


def by_name(cls: Any, values: dict[str, Any], taken: Container[str]) -> dict[str, Any]:
    """The values, with those under a field's alias moved to its name. A `taken` key is nobody's alias."""
    aliases = [(name, path) for name, path in _aliases(cls) if path[0] in values and path[0] not in taken]
    if not aliases:
        return values
    used = {path[0] for _, path in aliases}
    named = {key: value for key, value in values.items() if key not in used}
    for name, path in aliases:
        with suppress(LookupError, TypeError):
            found: Any = values
            for step in path:
                found = found[step]
            named.setdefault(name, found)
    return named


def build_dataclass(cls: type, layout: Layout, stored: dict[str, Any]) -> Any:
    names, factories, on_load = layout.names, layout.factories, layout.on_load
    value: Any = object.__new__(cls)
    for name, default in () if layout.is_lean else layout.defaults.items():
        if name not in stored:
            _set(value, name, default)
    for name, item in stored.items():
        if name in names:
            _set(value, name, on_load[name](item) if name in on_load else item)
        elif hasattr(value, "__dict__") and not hasattr(getattr(cls, name, None), "__get__"):
            _set(value, name, item)  # A field that has become a property or a method is left behind.
    for name in factories:
        if name not in stored:
            _set(value, name, factories[name]())
    return value


def build_named_tuple(cls: Any, stored: dict[str, Any]) -> Any:
    return cls(**{name: item for name, item in stored.items() if name in cls._fields})


def build_model(cls: Any, stored: dict[str, Any], unset: Iterable[str], private: dict[str, Any]) -> Any:
    """A field that has left the class is kept only if the class allows extras."""
    known = cls.__pydantic_fields__
    extra = None
    if not stored.keys() <= known.keys():
        stored = by_name(cls, stored, known)
        extra = {name: item for name, item in stored.items() if name not in known}
    if cls.model_config.get("extra") != "allow" and extra:
        stored, extra = {name: item for name, item in stored.items() if name in known}, None
    return assemble(cls, stored, {*stored}.difference(unset), extra, private)


def assemble(
    cls: Any,
    given: Mapping[str, Any],
    fields_set: set[str],
    extra: dict[str, Any] | None = None,
    private: dict[str, Any] | None = None,
) -> Any:
    """A pydantic model with these values, and defaults for the rest."""
    values: dict[str, Any] = {}
    for name, field in cls.__pydantic_fields__.items():
        if name in given:
            values[name] = given[name]
        elif not field.is_required():
            values[name] = field.get_default(call_default_factory=True, validated_data=values)
    model = cls.__new__(cls)
    # As unpickling does. `model_construct` would run hooks again, and take some names for aliases.
    model.__setstate__(
        {
            "__dict__": values,
            "__pydantic_fields_set__": fields_set,
            "__pydantic_extra__": (extra or {}) if cls.model_config.get("extra") == "allow" else None,
            "__pydantic_private__": _private(cls, private or {}, values)
            if cls.__private_attributes__
            else None,
        }
    )
    return model


def _private(cls: Any, stored: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    from pydantic_core import PydanticUndefined

    private = {}
    for name, attribute in cls.__private_attributes__.items():
        if name in stored:
            private[name] = stored[name]
        elif (factory := attribute.default_factory) is not None:
            takes_data = getattr(attribute, "default_factory_takes_validated_data", False)
            private[name] = factory(values | private) if takes_data else factory()
        elif attribute.default is not PydanticUndefined:
            private[name] = attribute.get_default()
    return private
