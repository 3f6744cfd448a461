"""@entrypoint: a function that runs as a graph of one node.

The graph's state is the function's last result. Two hidden keys hold the input of the turn that is under
way, and what the last turn saved for `previous`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any, Generic, TypeVar

import treadle
from treadle.engine.interface.control import START, Command
from treadle.engine.interface.task import PREVIOUS, FlowNode, Task
from treadle.engine.program.policies import CachePolicy, InMemoryCache, RetryPolicy
from treadle.engine.program.state import WHOLE, Channels, Update, Values, View, lent, owned
from treadle.engine.program.state.channels import Writes
from treadle.errors import GraphDefinitionError
from treadle.flows import Flow
from treadle.graph import functions
from treadle.graph.builder import StateGraph
from treadle.graph.compiled import CompiledGraph
from treadle.graph.schemas import classes_in
from treadle.storage.log.baseline import Grown
from treadle.storage.saver import Saver

R = TypeVar("R")
S = TypeVar("S")

_INPUT = "__input__"


class entrypoint:
    """Makes a graph of a function that takes one input, and any of `previous` and what a node may take."""

    @dataclass(frozen=True)
    class final(Generic[R, S]):
        """Return `value` to the caller, and keep `save` as the next turn's `previous`."""

        value: R
        save: S

    def __init__(
        self,
        checkpointer: Saver | bool | None = None,
        store: "treadle.BaseStore | None" = None,
        cache: InMemoryCache | None = None,
        context_schema: Any = None,
        cache_policy: CachePolicy | None = None,
        retry_policy: RetryPolicy | Sequence[RetryPolicy] | None = None,
        timeout: float | timedelta | None = None,
    ) -> None:
        if callable(checkpointer):
            raise GraphDefinitionError("Write @entrypoint() with its brackets.")
        self._context_schema = context_schema
        self._storage: dict[str, Any] = {"checkpointer": checkpointer, "store": store, "cache": cache}
        self._policies: dict[str, Any] = {
            "cache_policy": cache_policy,
            "retry_policy": retry_policy,
            "timeout": timeout,
        }

    def __call__(self, fn: Callable[..., Any]) -> CompiledGraph:
        node = _FunctionNode(fn)
        name = getattr(fn, "__name__", type(fn).__name__)
        builder = StateGraph(object, self._context_schema).add_node(name, node, **self._policies)
        program = builder.add_edge(START, name).compile(name=name, **self._storage)._program
        takes, gives = functions.ends_of(fn)
        saves = functions.hint_of(fn, "previous")
        if getattr(gives, "__origin__", gives) is entrypoint.final:
            gives, saves = getattr(gives, "__args__", (Any, saves))
        program.nodes[name].view = given = _InputView(takes, "whole", (WHOLE,))
        return CompiledGraph(
            replace(
                program,
                channels=_FunctionChannels(dict.fromkeys((WHOLE, _INPUT, PREVIOUS))),
                input=given,
                output=_OutputView(gives, "whole", (WHOLE,)),
                classes=classes_in([takes, gives, saves]),
                is_function=True,
            )
        )


class _FunctionNode(FlowNode):
    def __init__(self, fn: Callable[..., Any]) -> None:
        self._wants_previous = "previous" in functions.extras_of(fn)
        ready = partial(fn, previous=None) if self._wants_previous else fn
        self._function = functions.read_function(ready, "An @entrypoint")
        if functions.is_generator(fn):
            raise GraphDefinitionError("An @entrypoint cannot yield. Send chunks with get_stream_writer().")

    def flow(self, state: Any, task: Task) -> Flow[Any]:
        function = self._function
        if self._wants_previous:
            function = replace(function, fn=partial(function.fn, previous=task.runtime.previous))
        result = yield task.effect(function, state)
        # Wrapped like this, None and a Command are results like any other.
        return Command(update=result if isinstance(result, entrypoint.final) else _Result(result))


@dataclass(frozen=True)
class _Result:
    value: Any


class _FunctionChannels(Channels):
    def as_update(self, written: Any, writer: str) -> Update:
        if writer == START:
            return {_INPUT: owned(written)}
        if isinstance(written, entrypoint.final):
            return {WHOLE: owned(written.value), PREVIOUS: owned(written.save)}
        return dict.fromkeys((WHOLE, PREVIOUS), owned(written.value if type(written) is _Result else written))

    def _reduced(self, values: Values, writes: Writes, grown: Grown | None = None) -> Values:
        # There are no reducers, and a value that looks like an Overwrite is only a value.
        for _, updates in writes:
            for update in updates:
                values = dict(update) if WHOLE in update else values | update
        return values


class _InputView(View):
    def build(self, values: Values, reader: object = None) -> Any:
        return lent(values.get(_INPUT))


class _OutputView(View):
    def pick(self, values: Values) -> Any:
        """A turn that has paused has no result yet."""
        return None if _INPUT in values else super().pick(values)
