"""JSON schemas and validators from Python functions and types. This loads pydantic: import it late."""

import inspect
import json
import sys
import typing
from collections.abc import Callable, Iterable, Mapping
from functools import partial, reduce
from operator import or_
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import docstring_parser
import typing_extensions
from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from treadle.adapters import adapted
from treadle.errors import ConfigError
from treadle.graph import CompiledGraph, Config, GraphTool
from treadle.messages.frozen import frozen
from treadle.messages.parts import INVALID_JSON
from treadle.messages.repair import legal_name
from treadle.models.json_schema import checker
from treadle.models.request import OutputFormat, ToolSpec, distinct_name, provider_tool
from treadle.signatures import annotations_of, signature


class ArgumentsError(ValueError):
    """What a model wrote does not fit the schema. The text is meant for the model."""


class FunctionSchema:
    """A function's `spec` for models, and the check of the arguments that they send."""

    def __init__(self, fn: Callable[..., Any], name: str | None = None, description: str | None = None):
        source, name, doc = _underlying(fn), name or _name_of(fn), _docstring(fn)
        notes = {entry.arg_name: entry.description for entry in doc.params}
        self.injected: dict[str, type] = {}
        """The parameters that the caller fills in, and that the model never sees."""
        parameters_of_fn = signature(fn).parameters
        self._reserved = {INVALID_JSON, *parameters_of_fn}
        self._names: dict[str, str] = {}
        self._defaults: dict[str, Any] = {}
        fields: dict[str, Any] = {}
        takes_more = False
        for parameter in parameters_of_fn.values():
            takes_more |= parameter.kind is parameter.VAR_KEYWORD
            if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                continue
            if isinstance(fn, partial) and parameter.name in fn.keywords:
                continue
            hint = _resolve(parameter.annotation, source, f"Parameter {parameter.name!r} of {name!r}")
            if injected := _injected_class(hint):
                self.injected[parameter.name] = injected
                continue
            # Fields are numbered and aliased, as pydantic reserves names such as `schema` and `_x`.
            key = f"field_{len(fields)}"
            self._names[key] = parameter.name
            if parameter.default is not parameter.empty and not isinstance(parameter.default, FieldInfo):
                self._defaults[key] = parameter.default
            fields[key] = _field(parameter, _portable(hint), notes.get(parameter.name))
        config = ConfigDict(extra="allow" if takes_more else "forbid")
        try:
            self.model = create_model("Arguments", __config__=config, **fields)
            parameters = _object_at_root(self.model.model_json_schema(schema_generator=_Untitled))
        except PydanticUserError as error:
            raise ConfigError(
                f"The tool {name!r} has a parameter that a model cannot write as JSON. Use plain types, "
                f"dataclasses or pydantic models. ({error.message.splitlines()[0]})"
            ) from None
        del parameters["title"]
        self.spec = ToolSpec(name, description or (doc.description or "").strip(), parameters)

    def parse(self, arguments: str | Mapping[str, Any]) -> dict[str, Any]:
        """Keyword arguments from JSON text or a dict, or ArgumentsError."""
        try:
            if isinstance(arguments, str):
                valid = self.model.__pydantic_validator__.validate_json(arguments)
            else:
                valid = self.model.model_validate(arguments)
        except ValidationError as error:
            raise ArgumentsError(_describe(error)) from None
        kwargs, given = valid.__pydantic_extra__ or {}, valid.__dict__
        for name in kwargs.keys() & self._reserved if kwargs else ():
            raise ArgumentsError(f"{name}: Extra inputs are not permitted")
        for key, name in self._names.items():
            # pydantic copies a mutable default, where a plain call would share it.
            defaulted = key in self._defaults and key not in valid.__pydantic_fields_set__
            kwargs[name] = self._defaults[key] if defaulted else given[key]
        return kwargs


def describe_function(fn: Callable[..., Any]) -> tuple[str, str, dict[str, type]]:
    """Only a function's name, description and injected parameters, for when its schema is given."""
    name, injected = _name_of(fn), {}
    for parameter in signature(fn).parameters.values():
        hint = _resolve(parameter.annotation, _underlying(fn), f"Parameter {parameter.name!r} of {name!r}")
        if marker := _injected_class(hint):
            injected[parameter.name] = marker
    return name, (_docstring(fn).description or "").strip(), injected


