import json

from langgraph.checkpoint.memory import MemorySaver

from tests.support.fake_provider import Reply

from .graph import builder


def respond(request):
    body, last = request.body, request.last_text
    if "response_format" in body:
        is_clear = "Venice" in last
        return json.dumps({"is_clear": is_clear, "text": "Tides in Venice" if is_clear else "Where?"})
    if last == "Tides in Venice":
        return Reply(calls=[("Delegate", {"topic": "barriers"}), ("Delegate", {"topic": "floods"})])
    if last in ("barriers", "floods"):
        return Reply(calls=[("search", {"queries": [last]})])
    return f"After {len(body['messages'])} messages: {last[:60]}"


async def run(provider):
    provider.default = respond
    graph = builder.compile(checkpointer=MemorySaver())
    config = {"configurable": {"thread_id": "1"}, "metadata": {"owner": "ana"}}
    asked_back = await graph.ainvoke({"messages": [{"role": "user", "content": "Research tides."}]}, config)
    chunks = graph.astream({"messages": "In Venice."}, config, stream_mode="messages", subgraphs=True)
    shown = [(len(place), about["langgraph_node"], chunk.text) async for place, (chunk, about) in chunks]
    values = (await graph.aget_state(config)).values
    return asked_back, [each for each in shown if each[1] == "write"], values
