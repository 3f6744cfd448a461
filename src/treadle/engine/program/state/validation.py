"""A pydantic state is validated when it is written, and holds what its validators returned.

A validator need not be idempotent, and may not even accept its own result. So each value passes through
its field's validators once: reading builds the model without them, and a write validates only what is new.
Pydantic has no way to validate some fields of a model, so the work is done by a subclass whose outermost
field validator lets the others through.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from operator import is_
from typing import Any, NamedTuple, get_origin

from treadle.engine.program.state.copying import ATOMS, isolated, owned
from treadle.engine.program.state.lending import plain_copy
from treadle.storage.codec.models import assemble
from treadle.storage.codec.trees import shared_prefix

Validate = Callable[[Any], Any]


class Checked(dict[str, Any]):
    """A state that has been validated, with what was found wrong."""

    problems: dict[type, Exception]
    """By schema. Keys that are missing count, though a state may lack them until a node needs them."""
    refused: Collection[str] = ()
    """The keys whose values did not fit."""
    is_input = False
    misfit: Exception | None = None
    """Why the state's own schema refuses an input that has another schema."""

    def raise_for(self, schema: type) -> None:
        """Raise pydantic's own error if some field does not fit, or if the input was refused."""
        if schema in self.problems and (self.refused or self.is_input):
            raise self.problems[schema]
        if self.misfit is not None:
            raise self.misfit


class _Pass(NamedTuple):
    """One validation of a state."""

    schema: Any
    given: dict[str, Any]
    """What the model is given. A value that differs from these came from one of its own validators."""
    fresh: dict[str, Any]
    """The values to validate, as the engine holds them."""
    before: dict[str, Any]
    results: dict[str, Any]
    """What the fields' validators returned, for the engine to keep."""
    copy: Callable[[Any], Any] = plain_copy
    """How one of the engine's values is given to the model."""

    def field(self, key: str, value: Any, validate: Validate) -> Any:
        if key not in self.given or value is not self.given[key]:
            self.results[key] = owned(validate(isolated(value)))
        elif key in self.fresh:
            itemwise = key in _itemwise(self.schema)
            self.results[key] = _validated(self.fresh[key], self.before.get(key), validate, itemwise)
        else:
            return value
        return self.copy(self.results[key])

    def run(self) -> Any:
        token = _present.set(self)
        try:
            return _selective(self.schema).model_validate(self.given.copy(), by_name=True, by_alias=False)
        finally:
            _present.reset(token)


_present: ContextVar[_Pass] = ContextVar("validation")


@lru_cache(maxsize=256)
def _selective(schema: Any) -> Any:
    from pydantic import field_validator

    def only_what_is_new(value: Any, validate: Validate, info: Any) -> Any:
        present = _present.get(None)
        return validate(value) if present is None else present.field(info.field_name, value, validate)

    body = {
        "__module__": __name__,
        "only_what_is_new": field_validator("*", mode="wrap")(staticmethod(only_what_is_new)),
    }
    return type(schema)(schema.__name__, (schema,), body)


@lru_cache(maxsize=256)
def _itemwise(schema: Any) -> frozenset[str]:
    """The list and dict fields with no rule about the whole, whose new items can be validated alone."""
    ruled = {
        key for each in schema.__pydantic_decorators__.field_validators.values() for key in each.info.fields
    }
    ruled |= {key for each in schema.__pydantic_decorators__.validators.values() for key in each.info.fields}
    return frozenset(
        key
        for key, field in schema.model_fields.items()
        if ruled.isdisjoint((key, "*"))
        and all(map(callable, field.metadata))
        and (get_origin(field.annotation) or field.annotation) in (list, dict)
    )


@lru_cache(maxsize=256)
def _has_onlookers(schema: Any) -> bool:
    """Whether any code of the model's may see the fields that are not being validated."""
    own = schema.__pydantic_decorators__
    if own.model_validators or own.root_validators or schema.__pydantic_post_init__:
        return True
    parts, seen = [schema.__pydantic_core_schema__], set[int]()
    if schema.__pydantic_custom_init__ or type(parts[0]) is not dict:  # The second is not yet complete.
        return True
    for part in parts:
        if type(part) is dict and (part.get("type") == "with-info" or part.get("default_factory_takes_data")):
            return True
        inner = part.values() if type(part) is dict else part
        parts += [each for each in inner if type(each) in (dict, list, tuple) and id(each) not in seen]
        seen.update(map(id, inner))
    return False


def _validated(new: Any, old: Any, validate: Validate, itemwise: bool) -> Any:
    """Validate a key's value, leaving alone what it still holds of the value before."""
    if type(new) is type(old) is list and old:
        return _validated_list(new, old, validate, itemwise)
    if type(new) is type(old) is dict and old:
        return _validated_dict(new, old, validate, itemwise)
    return owned(validate(isolated(new)))