def to_tool_specs(tools: Iterable[Any]) -> tuple[ToolSpec, ...]:
    if isinstance(tools, Mapping) or not isinstance(tools, Iterable):
        raise ConfigError(f"tools must be a list, as in tools=[{getattr(tools, '__name__', 'my_tool')}].")
    by_name: dict[str, ToolSpec] = {}
    for spec in map(to_tool_spec, tools):
        if by_name.setdefault(spec.name, spec) != spec:
            raise ConfigError(f"Two tools are named {spec.name!r}. Rename one, as in @tool('other_name').")
    return frozen(by_name.values())


def to_tool_spec(tool: Any) -> ToolSpec:
    match tool := adapted(tool, "tool"):
        case ToolSpec():
            return tool
        case object(spec=ToolSpec() as spec):
            return spec
        case Mapping() if declared := provider_tool(tool) or _declared_spec(tool):
            return declared
        case type():
            return to_tool_spec({**_object_at_root(_adapt(tool)[1]), "title": tool.__name__})
        case CompiledGraph():
            return graph_spec(GraphTool(tool, None, {}))
        case GraphTool():
            return graph_spec(tool)
    if callable(tool):
        return FunctionSchema(tool).spec
    raise ConfigError(
        f"{tool!r:.100} is not a tool. Use a function, a pydantic class, "
        "or a dict with 'name', 'description' and 'parameters'."
    )


def graph_spec(declared: GraphTool) -> ToolSpec:
    """What a model is told of a graph that it can give a task to."""
    info = declared.graph.describe()
    if not (name := info.name or declared.name):
        raise ConfigError("This agent has no name. Use create_agent(name=...) or as_tool(name=...).")
    about = declared.options.get("description") or info.description or f"Give a task to the agent {name}."
    shape = declared.options.get("args_schema")
    parameters = (
        FunctionSchema(_give_task).spec.parameters if shape is None else to_output_format(shape).schema
    )
    return ToolSpec(declared.name or distinct_name(name), about, parameters)


def _give_task(task: Annotated[str, "What to do, with all that it needs: it sees nothing else."]) -> None: ...


def _declared_spec(tool: Mapping[str, Any]) -> ToolSpec | None:
    """Read a tool as OpenAI or Anthropic declares one, or a JSON schema that has a title."""
    match tool:
        case {"function": {**function}}:
            return to_tool_spec(function)
        case {"name": str(name)}:
            parameters = tool.get("parameters") or tool.get("input_schema") or ToolSpec(name).parameters
        case {"title": str(name)}:
            parameters = {key: value for key, value in tool.items() if key not in ("title", "description")}
        case _:
            return None
    return ToolSpec(name, tool.get("description") or "", parameters)


def to_output_format(shape: Any) -> OutputFormat:
    """The format for a JSON schema, or for any type that pydantic can validate."""
    if isinstance(shape, OutputFormat):
        return shape
    if isinstance(shape, Mapping):
        schema, validate = dict(shape), _schema_validator(shape)
    else:
        adapter, schema = _adapt(shape)
        validate = adapter.validate_json
    schema = _object_at_root(schema)
    name = legal_name(schema.get("title", "response"))
    wrapped = schema.get("type") != "object"
    if wrapped:  # Providers take only an object at the root.
        shared = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
        schema = {"type": "object", "properties": {"value": schema}, "required": ["value"], **shared}

    def parse(text: str) -> Any:
        if wrapped and isinstance(data := json.loads(text), dict) and "value" in data:
            text = json.dumps(data["value"])
        try:
            return validate(text)
        except ValidationError as error:
            raise ArgumentsError(_describe(error)) from None

    return OutputFormat(name, schema, parse)


def _schema_validator(schema: Mapping[str, Any]) -> Callable[[str], Any]:
    problems_in = checker(schema)

    def validate(text: str) -> Any:
        value = json.loads(text)
        if problems := problems_in(value):
            raise ArgumentsError("; ".join(problems[:10]))
        return value

    return validate


def _adapt(shape: Any) -> tuple[TypeAdapter[Any], dict[str, Any]]:
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(_portable(shape))
        return adapter, adapter.json_schema(schema_generator=_Untitled)
    except PydanticUserError as error:
        raise ConfigError(
            f"A model cannot write {shape!r} as JSON. Use a pydantic model, a dataclass, a TypedDict "
            f"or a JSON schema. ({error.message.splitlines()[0]})"
        ) from None


