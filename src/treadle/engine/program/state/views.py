"""What a schema shows of the state: to a node as an object of its own, and to a caller as plain values."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeAlias

from treadle.engine.interface.control import ABSENT
from treadle.engine.program.state.copying import ATOMS
from treadle.engine.program.state.lending import lend_within, lent_fields, plain_copy
from treadle.engine.program.state.validation import Checked, construct

Values: TypeAlias = dict[str, Any]

WHOLE = "__root__"
"""The only key of a state that is one bare value."""


@dataclass(eq=False, repr=False)
class View:
    """The part of the state that a schema names. Nothing that it gives can change the state."""

    schema: Any
    kind: Literal["dict", "model", "dataclass", "whole"]
    keys: tuple[str, ...]
    flat: set[str] = field(default_factory=set)
    """The keys whose reducers keep only immutable items."""
    validated: frozenset[str] = frozenset()
    """The keys of a pydantic schema that are validated when they are written, and so not when read."""

    def pick(self, values: Values) -> Any:
        """The values for a caller."""
        picked = {}
        for key in self.keys:
            if key in values:
                value = values[key]
                is_flat = key in self.flat and type(value) is list
                picked[key] = value.copy() if is_flat else plain_copy(value, keeps=False)
        return picked.get(WHOLE) if self.kind == "whole" else picked

    def build(self, values: Values, reader: object = None) -> Any:
        """The state for a node or a router. It costs what is read of it.

        `reader` is the node or router that it is for. Any other code must see it through `without_loans`.
        """
        picked, nested = {}, {}
        for key in self.keys:
            if key in values:
                value = picked[key] = values[key]
                if type(value) in ATOMS:
                    continue
                if type(value) is list and (not value or key in self.flat):
                    picked[key] = value.copy()
                else:
                    nested[key] = value
        if self.kind == "dict":
            return lend_within(picked, nested) if nested else picked
        if nested:
            picked |= lent_fields(self.schema, nested, None if self.kind == "whole" else reader)
        return self._object(values, picked)

    def holding(self, values: Values) -> Any:
        """The schema's object around values that are a caller's own already."""
        return self._object(values, {key: values[key] for key in self.keys if key in values})

    def _object(self, values: Values, picked: Values) -> Any:
        if self.kind == "whole":
            return picked.get(WHOLE)
        if self.kind == "model":
            if isinstance(values, Checked):
                values.raise_for(self.schema)
            return construct(self.schema, picked, self.validated)
        late = {item.name: picked.pop(item.name, ABSENT) for item in fields(self.schema) if not item.init}
        state = self.schema(**picked)
        for key, value in late.items():
            if value is not ABSENT:
                object.__setattr__(state, key, value)
        return state


def declared_alike(one: View, other: View | None) -> frozenset[str]:
    """The fields for which the other model has the same type and validators."""
    if other is None:
        return frozenset()
    common = other.validated.intersection(one.keys)
    return frozenset(key for key in common if _rules(one.schema, key) == _rules(other.schema, key))


def _rules(model: Any, key: str) -> tuple[Any, ...]:
    field, validators = model.model_fields[key], model.__pydantic_decorators__.field_validators.values()
    own = [
        getattr(each.func, "__func__", each.func) for each in validators if {key, "*"} & {*each.info.fields}
    ]
    return field.annotation, [note for note in field.metadata if not callable(note)], own
