"""The ways in which a ported `create_agent` gets an answer that fits a schema."""

import json
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from functools import cached_property
from types import UnionType
from typing import Any, Generic, TypeAlias, Union, get_args, get_origin

from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool
from pydantic import BaseModel, TypeAdapter
from typing_extensions import TypeVar, is_typeddict

from treadle.errors import ConfigError

SchemaT = TypeVar("SchemaT", default=Any)
ErrorHandling: TypeAlias = (
    bool | str | type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], str]
)


class StructuredOutputError(Exception):
    """The model's answer cannot be taken."""

    ai_message: AIMessage


class MultipleStructuredOutputsError(StructuredOutputError):
    """The model gave several typed answers in one reply."""

    def __init__(self, tool_names: list[str], ai_message: AIMessage) -> None:
        super().__init__(
            f"Model incorrectly returned multiple structured responses ({', '.join(tool_names)}) "
            "when only one is expected."
        )
        self.tool_names, self.ai_message = tool_names, ai_message


class StructuredOutputValidationError(StructuredOutputError):
    """The model's answer does not fit the schema."""

    def __init__(self, tool_name: str, source: Exception, ai_message: AIMessage) -> None:
        super().__init__(f"Failed to parse structured output for tool '{tool_name}': {source}.")
        self.tool_name, self.source, self.ai_message = tool_name, source, ai_message


class SchemaSpec:
    """One shape that an answer may have."""

    def __init__(self, schema: Any) -> None:
        self.schema = schema
        self._adapter: TypeAdapter[Any] | None = None
        if isinstance(schema, dict):
            self.name, self.description = (
                schema.get("title", "response_format"),
                schema.get("description", ""),
            )
            self.json_schema = schema
        elif isinstance(schema, type) and (
            issubclass(schema, BaseModel) or is_dataclass(schema) or is_typeddict(schema)
        ):
            self.name, self.description = schema.__name__, schema.__doc__ or ""
            self._adapter = TypeAdapter(schema)
            self.json_schema = self._adapter.json_schema()
        else:
            raise ConfigError(
                f"{schema!r:.80} cannot be a response_format. Give a pydantic model, a dataclass, a "
                "typing_extensions.TypedDict or a JSON Schema. For a union of those, use ToolStrategy."
            )

    @cached_property
    def tool(self) -> StructuredTool:
        """The tool that the model calls to give such an answer. It never runs."""
        return StructuredTool(name=self.name, description=self.description, args_schema=self.json_schema)

    def parse(self, given: Any, reply: AIMessage) -> Any:
        """The answer, from a call's arguments or from JSON text."""
        try:
            data = json.loads(given) if isinstance(given, str) else given
            return self._adapter.validate_python(data) if self._adapter else data
        except Exception as error:  # A user's validator may raise anything.
            raise StructuredOutputValidationError(self.name, error, reply) from error


class ToolStrategy(Generic[SchemaT]):
    """The model answers by calling a tool. A union gives one tool for each of its members."""

    def __init__(
        self, schema: Any, *, tool_message_content: str | None = None, handle_errors: ErrorHandling = True
    ) -> None:
        self.schema, self.tool_message_content, self.handle_errors = (
            schema,
            tool_message_content,
            handle_errors,
        )
        self.schema_specs = [*map(SchemaSpec, _members(schema))]
        for place, spec in enumerate(self.schema_specs):
            if any(spec.name == earlier.name for earlier in self.schema_specs[:place]):
                spec.name = f"{spec.name}_{place + 1}"

    def feedback(self, error: StructuredOutputError) -> str:
        """What to tell the model of a bad answer. The error is raised if `handle_errors` does not take it."""
        handling = self.handle_errors
        if isinstance(handling, type | tuple):
            handling = isinstance(error, handling)
        if handling is False:
            raise error
        if handling is True:
            return f"Error: {error}\n Please fix your mistakes."
        return handling if isinstance(handling, str) else handling(error)


class ProviderStrategy(Generic[SchemaT]):
    """The provider itself holds the model's text to the schema."""

    def __init__(self, schema: Any, *, strict: bool | None = None) -> None:
        self.schema, self.strict, self.schema_spec = schema, strict, SchemaSpec(schema)

    def to_model_kwargs(self) -> dict[str, Any]:
        """The arguments that ask a model for this schema."""
        named = {"name": self.schema_spec.name, "schema": self.schema_spec.json_schema}
        strictness = {"strict": True} if self.strict else {}
        return {"response_format": {"type": "json_schema", "json_schema": named | strictness}}


class AutoStrategy(Generic[SchemaT]):
    """The provider's way if the model has it, and else a tool. A bare schema means this."""

    def __init__(self, schema: Any) -> None:
        self.schema = schema

    @cached_property
    def by_tool(self) -> ToolStrategy[SchemaT]:
        """The strategy for a model whose provider cannot enforce a schema."""
        return ToolStrategy(self.schema)

    @cached_property
    def by_provider(self) -> ProviderStrategy[SchemaT] | None:
        """None for a union, which providers do not take."""
        return ProviderStrategy(self.schema) if len(self.by_tool.schema_specs) == 1 else None


ResponseFormat: TypeAlias = ToolStrategy[SchemaT] | ProviderStrategy[SchemaT] | AutoStrategy[SchemaT]
"""Any way of asking a model for a typed answer."""


def as_strategy(given: Any) -> ResponseFormat | None:
    if given is None or isinstance(given, ToolStrategy | ProviderStrategy | AutoStrategy):
        return given
    return AutoStrategy(given)


def _members(schema: Any) -> Iterator[Any]:
    if get_origin(schema) in (Union, UnionType):
        parts = get_args(schema)
    else:
        parts = schema.get("oneOf", ()) if isinstance(schema, dict) else ()
    for part in parts:
        yield from _members(part)
    if not parts:
        yield schema
