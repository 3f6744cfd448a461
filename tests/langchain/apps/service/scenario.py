from uuid import uuid4

from langchain_core.callbacks import BaseCallbackHandler, UsageMetadataCallbackHandler
from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel import Pregel
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command

from tests.support.fake_provider import Reply

from .agents import assistant, chatbot

NODES = ("LangGraph", "check", "model", "tools", "refuse")


class Tree(BaseCallbackHandler):
    """The path of names down to each model and tool."""

    run_inline = True

    def __init__(self):
        self.paths, self.leaves = {None: ()}, []

    def on_chain_start(self, serialized, inputs, *, run_id, parent_run_id=None, name=None, **more):
        self.paths[run_id] = (*self.paths[parent_run_id], name)

    def on_chat_model_start(self, serialized, messages, *, parent_run_id=None, metadata=None, **more):
        self.leaves.append((*self.paths[parent_run_id], serialized["name"], metadata["langgraph_node"]))

    on_tool_start = on_chat_model_start


async def streamed(agent: CompiledStateGraph | Pregel, given, config):
    seen = []
    async for place, mode, data in agent.astream(
        given, config, stream_mode=["updates", "messages", "custom"], subgraphs=True
    ):
        seen.append(
            (place, mode, (data[0].type, data[0].text, data[1].get("tags")) if mode == "messages" else data)
        )
    return seen


def shown(event):
    data = (
        {key: value for key, value in event["data"].items() if key != "input"}
        if event["event"] != "on_custom_event"
        else event["data"]
    )
    return (
        event["event"],
        event["name"],
        event["metadata"].get("langgraph_node"),
        len(event["parent_ids"]),
        data,
    )


async def run(provider):
    tree, usage, run_id = Tree(), UsageMetadataCallbackHandler(), uuid4()
    config = RunnableConfig(configurable={"thread_id": "1", "user_id": "ana"}, callbacks=[tree, usage])
    async with AsyncSqliteSaver.from_conn_string(":memory:") as saver:
        await saver.setup()
        for agent in (assistant, chatbot):
            agent.checkpointer, agent.store = saver, InMemoryStore()
        calls = [("move", {"city": "Oslo"}), ("divide", {"a": 1, "b": 0}), ("divide", {"a": 1, "b": 4})]
        provider.script("safe", Reply(calls=calls), Reply(calls=[("book", {"seats": 2})]), "It is booked.")
        results = [
            await streamed(
                assistant, {"messages": [HumanMessage("Dinner in Oslo")]}, {**config, "run_id": run_id}
            )
        ]
        results.append([task.interrupts for task in (await assistant.aget_state(config)).tasks])
        results.append(
            await assistant.ainvoke(Command(resume="Yes"), config, stream_mode=["updates", "values"])
        )

        provider.script(
            "safe", Reply(calls=[("forecast", {"days": 2, "city": "Rome"})]), "It is sunny.", "unsafe"
        )
        for said in ("Weather?", "Something bad"):
            events = assistant.astream_events({"messages": [HumanMessage(said)]}, config, version="v2")
            results.append(
                [shown(e) async for e in events if "chain" not in e["event"] or e["name"] in NODES]
            )

        provider.script("safe", Reply(calls=calls[2:]))
        results.append(await assistant.ainvoke({"messages": "Again"}, {**config, "recursion_limit": 3}))

        other = {"configurable": {"thread_id": "2"}}
        results.append(await chatbot.ainvoke({"messages": [HumanMessage("One")]}, other))
        results.append(await streamed(chatbot, {"messages": [HumanMessage("Two")]}, other))
    return results, sorted(tree.leaves), tree.paths[run_id], usage.usage_metadata
