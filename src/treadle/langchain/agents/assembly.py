"""`create_agent`: the graph that joins the model, the tools and the middleware's nodes.

    START → before_agent → before_model → model → after_model → after_agent → END
                                ↑                      ↓
                                └─────── tools ────────┘

The `before_` hooks run in the order of the middleware, and the `after_` hooks in reverse.
"""

from collections.abc import Collection, Sequence
from typing import Any

from langchain_core.messages import SystemMessage

from treadle import middleware as own
from treadle.graph import END, START, Send, never_blocks
from treadle.langchain.agents.hooks import Hook, HookNode, ToolChain, check_middleware, hooks_named
from treadle.langchain.agents.model_node import ModelNode
from treadle.langchain.agents.state import merge_schemas
from treadle.langchain.graphs import CompiledGraph, StateGraph
from treadle.langchain.middleware.base import AgentState
from treadle.langchain.middleware.forms import as_model
from treadle.langchain.middleware.pii import PIIMiddleware
from treadle.langchain.tool_node import ToolNode
from treadle.langchain.transcripts import Exchange, last_exchange


def create_agent(
    model: Any,
    tools: Sequence[Any] | None = None,
    *,
    system_prompt: str | SystemMessage | None = None,
    middleware: Sequence[Any] = (),
    response_format: Any = None,
    state_schema: Any = None,
    context_schema: Any = None,
    name: str | None = None,
    **options: Any,
) -> CompiledGraph:
    """A LangChain model that calls tools until it has an answer. Other `options` go to `compile`.

    `middleware` holds `AgentMiddleware`, and any of Treadle's own that acts on every call, such as `Budget`.
    """
    native = [each for each in middleware if isinstance(each, own.Middleware)]
    middleware = [each for each in middleware if not isinstance(each, own.Middleware)]
    check_middleware(middleware)
    given = [*(tool for each in middleware for tool in getattr(each, "tools", ())), *(tools or ())]
    tool_hooks = hooks_named("wrap_tool_call", middleware)
    tool_node = _tool_node([tool for tool in given if not isinstance(tool, dict)], tool_hooks)
    model_node = ModelNode(
        as_model(model),
        [*tool_node.tools_by_name.values(), *(tool for tool in given if isinstance(tool, dict))],
        SystemMessage(system_prompt) if isinstance(system_prompt, str) else system_prompt,
        response_format,
        hooks_named("wrap_model_call", middleware),
        name,
        runs_any_tool=bool(tool_hooks),
    )
    declared = [*(each.state_schema for each in middleware), state_schema or AgentState]
    screens = [each.screen for each in middleware if isinstance(each, PIIMiddleware) and each.apply_to_input]
    schemas = merge_schemas(declared, model_node.answer_classes, screens)
    builder = StateGraph(
        schemas.state, context_schema, input_schema=schemas.input, output_schema=schemas.output
    )
    model_node.takes_steering = not hooks_named("before_model", middleware)
    builder.add_node("model", model_node)
    has_tools = bool(tool_node.tools_by_name or tool_hooks)
    if has_tools:
        builder.add_node("tools", tool_node)
    _Routes(middleware, tool_node if has_tools else None, model_node.answer_tools).add_to(builder)
    agent = builder.compile(name=name, middleware=native, **options)
    return agent.with_config(metadata={"lc_agent_name": name}) if name else agent


def _tool_node(tools: Sequence[Any], hooks: Sequence[Hook]) -> ToolNode:
    if not hooks:
        return ToolNode(tools)
    chain = ToolChain(hooks)
    return ToolNode(tools, wrap_tool_call=chain.blocking, awrap_tool_call=chain.awaited)


