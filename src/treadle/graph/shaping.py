"""The options that change only the shape of what a call gives: `version`, `output_keys` and `print_mode`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle.engine.interface.config import one_of
from treadle.engine.interface.control import INTERRUPT
from treadle.engine.interface.observer import Chunk
from treadle.engine.program.nodes import Program
from treadle.engine.program.state import WHOLE, View
from treadle.errors import ConfigError, did_you_mean
from treadle.flows import Flow
from treadle.graph.running import ChunkReader, GraphOutput, Modes, RunHandle


class Shape:
    def __init__(self, program: Program, options: dict[str, Any], subgraphs: bool) -> None:
        """It takes its own options out of `options`, and puts in what they stand for."""
        self._program = program
        self.is_v2 = one_of("version", options.pop("version", "v1"), ("v1", "v2")) == "v2"
        self._keys: str | Sequence[str] | None = options.pop("output_keys", None)
        self._names = [self._keys] if isinstance(self._keys, str) else [*(self._keys or ())]
        for key in self._names:
            if key not in program.channels.keys:
                hint = did_you_mean(key, program.channels.keys)
                raise ConfigError(f"output_keys names {key!r}, which is not a key of the state. {hint}")
        if options.pop("checkpoint_during", None) is False:
            options.setdefault("durability", "exit")
        modes: Any = options.pop("print_mode", ())
        if modes:
            modes = [modes] if isinstance(modes, str) else modes
            printer = ChunkReader(_print, modes, subgraphs)
            options["observers"] = [*options.get("observers", ()), printer]

    def reader(self, put: Callable[[Any], object], modes: Modes, subgraphs: bool) -> ChunkReader:
        return _ShapedReader(self, put, modes, subgraphs)

    def result(self, handle: RunHandle) -> Flow[Any]:
        """What `invoke` gives."""
        view = self._program.output
        if self._keys is not None:
            handle.output = view = View(None, "dict", tuple(self._names))
        output = yield from handle.flow()
        interrupts = tuple(output.pop(INTERRUPT, ())) if type(output) is dict else ()
        if isinstance(self._keys, str):
            output = {} if interrupts else output.get(self._keys)
        if self.is_v2:
            return GraphOutput(_as_object(view, output), interrupts)
        return {**output, INTERRUPT: [*interrupts]} if interrupts else output

    def selected(self, chunk: Chunk) -> Any:
        """The chunk's data, with only the `output_keys`."""
        data = chunk.data
        if self._keys is None or chunk.namespace or chunk.mode not in ("values", "updates"):
            return data
        if chunk.mode == "updates":
            marks = (INTERRUPT, "__metadata__")
            return {node: update if node in marks else self._written(update) for node, update in data.items()}
        if INTERRUPT in data:
            return {**({} if isinstance(self._keys, str) else self._picked(data)), INTERRUPT: data[INTERRUPT]}
        return self._picked(data)

    def part(self, chunk: Chunk) -> dict[str, Any]:
        """A chunk of version 2."""
        part = {"type": chunk.mode, "ns": chunk.namespace, "data": chunk.data}
        if chunk.mode == "values":
            part["interrupts"] = chunk.data.pop(INTERRUPT, ()) if type(chunk.data) is dict else ()
            if not chunk.namespace and self._keys is None:
                part["data"] = _as_object(self._program.state, chunk.data)
        return part

    def _written(self, update: Any) -> Any:
        if isinstance(update, list):
            return [*map(self._written, update)]
        has_any = isinstance(update, dict) and not update.keys().isdisjoint(self._names)
        return self._picked(update) if has_any else None

    def _picked(self, values: Mapping[str, Any]) -> Any:
        if isinstance(self._keys, str):
            return values.get(self._keys)
        return {key: values[key] for key in self._names if key in values}


class _ShapedReader(ChunkReader):
    def __init__(self, shape: Shape, put: Callable[[Any], object], modes: Modes, subgraphs: bool) -> None:
        super().__init__(put, modes, subgraphs)
        self._shape = shape

    def on_chunk(self, chunk: Chunk) -> None:
        chunk = chunk._replace(data=self._shape.selected(chunk))
        if self._shape.is_v2:
            self._put(self._shape.part(chunk))
        else:
            super().on_chunk(chunk)


def _as_object(view: View, values: Any) -> Any:
    """The values as the schema's class. While one that it requires is missing, they stay a dict."""
    if view.kind not in ("model", "dataclass") or WHOLE in view.keys:
        return values
    try:
        return view.holding(values)
    except (TypeError, ValueError):
        return values


def _print(chunk: tuple[Any, ...]) -> None:
    *namespace, mode, data = chunk
    print(f"[{mode}]{f' [graph={namespace[0]}]' if any(namespace) else ''}", data)
