from tests.support.fake_provider import Reply

from .graph import Context, graph

ASK = {"messages": [("user", "When is the next boat?")]}


async def run(provider):
    results = []
    for model in ("anthropic/claude-haiku-4-5", "openai/gpt-4.1"):
        calls = [("look_up", {"query": "north"}), ("look_up", {"q": 1}), ("sail", {})]
        provider.script(Reply("Let me see.", calls=calls), "At 9:05.")
        results.append(await graph.ainvoke(ASK, context=Context(model=model)))
        provider.script(Reply(calls=calls[:1]), "At five past nine.")
        chunks = graph.astream(ASK, context={"model": model, "most_results": 1}, stream_mode="messages")
        results.append(
            [(chunk, about["langgraph_node"], about.get("ls_provider")) async for chunk, about in chunks]
        )
    provider.default = lambda request: Reply(calls=calls[:1])
    results.append(await graph.ainvoke(ASK, {"recursion_limit": 4}, context=Context()))
    return results
