"""A graph as an MCP tool: its declaration, its input and its result."""

import re
from dataclasses import dataclass
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from mcp import MCPError, types

from treadle.errors import did_you_mean
from treadle.models.request import distinct_name
from treadle.server.service import InvalidRequestError, Result, Session, dumps, wire

_is_legal_name = re.compile(r"[A-Za-z0-9_.-]{1,128}").fullmatch
_MESSAGE = {"type": "string", "description": "The whole task or question. No earlier call is remembered."}


@dataclass(frozen=True, slots=True)
class ServedTool:
    session: Session
    graph: str

    @classmethod
    def all_of(cls, session: Session) -> dict[str, "ServedTool"]:
        names = session.graphs.names
        return {name if _is_legal_name(name) else distinct_name(name): cls(session, name) for name in names}

    @classmethod
    def named(cls, session: Session, name: str) -> "ServedTool":
        tools = cls.all_of(session)
        if name not in tools:
            raise MCPError(
                types.INVALID_PARAMS, f"There is no tool {name!r:.80}. {did_you_mean(name[:80], tools)}"
            )
        return tools[name]

    @property
    def _chats(self) -> bool:
        return self.session.graphs.chats(self.graph)

    @property
    def _is_bare(self) -> bool:
        """Whether its input is one value with no keys."""
        return not self.session.graphs.keys(self.graph, "input")

    def declaration(self, name: str) -> types.Tool:
        stock = f"Ask the agent {self.graph}." if self._chats else f"Run the graph {self.graph}."
        description = self.session.graphs.description(self.graph) or stock
        return types.Tool(name=name, title=self.graph, description=description, input_schema=self._schema())

    def _schema(self) -> dict[str, Any]:
        own = self.session.graphs.schema(self.graph, "input") or {}
        definitions = {"$defs": own.pop("$defs")} if "$defs" in own else {}
        if self._chats:
            needed = {key: own["properties"][key] for key in own.get("required", ()) if key != "messages"}
            properties = {"message": _MESSAGE, **needed}
            own = {"properties": properties, "required": list(properties)}
            definitions = definitions if needed else {}
        elif self._is_bare:
            own = {"properties": {"input": own}, "required": ["input"]}
        closed = {"additionalProperties": False} if "properties" in own else {}
        return {**closed, **own, **definitions, "type": "object"}

    def input(self, arguments: dict[str, Any]) -> Any:
        if problem := best_match(Draft202012Validator(self._schema()).iter_errors(arguments)):
            raise InvalidRequestError(
                f"The arguments do not fit, at {problem.json_path:.80}: {problem.message:.300}"
            )
        if self._chats:
            rest = {key: value for key, value in arguments.items() if key != "message"}
            return {**rest, "messages": [{"role": "user", "content": arguments["message"]}]}
        return arguments["input"] if self._is_bare else arguments

    def output(self, result: Result) -> types.CallToolResult:
        if result.failure or result.status != "success":
            return failed(str(result.failure or "The run was cancelled."))
        value = result.output
        if self._chats and isinstance(value, dict):
            rest = {key: item for key, item in value.items() if key != "messages"}
            value = rest.get("structured_response") or result.reply.text or rest or ""
        text = dumps(value).decode()
        data = wire.loads(text)
        return types.CallToolResult(
            content=[types.TextContent(text=data if isinstance(data, str) else text)],
            structured_content=data if isinstance(data, dict) else None,
        )


def failed(problem: str) -> types.CallToolResult:
    """A result, and no error of the protocol's, so that the calling model reads it."""
    return types.CallToolResult(content=[types.TextContent(text=problem)], is_error=True)
