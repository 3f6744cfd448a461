from operator import itemgetter

from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

from tests.support.fake_provider import Reply

from .graph import build


def respond(request):
    if "tools" in request.body and request.body["messages"][-1]["role"] == "user":
        return Reply(calls=[(request.body["tools"][0]["function"]["name"], {"symbol": "ACME"})])
    return Reply(f"Heard {request.last_text[-50:]}", reasoning="Weighing it." * ("thinking" in request.body))


def opening(ticker):
    return {"messages": [("human", ticker)], "ticker": ticker, "debate": {"history": "", "count": 0}}


def run(provider):
    provider.default = respond
    deep = ChatAnthropic(
        model="claude-haiku-4-5", max_tokens=2000, thinking={"type": "enabled", "budget_tokens": 1024}
    )
    graph = build(ChatOpenAI(model="gpt-4.1"), deep)
    trace = list(graph.stream(opening("ACME"), stream_mode="values", config={"recursion_limit": 100}))
    chain = opening | graph | itemgetter("decision")
    return trace, trace[-1]["messages"][-1].pretty_repr(), chain.batch(["ACME", "BOLT"])
