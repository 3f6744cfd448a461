"""The node that runs the tool calls of the model's last reply, and the router that leads to it."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from treadle.agents.calls import Bench, CallRun
from treadle.agents.handoffs import Handoff
from treadle.agents.nodes import MessagesNode, messages_in, open_calls
from treadle.agents.roles import RunsTools
from treadle.agents.unfinished import closed
from treadle.agents.updates import in_order, state_after
from treadle.errors import InvalidUpdateError
from treadle.flows import Flow, Parallel
from treadle.graph import END, Command, Pause, Task, never_blocks
from treadle.messages import AIMessage, ToolCall, to_message
from treadle.messages.parts import to_tool_call
from treadle.middleware.hooks import IN_NODES, Hooks
from treadle.tools import BaseTool, ToolLike, to_tools
from treadle.tools.convert import runnable
from treadle.tools.graphs import AgentTool
from treadle.tools.results import ErrorPolicy, Result, commands_of, error_handler
from treadle.tools.runtime import digest

ONE_HANDOFF = "Error: only one handoff can be made at a time, and an earlier one in this reply was taken."

_TOOL_HOOKS = tuple(name for name in IN_NODES if "tool" in name)


class ToolNode(MessagesNode, RunsTools):
    """Runs calls side by side, each as a recorded task. Their results keep the order of the calls."""

    salvages = True

    def __init__(
        self,
        tools: Iterable[ToolLike],
        *,
        name: str = "tools",
        handle_tool_errors: ErrorPolicy = True,
        messages_key: str = "messages",
        middleware: Sequence[object] = (),
        tags: Sequence[str] | None = None,
    ) -> None:
        """`tags` is for ported code, and unused."""
        self.name = name
        self.messages_key = messages_key
        self._set(Bench(to_tools(runnable(tools)), error_handler(handle_tool_errors), (), messages_key))
        self._take_on_own(middleware)

    def loop_to(self, target: str) -> None:
        """For a `create_agent` loop: only a plain edge to `target` follows, and a jump to END skips it."""
        self._loops_to = target

    def _take_on(self, middleware: Sequence[Hooks]) -> None:
        added = runnable(tool for each in middleware for tool in (*each.tools, *each.unlisted_tools))
        hooked = [each for each in middleware if each.among(_TOOL_HOOKS)]
        tools = to_tools([*self.tools_by_name.values(), *added])
        self._set(replace(self._bench, tools=tools, middleware=(*hooked, *self._bench.middleware)))

    def _set(self, bench: Bench) -> None:
        self._bench = bench
        self.tools_by_name: dict[str, BaseTool] = bench.tools  # type: ignore[assignment]
        self.destinations = [each.target for each in bench.tools.values() if isinstance(each, Handoff)]
        self.graphs = {name: each.agent for name, each in bench.tools.items() if isinstance(each, AgentTool)}

    def _work(self, state: Any, task: Task) -> Flow[Any]:
        state, calls = self._read(state, task)
        keyed = keyed_calls(calls)
        if len(keyed) == 1:
            ((key, call),) = keyed.items()
            results = [(yield from CallRun(self._bench, call, lambda: state).once(key, task))]
        else:
            results = yield from self._side_by_side(keyed, state, task)
        update, commands = self._gather(state, results, task)
        if not commands:
            return update
        first, *rest = self._with_commands(update, commands, task)
        return [first if isinstance(state, list) else first.update, *rest]

    def _side_by_side(self, keyed: dict[str, ToolCall], state: Any, task: Task) -> Flow[list[Result]]:
        results: dict[str, Result] = {}
        lanes = [self._in_turn(lane, keyed, state, task, results) for lane in self._lanes(keyed)]
        pauses = yield Parallel(lanes, task.config.get("max_concurrency"))
        if len(results) < len(keyed):
            raise Pause([question for pause in pauses if pause for question in pause.interrupts])
        return [results[key] for key in keyed]

    def _lanes(self, keyed: dict[str, ToolCall]) -> list[list[str]]:
        """Each call runs by itself, but the calls of `sequential` tools share one lane."""
        lanes: dict[str, list[str]] = {}
        for key, call in keyed.items():
            tool = self.tools_by_name.get(call.name)
            lanes.setdefault("" if tool and tool.sequential else key, []).append(key)
        return list(lanes.values())

    def _in_turn(
        self, lane: list[str], keyed: dict[str, ToolCall], state: Any, task: Task, results: dict[str, Result]
    ) -> Flow[Pause | None]:
        """Run calls one after another, each on the state that those before it leave, up to a pause."""
        commands: list[Command[Any]] = []
        for key in lane:
            refusal = ONE_HANDOFF if self.destinations and key in self._handoffs(keyed)[1:] else None
            run = CallRun(self._bench, keyed[key], partial(state_after, state, commands, task), refusal)
            try:
                results[key] = yield from run.once(key, task)
            except Pause as pause:
                return pause
            commands = commands + commands_of(results[key])
        return None

    def _handoffs(self, keyed: dict[str, ToolCall]) -> list[str]:
        return [key for key, call in keyed.items() if isinstance(self.tools_by_name.get(call.name), Handoff)]

    def _read(self, state: Any, task: Task) -> tuple[Any, Sequence[ToolCall]]:
        """The state and the calls to run. A `Send` or a direct caller may give only the calls."""
        given = [state] if isinstance(state, ToolCall) else state
        if isinstance(given, list) and given and all(map(_is_call, given)):
            return task.state() or {}, list(map(to_tool_call, given))
        if (calls := open_calls(messages_in(state, self.messages_key))) is None:
            raise InvalidUpdateError(
                f"Node {self.name!r} found no AIMessage in {self.messages_key!r}, so it has no calls to run. "
                "Route to it with tools_condition, after the model's node."
            )
        return state, calls

    def _gather(self, state: Any, results: Sequence[Result], task: Task) -> tuple[Any, list[Command[Any]]]:
        messages, commands, edits = [], [], {}
        for result in results:
            message, *more = result if isinstance(result, list) else (result,)
            messages.append(message)
            commands += more
            if message.extras and (args := message.response_metadata.get("edited_args")) is not None:
                edits[message.tool_call_id] = args
        reply = self._as_edited(state, edits, task) if edits else []
        return self._update(state, [*reply, *messages]), commands

    def _as_edited(self, state: Any, edits: dict[str, Any], task: Task) -> list[AIMessage]:
        """The model's reply with the arguments that really ran, if the state lets it replace the old one."""
        with suppress(Exception):  # A state with no such key, or a reducer that refuses, keeps the old reply.
            before = messages_in(state, self.messages_key)
            reply = next(each for each in map(to_message, reversed(before)) if isinstance(each, AIMessage))
            calls = [ToolCall(c.name, edits[c.id], c.id) if c.id in edits else c for c in reply.tool_calls]
            edited = reply.replace(tool_calls=calls)
            values = task.preview(Command(update=self._update(state, [edited])))
            (after,) = values.values() if isinstance(state, list) else [values[self.messages_key]]
            is_reduced = isinstance(state, list) or self.messages_key in task.graph_call.graph.reducers
            if is_reduced and [to_message(each).id for each in after].count(reply.id) == 1:
                return [edited]
        return []

    def salvage(self, state: Any, task: Task) -> Any:
        if task.is_gated and not task.progress.has_begun:
            return None  # At a gate, the new input may bring results of the user's own.
        try:
            state, calls = self._read(state, task)
        except ValueError:
            return None
        bench = self._in_graph(task)._bench
        results = [closed(bench, call, key, task) for key, call in keyed_calls(calls).items()]
        update, commands = self._gather(state, results, task)
        kept: list[Command[Any]] = []
        for command in commands:
            with suppress(Exception):  # An update that the state refuses must not block the thread for ever.
                more = in_order([*kept, replace(command, goto=())], task)
                task.preview([Command(update=update), *more])
                kept = more
        return [Command(update=update), *kept]


def keyed_calls(calls: Iterable[ToolCall]) -> dict[str, ToolCall]:
    """Calls by the keys of their records. Editing a call changes its key, and that of no other."""
    keyed: dict[str, ToolCall] = {}
    for call in calls:
        key = digest(call.id, call.name, call.arguments)[:16]
        keyed[f"{key}-{len(keyed)}" if key in keyed else key] = call
    return keyed


def _is_call(value: Any) -> bool:
    return isinstance(value, ToolCall) or (isinstance(value, dict) and "name" in value and "args" in value)


@never_blocks
def tools_condition(state: Any, messages_key: str = "messages") -> Literal["tools", "__end__"]:
    """Route to the node "tools" if the last message calls any, and else to the end."""
    messages = messages_in(state, messages_key)
    if not messages:
        raise InvalidUpdateError(f"tools_condition found no messages in {messages_key!r}.")
    return "tools" if getattr(to_message(messages[-1]), "tool_calls", None) else END
