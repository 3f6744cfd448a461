"""What ported code imported from `langgraph_supervisor`: one agent that hands work to others."""

import re
from collections.abc import Sequence
from copy import copy
from inspect import signature
from typing import Any, Literal, TypeAlias
from uuid import NAMESPACE_OID, uuid4, uuid5

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage, convert_to_messages
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseTool, tool

from treadle.errors import ConfigError
from treadle.flows import Flow
from treadle.graph import END, START, CompiledGraph, FlowNode, Send, Task
from treadle.langchain.callbacks import config_for
from treadle.langchain.command import Command
from treadle.langchain.graphs import StateGraph
from treadle.langchain.handoffs import (
    METADATA_KEY_HANDOFF_DESTINATION,
    destinations_of,
    handoff_tool,
    in_tool_name,
    names_of,
)
from treadle.langchain.injection import ToolRuntime
from treadle.langchain.providers import init_chat_model
from treadle.langchain.react import _should_bind_tools, create_react_agent
from treadle.langchain.reducer import MessagesState
from treadle.langchain.remote import RemoteGraph
from treadle.langchain.runnables import invoking, patch_configurable
from treadle.langchain.tool_node import ToolNode

__all__ = [
    "METADATA_KEY_HANDOFF_DESTINATION",
    "METADATA_KEY_IS_HANDOFF_BACK",
    "AgentNameMode",
    "OutputMode",
    "create_forward_message_tool",
    "create_handoff_back_messages",
    "create_handoff_tool",
    "create_supervisor",
    "with_agent_name",
]

OutputMode: TypeAlias = Literal["full_history", "last_message"]
"""Whether a supervisor's history gets all of an agent's messages, or only its last."""
AgentNameMode: TypeAlias = Literal["inline"]
"""How a model is shown who wrote each reply. `inline` puts the name in the reply's text."""
METADATA_KEY_IS_HANDOFF_BACK = "__is_handoff_back"
"""The key of `response_metadata` that marks the messages of a handoff back to the supervisor."""

_ALWAYS_ONE_CALL = ("o3", "o3-mini", "o4-mini")
"""These models refuse the setting `parallel_tool_calls`."""
_SIGNED = re.compile(r"\s*<name>[^<]*</name>\s*<content>(.*)</content>\s*", re.DOTALL)


def create_supervisor(
    agents: Sequence[Any],
    *,
    model: Any,
    tools: Sequence[Any] | ToolNode | None = None,
    parallel_tool_calls: bool = False,
    state_schema: Any = None,
    context_schema: Any = None,
    output_mode: OutputMode = "last_message",
    add_handoff_messages: bool = True,
    handoff_tool_prefix: str | None = None,
    add_handoff_back_messages: bool | None = None,
    supervisor_name: str = "supervisor",
    include_agent_name: AgentNameMode | None = None,
    config_schema: Any = None,
    **options: Any,
) -> StateGraph:
    """The team's graph, still to be compiled. `prompt` and other `options` go to `create_react_agent`."""
    if output_mode not in ("full_history", "last_message"):
        raise ConfigError(f"output_mode must be 'full_history' or 'last_message', not {output_mode!r}.")
    names = names_of(agents)
    node = _with_handoffs(tools, names, handoff_tool_prefix, add_handoff_messages)
    model = _bound(model, [*node.tools_by_name.values()], parallel_tool_calls)
    model = with_agent_name(model, include_agent_name) if include_agent_name else model
    # In "v1" one task runs all of a reply's calls, so that several handoffs go up together.
    supervisor = create_react_agent(
        model, node, name=supervisor_name, state_schema=state_schema, version="v1", **options
    )
    default = MessagesState if options.get("response_format") is None else _AnsweredState
    builder = StateGraph(state_schema or default, context_schema or config_schema)
    builder.add_node(supervisor_name, supervisor, destinations=(*names, END)).add_edge(START, supervisor_name)
    hands_back = add_handoff_messages if add_handoff_back_messages is None else add_handoff_back_messages
    for agent in agents:
        builder.add_node(agent.name, _Worker(agent, output_mode, supervisor_name if hands_back else None))
        builder.add_edge(agent.name, supervisor_name)
    return builder


class _AnsweredState(MessagesState):
    structured_response: Any


def _with_handoffs(tools: Any, names: list[str], prefix: str | None, add_messages: bool) -> ToolNode:
    node = copy(tools) if isinstance(tools, ToolNode) else ToolNode(tools or ())
    if reached := destinations_of(node.tools_by_name.values()):
        if missing := [name for name in names if name not in reached]:
            raise ConfigError(
                f"No handoff tool leads to {', '.join(missing)}. Give one for each agent, or none."
            )
        return node
    prefix = "transfer_to_" if prefix is None else prefix
    made = [
        create_handoff_tool(
            agent_name=name, name=prefix + in_tool_name(name), add_handoff_messages=add_messages
        )
        for name in names
    ]
    node.tools_by_name = {**node.tools_by_name, **{each.name: each for each in made}}
    return node


def _bound(model: Any, tools: list[BaseTool], parallel_tool_calls: bool) -> Any:
    model = init_chat_model(model) if isinstance(model, str) else model
    if not isinstance(model, BaseChatModel):
        return model.bind_tools(tools) if _should_bind_tools(model, tools) else model
    has_setting = "parallel_tool_calls" in signature(model.bind_tools).parameters
    if has_setting and getattr(model, "model_name", None) not in _ALWAYS_ONE_CALL:
        return model.bind_tools(tools, parallel_tool_calls=parallel_tool_calls)
    return model.bind_tools(tools)