class _Untitled(GenerateJsonSchema):
    """A title on each field only repeats its name, at a cost in tokens."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _object_at_root(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema of a recursive type is only a reference, which providers refuse."""
    if not schema.get("$ref", "").startswith("#/$defs/"):
        return schema
    return {**schema["$defs"][schema["$ref"].removeprefix("#/$defs/")], "$defs": schema["$defs"]}


def _describe(error: ValidationError) -> str:
    problems = error.errors(include_url=False)[:10]
    return "; ".join(": ".join(filter(None, [".".join(map(str, p["loc"])), p["msg"]])) for p in problems)


def _underlying(fn: Any) -> Any:
    """The function whose module the annotations were written in."""
    while isinstance(fn, partial):
        fn = fn.func
    fn = inspect.unwrap(fn)
    return fn if inspect.isroutine(fn) or inspect.isclass(fn) else type(fn).__call__


def _name_of(fn: Any) -> str:
    name: str | None = getattr(fn, "__name__", None)
    return name or _underlying(fn).__qualname__.removesuffix(".__call__").rpartition(".")[2]


def _docstring(fn: Any) -> docstring_parser.Docstring:
    documented = _underlying(fn) if isinstance(fn, partial) or not fn.__doc__ else fn
    return docstring_parser.parse(inspect.getdoc(documented) or "")


def _resolve(annotation: Any, owner: Any, what: str) -> Any:
    """Evaluate a postponed annotation. Names local to a function are found in the calling frames."""
    if annotation is inspect.Parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"hint": annotation})
    module = getattr(owner, "__globals__", None) or vars(sys.modules.get(owner.__module__, typing))
    local: dict[str, Any] = {}
    while True:
        try:
            return get_type_hints(holder, module, local, include_extras=True)["hint"]
        except NameError as error:
            name, frame = error.name, inspect.currentframe()
            while frame is not None and (frame.f_globals is not module or name not in frame.f_locals):
                frame = frame.f_back
            if frame is None or name is None or name in local:
                raise ConfigError(
                    f"{what} has the type {annotation!r}, but {error}. Define or import it at module level."
                ) from None
            local[name] = frame.f_locals[name]


def _injected_class(hint: Any) -> type | None:
    if get_origin(hint) in (Union, UnionType, Annotated):
        return next(filter(None, map(_injected_class, get_args(hint))), None)
    cls = get_origin(hint) or hint
    return cls if cls is Config or getattr(cls, "injected_into_tools", False) is True else None


def _field(parameter: inspect.Parameter, hint: Any, note: str | None) -> Any:
    base, *marks = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    note = next((mark for mark in marks if isinstance(mark, str)), note)
    if note:
        marks.insert(0, Field(description=note))
    if isinstance(parameter.default, FieldInfo):
        marks.append(parameter.default)
    elif parameter.default is not parameter.empty:
        marks.append(Field(default=parameter.default))
    return Annotated[base, *marks, Field(alias=parameter.name)]


def _portable(hint: Any, seen: dict[Any, Any] | None = None) -> Any:
    """Before Python 3.12, pydantic takes only the TypedDict of typing_extensions, so rebuild others."""
    if sys.version_info >= (3, 12):
        return hint
    seen = {} if seen is None else seen
    if typing.is_typeddict(hint):
        if hint not in seen:
            make: Any = typing_extensions.TypedDict
            twin = seen[hint] = make(hint.__name__, {}, total=hint.__total__)
            for key, value in annotations_of(hint).items():
                resolved = _resolve(value, hint, f"Key {key!r} of {hint.__name__}")
                twin.__annotations__[key] = _portable(resolved, seen)
            twin.__doc__ = hint.__doc__
            twin.__required_keys__, twin.__optional_keys__ = hint.__required_keys__, hint.__optional_keys__
        return seen[hint]
    args = get_args(hint)
    changed = tuple(_portable(arg, seen) for arg in args)
    if changed == args:
        return hint
    origin = get_origin(hint)
    return reduce(or_, changed) if origin is UnionType else origin[changed if changed[1:] else changed[0]]
