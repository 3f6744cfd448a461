"""The programs that are timed, each written once for both libraries.

A program is a generator of trials. It sets up, untimed, and yields a function; only the call is timed.
"""

import asyncio
import operator
import random
import zlib
from functools import partial
from itertools import count
from typing import Annotated, TypedDict

from benchmarks.libraries import LANGGRAPH, PORTED, TREADLE

MESSAGE_BYTES = 500


def thread(number):
    return {"configurable": {"thread_id": f"thread-{number}"}, "recursion_limit": 100_000}


def outcome(state):
    """A final state in a form that can be compared across libraries and processes."""
    if "messages" not in state:
        return state
    transcript = "\n".join(f"{message.type}: {message.content}" for message in state["messages"])
    return {"messages": len(state["messages"]), "checksum": zlib.crc32(transcript.encode())}


class Counter(TypedDict):
    count: int


def counter_graph(lib, steps, saver=None):
    def increment(state):
        return {"count": state["count"] + 1}

    def route(state):
        return "increment" if state["count"] < steps else lib.END

    builder = lib.StateGraph(Counter)
    builder.add_node("increment", increment)
    builder.add_edge(lib.START, "increment")
    builder.add_conditional_edges("increment", route)
    return builder.compile(checkpointer=saver)


def counter(lib, steps, folder):
    graph = counter_graph(lib, steps)
    while True:
        yield partial(graph.invoke, {"count": 0}, {"recursion_limit": 100_000})


def counter_on_burr(steps, folder):
    from burr.core import ApplicationBuilder, Condition, action, default

    @action(reads=["count"], writes=["count"])
    def increment(state):
        return state.update(count=state["count"] + 1)

    @action(reads=[], writes=[])
    def done(state):
        return state

    def run(application):
        *_, state = application.run(halt_after=["done"])
        return {"count": state["count"]}

    # A function, because Burr's `expr` evaluates text and is slower.
    unfinished = Condition.lmda(lambda state: state["count"] < steps, ["count"])
    while True:
        builder = ApplicationBuilder().with_actions(increment=increment, done=done)
        builder.with_transitions(("increment", "increment", unfinished), ("increment", "done", default))
        yield partial(run, builder.with_state(count=0).with_entrypoint("increment").build())


def counter_on_sqlite(lib, steps, folder):
    with lib.sqlite_saver(folder / "threads.db") as saver:
        graph = counter_graph(lib, steps, saver)
        for number in count():
            yield partial(graph.invoke, {"count": 0}, thread(number))


class Batch(TypedDict):
    size: int
    results: Annotated[list[int], operator.add]


class Job(TypedDict):
    value: int
    results: Annotated[list[int], operator.add]


def fan_out_graph(lib, worker, saver=None):
    def fan_out(state):
        return [lib.Send("work", {"value": value}) for value in range(state["size"])]

    builder = lib.StateGraph(Batch)
    builder.add_node("work", worker)
    builder.add_conditional_edges(lib.START, fan_out)
    builder.add_edge("work", lib.END)
    return builder.compile(checkpointer=saver)


def awaited(runner, graph, *arguments):
    return lambda: runner.get_loop().run_until_complete(graph.ainvoke(*arguments))


def sends(lib, size, folder):
    async def square(state):
        return {"results": [state["value"] ** 2]}

    graph = fan_out_graph(lib, square)
    with asyncio.Runner() as runner:
        while True:
            yield awaited(runner, graph, {"size": size})


def subgraphs(lib, size, folder):
    async def increment(state):
        return {"value": state["value"] + 1}

    async def report(state):
        return {"results": [state["value"]]}

    child = lib.StateGraph(Job)
    child.add_sequence([*((f"step_{number}", increment) for number in range(9)), ("report", report)])
    child.add_edge(lib.START, "step_0")
    with asyncio.Runner() as runner:
        while True:
            graph = fan_out_graph(lib, child.compile(), lib.InMemorySaver())
            yield awaited(runner, graph, {"size": size}, thread(0))


def agent(lib, round_trips, folder):
    @lib.tool
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    def respond(messages):
        done = len(messages) // 2
        if done == round_trips:
            return lib.AIMessage(f"The last sum was {messages[-1].content}.")
        call = {"name": "add", "args": {"a": done, "b": 1}, "id": f"call_{done}"}
        return lib.AIMessage("", tool_calls=[call])

    while True:
        graph = lib.create_agent(lib.scripted_model(respond), [add], checkpointer=lib.InMemorySaver())
        yield partial(graph.invoke, {"messages": [("user", "Count upwards.")]}, thread(0))


def text(position):
    """Each message differs, so that no library gains by storing a repeated text once."""
    return random.Random(position).randbytes(MESSAGE_BYTES // 2).hex()


def chat_graph(lib, saver, schema=None):
    def reply(state):
        return {"messages": [lib.AIMessage(text(len(state["messages"])))]}

    builder = lib.StateGraph(schema or lib.MessagesState)
    builder.add_node("reply", reply)
    builder.add_edge(lib.START, "reply")
    return builder.compile(checkpointer=saver)


def said(lib, start, stop):
    """The input that adds a conversation's messages from position `start` to `stop`."""
    kinds = (lib.HumanMessage, lib.AIMessage)
    return {"messages": [kinds[position % 2](text(position)) for position in range(start, stop)]}


def lengths(history):
    """Turns lengthen the history, so a thread is left once it has grown by a tenth."""
    return range(history, history + history // 10 + 1, 2)


def turns(lib, graph, history):
    for number in count():
        graph.invoke(said(lib, 0, history - 1), thread(number))
        for length in lengths(history):
            yield partial(graph.invoke, said(lib, length, length + 1), thread(number))


def chat(lib, history, folder, schema=None):
    with lib.sqlite_saver(folder / "threads.db") as saver:
        yield from turns(lib, chat_graph(lib, saver, schema), history)


def langchain_chat(lib, history, folder):
    """The chat with LangChain's messages on both sides, and a LangChain model that reads them all."""
    lib = PORTED if lib is TREADLE else lib
    model = lib.scripted_model(lambda messages: lib.AIMessage(text(len(messages))))
    builder = lib.StateGraph(lib.MessagesState)
    builder.add_node("reply", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_edge(lib.START, "reply")
    with lib.sqlite_saver(folder / "threads.db") as saver:
        yield from turns(lib, builder.compile(checkpointer=saver), history)


def chat_on_delta_channel(history, folder):
    from langgraph.channels import DeltaChannel
    from langgraph.graph import add_messages

    def add_batches(messages, writes):
        return add_messages(messages, [message for write in writes for message in write])

    class State(TypedDict):
        messages: Annotated[list, DeltaChannel(add_batches)]

    return chat(LANGGRAPH, history, folder, State)
