"""The nodes and edges of an agent.

    START → before_turn… → before_model… → model → after_model… → after_turn… → END
                               ↑                        ↓
                               └──────── tools ─────────┘

Each middleware's before and after hook is a node of its own, so it is stored, streamed and paused as any is.
Before hooks run in the order of the list, and after hooks in reverse.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from treadle.agents.llm_node import LLMNode
from treadle.agents.nodes import last_results, messages_in, open_calls
from treadle.agents.tool_node import ToolNode, tools_condition
from treadle.agents.updates import take_jump, without_jumps
from treadle.flows import Flow
from treadle.flows.methods import Method
from treadle.graph import END, START, FlowNode, Send, StateGraph, Task, current_task, never_blocks
from treadle.middleware.hooks import AS_NODES, Hooks
from treadle.tools.graphs import AgentTool


class _HookNode(FlowNode):
    takes_steering: bool | None = False

    def __init__(self, method: Method) -> None:
        self._method = method

    def flow(self, state: Any, task: Task) -> Flow[Any]:
        result = yield from self._method.call(state, task.runtime)
        if result is None or isinstance(result, dict):
            return result
        return without_jumps(result if isinstance(result, list) else [result], task)


class AgentLoop:
    def __init__(
        self, builder: StateGraph, middleware: Sequence[Hooks], members: Mapping[str, AgentTool]
    ) -> None:
        """`members` are tools that get nodes of their own, under these names."""
        self._builder = builder
        self._middleware = middleware
        self._members = members
        self._member_nodes = {member.name: name for name, member in members.items()}
        self._hooks = {hook: self._hook_nodes(hook) for hook in AS_NODES}
        self._top = next(iter(self._hooks["before_model"]), "model")
        self._exit = next(iter(self._hooks["after_turn"]), END)
        self._runners = ["tools", *members]

    def _hook_nodes(self, hook: str) -> dict[str, _HookNode]:
        nodes: dict[str, _HookNode] = {}
        for each in self._middleware:
            if hook in each.methods:
                name = f"{each.name}.{hook}"
                nodes[f"{name}.{len(nodes) + 1}" if name in nodes else name] = _HookNode(each.methods[hook])
        return nodes if hook.startswith("before") else dict(reversed(nodes.items()))

    def build(self, llm: LLMNode, runners: Sequence[ToolNode]) -> None:
        builder, hooks = self._builder, self._hooks
        for name, node in (hooks["before_turn"] | hooks["before_model"]).items():
            builder.add_node(name, node)
        # A steered message joins at the top of the loop, so that the before_model hooks see it too.
        for name, listener in [*hooks["before_model"].items(), ("model", llm)]:
            listener.takes_steering = name == self._top
        llm.follows_members = bool(self._members)
        builder.add_node(llm)
        for runner in runners:
            member = self._members.get(runner.name)
            builder.add_node(runner, subgraphs=[member.agent] if member else ())
        for name, node in (hooks["after_model"] | hooks["after_turn"]).items():
            builder.add_node(name, node)
        leading = [*hooks["before_turn"], *hooks["before_model"], "model"]
        builder.add_edge(START, leading[0])
        for name, following in pairwise(leading):
            self._go_on(name, following, model=following)
        self._link_replies()
        for name, following in pairwise([*hooks["after_turn"], END]):
            self._go_on(name, following, end=following)
        self._link_results(runners)

    def _go_on(self, name: str, following: str | None, *, model: str = "", end: str = "") -> None:
        """Lead on to the next node, or to the reply's calls if there is none, unless the node has jumped."""
        jumps = {"model": model or self._top, END: end or self._exit}

        @never_blocks
        def route(state: Any) -> Any:
            task = current_task()
            jump = task and take_jump(task)
            if jump in jumps:
                return jumps[jump]
            return self._dispatch(state) if following is None or (jump and name != "model") else following

        places = [following or self._exit, *self._runners, *jumps.values(), self._top, self._exit]
        self._builder.add_conditional_edges(name, route, list(dict.fromkeys(places)))

    def _link_replies(self) -> None:
        chain = ["model", *self._hooks["after_model"]]
        if chain[1:] or self._hooks["after_turn"] or self._may_jump():
            for name, following in zip(chain, [*chain[1:], None], strict=True):
                self._go_on(name, following)
        else:
            self._builder.add_conditional_edges("model", tools_condition, ["tools", END])

    def _may_jump(self) -> bool:
        return bool(self._members) or any("wrap_model_call" in each.methods for each in self._middleware)

    def _dispatch(self, state: Any) -> Any:
        """Send each open call for a member to that member's node, and the rest to "tools"."""
        messages = messages_in(state, "messages")
        if not (calls := open_calls(messages)):
            return self._top if last_results(messages) else self._exit
        if not self._members:
            return "tools"
        sends = [Send(self._member_nodes[c.name], [c]) for c in calls if c.name in self._member_nodes]
        if own := [call for call in calls if call.name not in self._member_nodes]:
            sends.insert(calls.index(own[0]), Send("tools", own))
        return sends

    def _link_results(self, runners: Sequence[ToolNode]) -> None:
        """The turn ends if a tool says so, or if every call was a `return_direct` one that worked."""
        direct = {name for name, each in runners[0].tools_by_name.items() if each.return_direct}

        @never_blocks
        def route(state: Any) -> str:
            results = last_results(messages_in(state, "messages"))
            is_final = results and all(each.name in direct and each.status == "success" for each in results)
            task = current_task()
            return self._exit if (task and take_jump(task) == END) or is_final else self._top

        for runner in runners:
            if direct or self._exit != END:
                self._builder.add_conditional_edges(runner.name, route, [self._top, self._exit])
            else:
                runner.loop_to(self._top)
                self._builder.add_edge(runner.name, self._top)