def _validated_list(new: list[Any], old: list[Any], validate: Validate, itemwise: bool) -> Any:
    kept = shared_prefix(old, new)
    while kept < min(len(old), len(new)) and is_same(old[kept], new[kept]):
        kept += 1
    if itemwise:
        with suppress(ValueError):  # Validating all of it gives the error the right index.
            return old[:kept] + owned(validate(isolated(new[kept:])))
    result = owned(validate(isolated(new)))
    if type(result) is list and len(result) == len(new) and _keeps(result[:kept], old[:kept], old, validate):
        return old[:kept] + result[kept:]
    return result


def _validated_dict(new: dict[Any, Any], old: dict[Any, Any], validate: Validate, itemwise: bool) -> Any:
    kept = {key: old[key] for key, item in new.items() if key in old and is_same(item, old[key])}
    if itemwise:
        added = owned(validate(isolated({key: item for key, item in new.items() if key not in kept})))
        return {key: None for key in new if key in kept or key in added} | kept | added
    result = owned(validate(isolated(new)))
    if type(result) is dict and result.keys() == new.keys():
        return result | kept if _keeps({key: result[key] for key in kept}, kept, old, validate) else result
    return result


def _keeps(validated: Any, kept: Any, old: Any, validate: Validate) -> bool:
    """Whether old items stay as they were: the validator left them so, or it changes them every time.

    One that sorts or scales may rightly change them because of the new items.
    """
    if is_same(validated, kept):
        return True
    try:
        return not is_same(validate(isolated(old)), old)
    except ValueError:
        return False


def is_same(one: Any, other: Any) -> bool:
    """More than equal, as 1 equals True and a dict equals itself in another order."""
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) is dict:
        return is_same([*one], [*other]) and is_same([*one.values()], [*other.values()])
    if type(one) is list:
        return len(one) == len(other) and (all(map(is_, one, other)) or all(map(is_same, one, other)))
    try:
        return bool(one == other) and (type(one) is str or repr(one) == repr(other))
    except (TypeError, ValueError):  # An array cannot say.
        return False


def settle(
    schema: Any, kept: frozenset[str], before: dict[str, Any], after: Checked, written: Collection[str]
) -> None:
    """Validate the written keys. `after` gets the results of those that are `kept`, and what is wrong."""
    copy: Callable[[Any], Any] = plain_copy if _has_onlookers(schema) else lambda value: value
    given = {key: copy(after[key]) for key in schema.model_fields if key in after}
    fresh = {key: after[key] for key in given if key in written or key not in kept}
    work = _Pass(schema, given, fresh, {key: before[key] for key in kept if key in before}, {}, copy)
    model = None
    try:
        model = work.run()
    except (KeyError, ValueError) as error:
        after.problems[schema] = error
        places = [problem["loc"] for problem in getattr(error, "errors", list)()]
        after.refused = [*after.refused, *(place[0] for place in places if place and place[0] in given)]
    after.update({key: value for key, value in work.results.items() if key in kept and key in given})
    if model is not None and (
        schema.__pydantic_decorators__.model_validators or schema.__pydantic_post_init__
    ):
        for key in filter(kept.intersection(model.model_fields_set).__contains__, schema.model_fields):
            value = owned(model.__dict__[key])
            if key not in after or not is_same(value, after[key]):
                after[key] = value


@lru_cache(maxsize=256)
def _needed(schema: Any) -> frozenset[str]:
    """The fields that have no default, or one that must be validated."""
    checks_all = schema.model_config.get("validate_default")
    fields = schema.model_fields.items()
    return frozenset(
        key for key, field in fields if field.is_required() or field.validate_default or checks_all
    )


def construct(schema: Any, picked: dict[str, Any], validated: frozenset[str]) -> Any:
    """The model for a node, from values that are its own. Only keys outside `validated` are validated."""
    if validated and _needed(schema) <= picked.keys() <= validated and not schema.__private_attributes__:
        return assemble(schema, picked, set(picked))
    held = {key: value if type(value) in ATOMS else owned(value) for key, value in picked.items()}
    if not validated:
        return schema.model_validate(isolated(held), by_name=True)
    # Validators may set private attributes, and pydantic has the best words for a key that is missing.
    fresh = {key: value for key, value in held.items() if key not in validated}
    model = _Pass(schema, {key: plain_copy(value) for key, value in held.items()}, fresh, {}, {}).run()
    values = model.__dict__ | {key: picked[key] for key in validated & picked.keys()}
    return assemble(schema, values, model.model_fields_set, private=model.__pydantic_private__)
