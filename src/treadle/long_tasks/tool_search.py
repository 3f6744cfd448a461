"""Very many tools, of which the model loads the few that it needs.

A provider's prompt cache holds a request's start, and the list of tools comes first in it. Adding a tool to
that list would throw the whole cache away. So the list never changes: a search gives definitions as its
result, and the model calls what it found through the one tool `use_tool`. Each such call is stored as a call
of the real tool, and spelt as `use_tool` again on its way back to the model, so approvals, hooks and the
transcript see no difference.
"""

import json
import re
from collections.abc import Iterable
from typing import Annotated, Any, TypedDict

from treadle.errors import ConfigError
from treadle.flows import Flow
from treadle.graph import Command, Task
from treadle.long_tasks.ranking import ToolIndex
from treadle.long_tasks.reminders import kept, most_recent_last, results_sent, with_reminder
from treadle.messages import AIMessage, AnyMessage, ToolCall, ToolMessage
from treadle.middleware import Middleware, ModelCallRequest
from treadle.tools import BaseTool, ToolLike, ToolRuntime, to_tools

USE_TOOL = "use_tool"
LONGEST_QUERY = 1000
REMINDER_ROOM = 4000
"""The characters of definitions that are shown again once they have left the window."""


class ToolSearchState(TypedDict, total=False):
    loaded_tools: Annotated[list[str], most_recent_last]


class _UseTool(BaseTool):
    """A call for a tool that can be searched for never gets here, as it has been given that tool's name."""

    def __init__(self) -> None:
        arguments = {"type": "object", "description": "They must fit the tool's parameters."}
        schema = {
            "properties": {"name": {"type": "string"}, "arguments": arguments},
            "required": ["name"],
            "additionalProperties": False,
        }
        super().__init__(USE_TOOL, "Call a tool that search_tools has shown you.", schema)

    def run(self, args: dict[str, Any], runtime: ToolRuntime) -> Any:
        if args["name"] in runtime.tools:
            raise ValueError(f"Call {args['name']} directly, by its own name.")
        raise ValueError(f"There is no tool {args['name']!r:.80}. Find the right one with search_tools.")


class ToolSearch(Middleware):
    """Keeps `tools` out of the prompt. The model finds them with `search_tools`, `max_results` at a time."""

    state_schema = ToolSearchState
    innermost = True

    def __init__(self, tools: Iterable[ToolLike], *, max_results: int = 5) -> None:
        if not (isinstance(max_results, int) and max_results > 0):
            raise ConfigError(f"max_results must be a whole number above 0, not {max_results!r}.")
        self._found = to_tools(tools)
        self._index = ToolIndex(each.spec for each in self._found.values())
        self._max_results = max_results
        self.unlisted_tools = tuple(self._found.values())
        self.tools = (self.search_tools, _UseTool()) if self._found else ()
        if self._found:
            self.instructions = (
                f"You have {len(self._found)} more tools than are listed. Before you say that you cannot do "
                f"something, look for a tool with search_tools. Call what you find with {USE_TOOL}."
            )

    def search_tools(self, query: str) -> Any:
        """Find more tools, and get their definitions.

        Args:
            query: A few words on what the tool should do, or the exact names of tools.
        """
        words = re.findall(r"[\w-]+", query := query[:LONGEST_QUERY])
        names = list(dict.fromkeys(word for word in words if word in self._found))
        if len(names) < len(set(words)):
            names += [name for name in self._index.best(query, self._max_results) if name not in names]
            del names[max(self._max_results, sum(word in self._found for word in set(words))) :]
        if not names:
            return "No tool fits those words. Try others, such as synonyms."
        return ["\n".join(map(self._definition, names)), Command(update={"loaded_tools": names})]

    def wrap_model_call(self, request: ModelCallRequest, handler: Any) -> Flow[Any]:
        loaded = self._loaded(request.task)
        sent = results_sent(request) if loaded else ""
        if lost := [name for name in loaded if self._definition(name) not in sent]:
            request = with_reminder(request, self._reminder(lost))
        # Another hook may list some of these tools after all.
        unlisted = self._found.keys() - {getattr(each, "name", None) for each in request.tools}
        spelt = [_as_sent(message, unlisted) for message in request.messages]
        reply: AIMessage = yield from handler(request.replace(messages=spelt))
        if any(call.name == USE_TOOL for call in reply.tool_calls):
            reply = reply.replace(tool_calls=[self._as_meant(call) for call in reply.tool_calls])
        return reply

    def longest_reminder(self, task: Task) -> str:
        return self._reminder(loaded) if (loaded := self._loaded(task)) else ""

    def _loaded(self, task: Task) -> list[str]:
        return [name for name in kept(task, self) or () if name in self._found]

    def _as_meant(self, call: ToolCall) -> ToolCall:
        given = call.parsed() if call.name == USE_TOOL else {}
        name, arguments = given.pop("name", None), given.pop("arguments", None) or {}
        if given or not (isinstance(name, str) and name in self._found and isinstance(arguments, dict | str)):
            return call
        return ToolCall(name, arguments, call.id)

    def _definition(self, name: str) -> str:
        spec = self._found[name].spec
        definition = {"name": name, "description": spec.description, "parameters": dict(spec.parameters)}
        return json.dumps(definition, ensure_ascii=False, separators=(",", ":"))

    def _reminder(self, lost: list[str]) -> str:
        lines, room = [], REMINDER_ROOM
        for name in reversed(lost):
            room -= len(definition := self._definition(name))
            lines.append(definition if room > 0 else name)
        heading = "Earlier you found these tools. Search by its name for one that is not defined here."
        return "\n".join([heading, *lines])


def _as_sent(message: AnyMessage, unlisted: set[str]) -> AnyMessage:
    if isinstance(message, ToolMessage) and message.name in unlisted:
        return message.replace(name=USE_TOOL)
    if not isinstance(message, AIMessage) or unlisted.isdisjoint(call.name for call in message.tool_calls):
        return message
    calls = [
        ToolCall(USE_TOOL, {"name": call.name, "arguments": call.parsed()}, call.id)
        if call.name in unlisted
        else call
        for call in message.tool_calls
    ]
    return message.replace(tool_calls=calls)