class _Worker(FlowNode):
    def __init__(self, agent: Any, output_mode: OutputMode, hands_back_to: str | None) -> None:
        self._agent, self._output_mode, self._hands_back_to = agent, output_mode, hands_back_to
        self.graphs = {agent.name: agent} if isinstance(agent, CompiledGraph) else {}

    def flow(self, state: Any, task: Task) -> Flow[Any]:
        config = config_for(task)
        if isinstance(self._agent, RemoteGraph) and (thread_id := config["configurable"].get("thread_id")):
            # Workers on one server must not share a thread.
            own = uuid5(NAMESPACE_OID, f"{thread_id}/{self._agent.name}")
            config = patch_configurable(config, {"thread_id": str(own)})
        output = yield from invoking(self._agent, state, config)
        messages = output["messages"]
        if self._output_mode == "last_message":
            start = len(messages) - 1
            while start > 0 and isinstance(messages[start], ToolMessage):  # Results need their call.
                start -= 1
            messages = messages[start:]
        closing = (
            create_handoff_back_messages(self._agent.name, self._hands_back_to) if self._hands_back_to else ()
        )
        return {**output, "messages": [*messages, *closing]}


def create_handoff_tool(
    *,
    agent_name: str,
    name: str | None = None,
    description: str | None = None,
    add_handoff_messages: bool = True,
) -> BaseTool:
    """A tool that gives an agent the conversation. In one of several calls, the agent sees only its own."""

    def hand_over(state: Any, receipt: ToolMessage) -> Any:
        receipt.response_metadata[METADATA_KEY_HANDOFF_DESTINATION] = agent_name
        values = {key: value for key, value in dict(state).items() if key != "remaining_steps"}
        *earlier, reply = values["messages"]
        is_alone = len(reply.tool_calls) == 1
        handoff = [reply if is_alone else _with_only(reply, receipt.tool_call_id), receipt]
        values["messages"] = [*earlier, *handoff] if add_handoff_messages else earlier
        if is_alone:
            return Command(graph=Command.PARENT, goto=agent_name, update=values)
        return Command(graph=Command.PARENT, goto=[Send(agent_name, values)])

    return handoff_tool(agent_name, name, description, hand_over)


def _with_only(reply: AIMessage, call_id: str) -> AIMessage:
    """The reply with one of its calls. Some providers repeat the calls among the content's blocks."""
    others = {call["id"] for call in reply.tool_calls} - {call_id}
    content = reply.content
    if isinstance(content, list):
        content = [
            b for b in content if isinstance(b, str) or others.isdisjoint((b.get("id"), b.get("call_id")))
        ]
    calls = [call for call in reply.tool_calls if call["id"] == call_id]
    return AIMessage(content, tool_calls=calls, name=reply.name, id=str(uuid4()))


def create_handoff_back_messages(agent_name: str, supervisor_name: str) -> tuple[AIMessage, ToolMessage]:
    """A call and its result, which tell the supervisor that an agent has finished."""
    name, call_id = f"transfer_back_to_{in_tool_name(supervisor_name)}", str(uuid4())
    call = AIMessage(
        f"Transferring back to {supervisor_name}",
        name=agent_name,
        tool_calls=[{"name": name, "args": {}, "id": call_id}],
    )
    receipt = ToolMessage(
        f"Successfully transferred back to {supervisor_name}", name=name, tool_call_id=call_id
    )
    for message in (call, receipt):
        message.response_metadata[METADATA_KEY_IS_HANDOFF_BACK] = True
    return call, receipt


def create_forward_message_tool(supervisor_name: str = "supervisor") -> BaseTool:
    """A tool with which a supervisor ends its turn by passing on an agent's latest message unchanged."""

    @tool
    def forward_message(from_agent: str, runtime: ToolRuntime) -> Any:
        """Give the user an agent's latest message, word for word, as your final answer."""
        replies = {
            message.name.lower(): message
            for message in dict(runtime.state)["messages"]
            if isinstance(message, AIMessage)
            and message.name
            and not message.response_metadata.get(METADATA_KEY_IS_HANDOFF_BACK)
        }
        if from_agent.lower() not in replies:
            return f"{from_agent} has said nothing. These agents have: {', '.join(replies)}."
        forwarded = AIMessage(replies[from_agent.lower()].content, name=supervisor_name)
        return Command(graph=Command.PARENT, goto=END, update={"messages": [forwarded]})

    return forward_message


def with_agent_name(model: Any, agent_name_mode: AgentNameMode) -> Any:
    """The model, shown in each reply's text who wrote it, for providers that drop a message's `name`."""
    if agent_name_mode != "inline":
        raise ConfigError(f"The only way to include agents' names is 'inline', not {agent_name_mode!r}.")
    return RunnableLambda(_signed) | model | RunnableLambda(_unsigned)


def _signed(messages: Any) -> list[Any]:
    return [
        _with_text(message, f"<name>{message.name}</name><content>{message.text}</content>")
        if isinstance(message, AIMessage) and message.name
        else message
        for message in convert_to_messages(messages)
    ]


def _unsigned(reply: AIMessage) -> AIMessage:
    """A model may imitate the form in which it is shown the others' replies."""
    match = _SIGNED.fullmatch(reply.text)
    return _with_text(reply, match[1]) if match else reply


def _with_text(message: AIMessage, text: str) -> AIMessage:
    if isinstance(message.content, str):
        return message.model_copy(update={"content": text})
    others = [block for block in message.content if isinstance(block, dict) and block.get("type") != "text"]
    # Anthropic needs a reply's thinking to come first.
    thinking = [block for block in others if "thinking" in block.get("type", "")]
    blocks = [
        *thinking,
        *([{"type": "text", "text": text}] if text else []),
        *(b for b in others if b not in thinking),
    ]
    return message.model_copy(update={"content": blocks})
