"""A scripted LangChain model, and the small ported graphs that tests put it in."""

import json

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool

from treadle.langchain import START, MessagesState, StateGraph, ToolNode, tools_condition

THREAD = {"configurable": {"thread_id": "1"}}
USAGE = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}


def calling(*calls):
    return AIMessage(
        "", tool_calls=[{"name": n, "args": a, "id": f"call_{i}"} for i, (n, a) in enumerate(calls)]
    )


class Scripted(BaseChatModel):
    """It gives its replies in turn, and then the last again. It streams them word by word."""

    replies: list
    asked: list = []  # noqa: RUF012
    model: str = "scripted"

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self.bind(tools=[*map(convert_to_openai_tool, tools)], **options)

    def _next(self, messages, options):
        reply = self.replies[min(len(self.asked), len(self.replies) - 1)]
        self.asked.append((messages, options))
        return AIMessage(reply) if isinstance(reply, str) else reply

    def _generate(self, messages, stop=None, run_manager=None, **options):
        reply = self._next(messages, options).model_copy(update={"id": None, "usage_metadata": USAGE})
        return ChatResult(generations=[ChatGeneration(message=reply)])

    def _stream(self, messages, stop=None, run_manager=None, **options):
        reply = self._next(messages, options)
        for place, word in enumerate(reply.text.split()):
            yield ChatGenerationChunk(message=AIMessageChunk(" " * bool(place) + word))
        calls = [
            {"name": call["name"], "args": json.dumps(call["args"]), "id": call["id"], "index": index}
            for index, call in enumerate(reply.tool_calls)
        ]
        last = AIMessageChunk("", tool_call_chunks=calls, usage_metadata=USAGE, chunk_position="last")
        yield ChatGenerationChunk(message=last)


def one_node(action, schema=MessagesState, **options):
    return StateGraph(schema).add_node("node", action).add_edge(START, "node").compile(**options)


def tool_loop(model, tools, prompt="Help.", **options):
    def reply(state):
        return {"messages": [model.bind_tools(tools).invoke([("system", prompt), *state["messages"]])]}

    builder = StateGraph(MessagesState).add_node("model", reply).add_node(ToolNode(tools))
    builder.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge(
        "tools", "model"
    )
    return builder.compile(**options)
