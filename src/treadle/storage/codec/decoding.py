"""Trees back to the values that they stand for. `trees` says what a tree is."""

from collections.abc import Callable, Container, Iterable
from enum import Enum
from functools import partial
from typing import Any

from treadle.errors import StorageError
from treadle.storage.codec import classes, models
from treadle.storage.codec.standard_types import FORMS_BY_TAG
from treadle.storage.codec.trees import LONG, FrozenTree, Tree


def decode(tree: Tree) -> Any:
    return Decoder().decode(tree)


class Decoder:
    """`declared` are a graph's own classes. With `lenient`, an object of an unknown class is a plain dict.

    `keys` are the keys of the graph's state. What was stored under any other may have lost its class.
    """

    def __init__(
        self, declared: Iterable[type] = (), keys: Container[str] | None = None, *, lenient: bool = False
    ) -> None:
        self.declared = frozenset(declared)
        self._keys = keys
        self._lenient = lenient
        self._builders: dict[str, Callable[[Tree], Any]] = {}
        self._long: dict[int, tuple[Tree, Any]] = {}
        self._shares = False
        self.classes: set[type] = set()
        """The classes that it has built. `object` stands for one that was not found."""

    def state_value(self, key: str, tree: Tree) -> Any:
        """A key's value, or a write to it. A key that has left the schema never makes a thread unusable."""
        try:
            return self.decode(tree)
        except StorageError:
            if self._keys is None or key in self._keys:
                raise
        self.classes.add(object)
        return _as_plain_data(tree)

    def update(self, tree: Tree) -> Any:
        """Values by state key, as in a write or an input."""
        if type(tree) is not dict or "$" in tree:
            return self.decode(tree)
        return {key: self.state_value(key, item) for key, item in tree.items()}

    def argument(self, tree: Tree) -> Any:
        """A job's argument, or routes that hold some, for the engine to keep. They share their long parts."""
        self._shares = True
        try:
            return self.update(tree)
        finally:
            self._shares = False

    def decode(self, tree: Tree) -> Any:
        kind = type(tree)
        if kind is not list and kind is not dict and kind is not FrozenTree:
            return tree
        if self._shares and len(tree) >= LONG:
            if id(tree) not in self._long:
                self._long[id(tree)] = tree, self._fields(tree) if kind is dict else [*map(self.decode, tree)]
            return self._long[id(tree)][1]
        if kind is list:
            return [
                self._tagged(each) if type(each) is dict and "$" in each else self.decode(each)
                for each in tree
            ]
        return self._tagged(tree) if "$" in tree else self._fields(tree)

    def _fields(self, tree: dict[str, Tree]) -> dict[str, Any]:
        return {key: item if type(item) is str else self.decode(item) for key, item in tree.items()}

    def _tagged(self, tree: dict[str, Tree]) -> Any:
        tag = tree["$"]
        try:
            if tag == "object":
                if (name := tree["class"]) not in self._builders:
                    self._builders[name] = self._builder(name)
                return self._builders[name](tree["v"])
            return FORMS_BY_TAG[tag].build(self.decode(tree["v"]))
        except StorageError:
            raise
        except Exception as error:
            raise StorageError(
                f"A stored {tree.get('class', tag)} cannot be rebuilt ({error!r}). "
                "If its class has changed, make it accept what was stored."
            ) from error

    def _builder(self, name: str) -> Callable[[Tree], Any]:
        among = classes.candidates(name, self.declared)
        if len(among) > 1:
            return lambda tree: self._builder_of(classes.best_fit(among, models.fields_in(tree)))(tree)
        if among:
            return self._builder_of(among[0])
        if not self._lenient:
            raise StorageError(
                f"The thread holds a {name}, and this process has no such class. Name it in the state "
                f"schema, import its module, or call treadle.register_type(TheClass, name={name!r})."
            )
        self.classes.add(object)
        return lambda tree: self.decode(tree["fields"] if models.is_model_tree(tree) else tree)

    def _builder_of(self, cls: Any) -> Callable[[Tree], Any]:
        self.classes.add(cls)
        registration = classes.registrations.get(cls)
        if registration and (build := registration.decode):
            return lambda tree: build(self.decode(tree))
        if issubclass(cls, Enum):
            return lambda tree: cls(self.decode(tree))
        if classes.is_pydantic(cls):
            return partial(self._model, cls)
        if issubclass(cls, tuple):
            return lambda tree: models.build_named_tuple(cls, self._own_fields(cls, tree))
        layout = models.layout_of(cls)
        if hasattr(cls, "__pydantic_fields__"):
            return lambda tree: models.build_dataclass(
                cls, layout, models.by_name(cls, self._own_fields(cls, tree), layout.names)
            )
        return self._dataclass_builder(cls, layout)

    def _dataclass_builder(self, cls: type, layout: models.Layout) -> Callable[[Tree], Any]:
        def build(tree: Tree) -> Any:
            return models.build_dataclass(cls, layout, self._own_fields(cls, tree))

        def build_lean(tree: Tree) -> Any:
            """A plain message, of which a load may build thousands, needs only its texts put in place."""
            for name in tree:
                if type(tree[name]) is not str or name not in names:
                    return build(tree)
            value: Any = new(cls)
            own = value.__dict__
            own |= tree
            return value

        names, new = frozenset(layout.names), object.__new__
        return build_lean if layout.is_lean else build

    def _own_fields(self, cls: type, tree: Tree) -> dict[str, Any]:
        """The class may have been a pydantic model when the object was stored."""
        was_model = "fields" in tree and "fields" not in classes.shape_of(cls)
        return self._fields(models.fields_in(tree) if was_model else tree)

    def _model(self, cls: Any, tree: Tree) -> Any:
        if not models.is_model_tree(tree):  # The class was a dataclass or a named tuple.
            tree = {"fields": tree}
        stored = self._fields(tree["fields"])
        if "extra" in tree:
            stored = self.decode(tree["extra"]) | stored
        private = self.decode(tree["private"]) if "private" in tree else {}
        return models.build_model(cls, stored, tree.get("unset", ()), private)


def _as_plain_data(tree: Tree) -> Any:
    """Objects become dicts of their fields, whether or not their classes can still be found."""
    if type(tree) is list:
        return [*map(_as_plain_data, tree)]
    if not isinstance(tree, dict):
        return tree
    if "$" not in tree:
        return {key: _as_plain_data(item) for key, item in tree.items()}
    try:
        return Decoder(lenient=True).decode(tree)
    except StorageError:
        return _as_plain_data(models.fields_in(tree["v"]) or tree["v"])