class _Routes:
    """The hooks' nodes, and where the agent goes after each node."""

    def __init__(
        self, middleware: Sequence[Any], tools: ToolNode | None, answer_tools: Collection[str]
    ) -> None:
        self._tools, self._answer_tools = tools, answer_tools
        self._opening = hooks_named("before_agent", middleware)
        self._before = hooks_named("before_model", middleware)
        self._after = hooks_named("after_model", middleware)[::-1]
        self._closing = hooks_named("after_agent", middleware)[::-1]
        self._may_repeat = bool(self._after or answer_tools or hooks_named("wrap_model_call", middleware))
        self._loop = _first(self._before, "model")
        self._exit = _first(self._closing, END)
        self._places = {"model": self._loop, "end": self._exit} | ({"tools": "tools"} if tools else {})

    def add_to(self, builder: StateGraph) -> None:
        builder.add_edge(START, _first(self._opening, self._loop))
        self._chain(builder, self._opening, self._loop)
        self._chain(builder, self._before, "model")
        self._chain(builder, self._closing, END)
        last = "model"
        if self._after:
            *others, final = self._after
            last = final.name
            builder.add_edge("model", self._after[0].name).add_node(last, HookNode(final, [*self._places]))
            self._chain(builder, others, last)
        if self._tools or self._may_repeat:
            ways = [place for jump, place in self._places.items() if jump != "model" or self._may_repeat]
            builder.add_conditional_edges(last, self.after_model, ways)
        else:
            builder.add_edge(last, self._exit)
        if self._tools:
            may_end = self._answer_tools or any(t.return_direct for t in self._tools.tools_by_name.values())
            builder.add_conditional_edges(
                "tools", self.after_tools, [self._loop, *[self._exit] * bool(may_end)]
            )

    def _chain(self, builder: StateGraph, hooks: Sequence[Hook], then: str) -> None:
        for place, hook in enumerate(hooks):
            following = _first(hooks[place + 1 :], then)
            # From the closing hooks, "end" must not lead back to the first of them.
            places = self._places | ({"end": END} if hooks is self._closing else {})
            places = {jump: places[jump] for jump in hook.jumps if jump in places}
            node = HookNode(hook, [*places])
            node.takes_steering = hook.name == self._loop
            builder.add_node(hook.name, node)
            if places:
                ways = [*dict.fromkeys([following, *places.values()])]
                builder.add_conditional_edges(hook.name, self._router(places, following), ways)
            else:
                builder.add_edge(hook.name, following)

    def _router(self, places: dict[str, str], following: str) -> Any:
        @never_blocks
        def jump_or_go_on(state: Any) -> Any:
            if state.get("jump_to") == "tools":
                return self._sends(last_exchange(state)) or following
            return places.get(state.get("jump_to"), following)

        return jump_or_go_on

    @never_blocks
    def after_model(self, state: Any) -> Any:
        if state.get("jump_to") in ("model", "end"):
            return self._places[state["jump_to"]]
        exchange = last_exchange(state)
        if sends := self._sends(exchange):
            return sends
        if state.get("structured_response") is not None:
            return self._exit
        # The calls were answered without their tools: by a hook, or as a bad structured response.
        return self._loop if exchange.results and self._may_repeat else self._exit

    @never_blocks
    def after_tools(self, state: Any) -> str:
        assert self._tools is not None
        exchange, tools = last_exchange(state), self._tools.tools_by_name
        if state.get("structured_response") is not None and self._answer_tools:
            return self._exit
        # A reviewer may have had another tool run in a call's place.
        ran = {result.tool_call_id: result.name for result in exchange.results if result.name in tools}
        names = [ran.get(call["id"] or "") or call["name"] for call in exchange.calls]
        direct = [tools[name].return_direct for name in names if name in tools]
        return self._exit if direct and all(direct) else self._loop

    def _sends(self, exchange: Exchange) -> list[Send]:
        calls = exchange.unanswered if self._tools else ()
        return [Send("tools", [call]) for call in calls if call["name"] not in self._answer_tools]


def _first(hooks: Sequence[Hook], otherwise: str) -> str:
    return hooks[0].name if hooks else otherwise
