"""A Command that LangChain's tools can return."""

from dataclasses import fields
from typing import Any, TypeVar

from langchain_core.messages.tool import ToolOutputMixin

from treadle import graph

N = TypeVar("N")


class _EveryCommand(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, graph.Command) if cls is Command else super().__instancecheck__(instance)


class Command(graph.Command[N], ToolOutputMixin, metaclass=_EveryCommand):
    """Treadle's Command. A LangChain tool turns its result into text unless it is a `ToolOutputMixin`."""


def as_tool_output(value: Any) -> Any:
    """A tool's result, with any of Treadle's plain Commands in it made such that LangChain passes them on."""
    if type(value) is list and any(type(part).__name__ == "Command" for part in value):
        return [*map(as_tool_output, value)]
    if type(value).__name__ == "Command" and type(value).__module__ == "langgraph.types":
        # It comes from a package that was not ported.
        return Command(update=value.update, goto=value.goto, graph=value.graph and Command.PARENT)
    return Command(**_parts(value)) if type(value) is graph.Command else value


def register_command() -> None:
    graph.register_type(
        Command, name="langchain:Command", encode=_parts, decode=lambda parts: Command(**parts)
    )


def _parts(command: graph.Command[Any]) -> dict[str, Any]:
    values = ((field, getattr(command, field.name)) for field in fields(command))
    return {field.name: value for field, value in values if value is not field.default}
