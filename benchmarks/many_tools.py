"""Model calls and tokens sent for one task, with and without tool search and code mode.

`python -m benchmarks.many_tools`

An agent has 300 tools, and must look at each of 150 orders and refund those that are late. The model is a
script that takes the shortest way that its tools allow, so this measures what each way costs, and not how
well a real model finds it. A token is counted as four characters, so no tokenizer need be downloaded.
"""

import json
from itertools import product
from typing import NamedTuple

from treadle import AIMessage, CodeMode, ToolSearch, create_agent, tool
from treadle.models.tokens import TokenCounter
from treadle.testing import ScriptedModel

THINGS = "account address basket campaign carrier contract coupon customer employee invoice lead meeting"
THINGS += " message note payment product project quote report review shipment supplier task ticket warehouse"
VERBS = "archive assign copy count create delete export find get list merge update"
QUERY = "list orders, get an order, refund an order"
CODE = "len([refund_order(id=id) for id in list_orders() if get_order(id=id)['days_late'] > 0])"


class Cost(NamedTuple):
    model_calls: int
    tokens: int
    largest_request: int


def _unneeded(verb, thing):
    def act(id: str, fields: list[str], reason: str = "") -> str:
        """Act.

        Args:
            id: The identifier of the record.
            fields: The fields to act on.
            reason: Why, for the audit log.
        """
        raise AssertionError("The task does not need this tool.")

    return tool(f"{verb}_{thing}", act, description=f"{verb.title()} a {thing} in the company's system.")


def _shop(records, size, refunded):
    def list_orders() -> list[int]:
        """List the ids of all orders."""
        return list(range(1000, 1000 + records))

    def get_order(id: int) -> dict:
        """Get an order, with its customer, items, total and days_late."""
        items = [{"sku": f"SKU-{id * n % 997}", "quantity": n} for n in (1, 2)]
        return {
            "id": id,
            "customer": f"C-{id * 7}",
            "items": items,
            "total": id % 90,
            "days_late": id % 5 // 4,
        }

    def refund_order(id: int) -> str:
        """Refund an order."""
        refunded.append(id)
        return "Refunded."

    others = [_unneeded(*pair) for pair in list(product(VERBS.split(), THINGS.split()))[: size - 3]]
    return [*map(tool, (list_orders, get_order, refund_order)), *others]


def _script(searches, codes, calls_in_a_reply):
    """Yields replies, and is sent the results of each. It uses only what it has been shown."""

    def calling(name, each):
        calls = [
            ("use_tool", {"name": name, "arguments": args}) if searches else (name, args) for args in each
        ]
        results = []
        for start in range(0, len(calls), calls_in_a_reply):
            results += yield calls[start : start + calls_in_a_reply]
        return results

    if searches:
        (found,) = yield [("search_tools", {"query": QUERY})]
        assert all(f'"{name}"' in found for name in ("list_orders", "get_order", "refund_order"))
    if codes:
        yield [("run_code", {"code": CODE})]
        return
    (ids,) = yield from calling("list_orders", [{}])
    orders = map(json.loads, (yield from calling("get_order", [{"id": id} for id in json.loads(ids)])))
    yield from calling("refund_order", [{"id": order["id"]} for order in orders if order["days_late"] > 0])


def measure(searches, codes, calls_in_a_reply, records=150, size=300):
    refunded, script = [], _script(searches, codes, calls_in_a_reply)

    def reply(request):
        asked = max((place for place, each in enumerate(request) if each.type == "ai"), default=None)
        try:
            calls = script.send(None if asked is None else [each.text for each in request[asked + 1 :]])
        except StopIteration:
            return "The late orders are refunded."
        assert {name for name, _ in calls} <= {each.name for each in request.tools}
        return AIMessage(tool_calls=[{"name": name, "args": args} for name, args in calls])

    tools, model = _shop(records, size, refunded), ScriptedModel(reply)
    middleware = [*([ToolSearch(tools)] if searches else []), *([CodeMode()] if codes else [])]
    agent = create_agent(model, [] if searches else tools, middleware=middleware)
    agent.invoke({"messages": "Refund every order that is late."})
    assert sorted(refunded) == [id for id in range(1000, 1000 + records) if id % 5 == 4]
    counter = TokenCounter(lambda text: (len(text) + 3) // 4)
    sizes = [counter.schemas(each) + sum(map(counter.message, each)) for each in model.requests]
    return Cost(len(sizes), sum(sizes), max(sizes))


def main():
    print("| Way | Model calls | Tokens sent | Largest request |\n|---|---|---|---|")
    for label, way in {
        "Neither, 10 calls in a reply": (False, False, 10),
        "Neither, all 150 in one reply": (False, False, 150),
        "Tool search, 10 calls in a reply": (True, False, 10),
        "Tool search, all 150 in one reply": (True, False, 150),
        "Code mode": (False, True, 1),
        "Both": (True, True, 1),
    }.items():
        print(f"| {label} | {' | '.join(f'{figure:,}' for figure in measure(*way))} |")


if __name__ == "__main__":
    main()
