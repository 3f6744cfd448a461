"""An agent's state, input and output, put together from its own schema and those of its middleware."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, NotRequired, Required, get_args, get_origin, get_type_hints

from typing_extensions import TypedDict

from treadle.graph import EphemeralValue, Reducer, UntrackedValue
from treadle.langchain.channels import DeltaChannel
from treadle.langchain.messages import as_langchain_messages
from treadle.langchain.middleware.base import AgentState, OmitFromSchema
from treadle.langchain.reducer import add_messages

Screen = Callable[[list[Any]], list[Any]]

_FOREIGN_MARKS = {
    "_add_messages": add_messages,
    "add_messages": add_messages,
    "EphemeralValue": EphemeralValue,
    "UntrackedValue": UntrackedValue,
}
"""What stands for each of LangGraph's marks in the schema of a middleware that was not ported."""


class Schemas(NamedTuple):
    state: Any
    input: Any
    output: Any


class _Key(NamedTuple):
    hint: Any
    omitted: OmitFromSchema


def merge_schemas(schemas: Sequence[Any], answers: Sequence[Any], screens: Sequence[Screen]) -> Schemas:
    """Of two that have a key, the later counts. `answers` are the classes of the structured response."""
    inherited = _keys(AgentState)
    keys = dict(inherited)
    for schema in schemas:
        # Every schema repeats AgentState's keys, which must not undo another's change to one of them.
        keys |= {name: key for name, key in _keys(schema).items() if key != inherited.get(name)}
    if screens:
        keys["messages"] = keys["messages"]._replace(hint=_screened(keys["messages"].hint, screens))
    # A saver rebuilds the classes that a schema names, wherever they were defined.
    answer: Any = Any
    for place, cls in enumerate(answers):
        answer = answer | cls if place else cls | None
    keys["structured_response"] = keys["structured_response"]._replace(hint=answer)
    return Schemas(
        _schema("StateSchema", keys),
        _schema("InputSchema", {name: key for name, key in keys.items() if not key.omitted.input}),
        _schema("OutputSchema", {name: key for name, key in keys.items() if not key.omitted.output}),
    )


class _Screened(Reducer):
    """The messages' reducer, behind functions that see each write before anything is stored or streamed."""

    def __init__(self, inner: Any, screens: Sequence[Screen]) -> None:
        self._inner, self._screens = inner, screens
        self.pure, self.idempotent = getattr(inner, "pure", False), getattr(inner, "idempotent", False)

    def __call__(self, current: Any, write: Any, /) -> Any:
        return self._inner(current, write)

    def first(self, write: Any) -> Any:
        return self([], write)

    def prepare(self, write: Any) -> Any:
        messages = as_langchain_messages(add_messages.prepare(write))
        for screen in self._screens:
            messages = screen(messages)
        return messages

    def adapt(self, current: Any, writes: list[Any]) -> list[Any]:
        return add_messages.adapt(current, writes)


def _screened(hint: Any, screens: Sequence[Screen]) -> Any:
    bare, *marks = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    reducer = next(filter(callable, reversed(marks)), lambda current, write: write)
    return Annotated[bare, _Screened(reducer, screens)]


def _keys(schema: Any) -> dict[str, _Key]:
    return {name: _key(hint) for name, hint in get_type_hints(schema, include_extras=True).items()}


def _key(hint: Any) -> _Key:
    marks: list[Any] = []
    while get_origin(hint) in (Annotated, Required, NotRequired):
        hint, *more = get_args(hint)
        marks = [*more, *marks]
    omissions = [mark for mark in marks if type(mark).__name__ == OmitFromSchema.__name__]
    omitted = OmitFromSchema(any(m.input for m in omissions), any(m.output for m in omissions))
    others = [_as_own(mark) for mark in marks if type(mark).__name__ != OmitFromSchema.__name__]
    return _Key(Annotated[(hint, *others)] if others else hint, omitted)


def _as_own(mark: Any) -> Any:
    if type(mark).__name__ == DeltaChannel.__name__:
        return DeltaChannel(mark.reducer)
    is_foreign = getattr(mark, "__module__", "").startswith("langgraph.")
    return _FOREIGN_MARKS.get(getattr(mark, "__name__", ""), mark) if is_foreign else mark


def _schema(name: str, keys: dict[str, _Key]) -> Any:
    hints = {key: Required[each.hint] if key == "messages" else each.hint for key, each in keys.items()}
    return TypedDict(name, hints, total=False)  # type: ignore[operator]
