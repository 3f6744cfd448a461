"""A shop's support team to explore in the inspector. Its models follow a script, so it needs no key.

    treadle serve examples/inspector_demo.py:support

Then send: "My kettle from order 1042 arrived cracked. Can I get a refund?"
"""

import json
import re

from treadle import AIMessage, Command, InMemorySaver, create_agent, create_swarm, handoff, tool
from treadle.testing import ScriptedModel

ORDERS = {
    "1042": {"item": "Gooseneck kettle", "status": "Delivered", "paid": 64.0},
    "2210": {"item": "Burr grinder", "status": "In transit", "paid": 129.0},
    "3377": {"item": "Pour-over set", "status": "Delivered", "paid": 38.5},
}


@tool
def find_order(order_id: str) -> dict:
    """Look up an order."""
    if order_id not in ORDERS:
        raise ValueError(f"There is no order {order_id}.")
    return {"order_id": order_id, **ORDERS[order_id]}


@tool(needs_approval=True)
def refund(order_id: str, amount: float) -> str:
    """Pay money back to the customer."""
    return f"Refunded ${amount:.2f} for order {order_id}"


def question(messages):
    return next(message.text for message in reversed(messages) if message.type == "human")


def wants_refund(messages):
    return re.search("refund|money back", question(messages), re.IGNORECASE)


def triage_script(messages):
    if re.search(r"\d{4}", question(messages)):
        return "", ("transfer_to_orders", {})
    return "I can **track** an order or **refund** it. Which is yours: `1042`, `2210` or `3377`?", None


def orders_script(messages):
    last, number = messages[-1], re.search(r"\d{4}", question(messages))
    if number is None:
        return "", ("transfer_to_triage", {})
    if last.name != "find_order":
        return "", ("find_order", {"order_id": number[0]})
    if last.status == "error":
        return f"I cannot find order **{number[0]}**. Could you check the number?", None
    order = json.loads(last.text)
    table = (
        "| Order | Item | Status | Paid |\n|---|---|---|--:|\n"
        f"| {order['order_id']} | {order['item']} | {order['status']} | ${order['paid']:.2f} |"
    )
    if wants_refund(messages):
        return f"I found it, and it is within the **30-day** return window.\n\n{table}", (
            "transfer_to_billing",
            {},
        )
    return f"Here is where your order stands.\n\n{table}", None


def billing_script(messages):
    last = messages[-1]
    if last.type == "human":
        return "", ("transfer_to_triage", {})
    if last.name != "refund":
        order = json.loads(next(each.text for each in reversed(messages) if each.name == "find_order"))
        arguments = {"order_id": order["order_id"], "amount": order["paid"]}
        return "Sorry about that. I will refund it in full once a colleague signs off.", ("refund", arguments)
    if not last.text.startswith("Refunded"):
        return "The refund was not approved, so nothing has been paid back.", None
    return (
        f"**{last.text}.**\n\n- It reaches your card in 3 to 5 days.\n- You need not send anything back.",
        None,
    )


def scripted(script):
    """A model that plays a script, and counts four characters as a token."""

    def reply(request):
        text, call = script(request.messages)
        calls = [{"name": call[0], "args": call[1]}] if call else []
        read, written = sum(len(message.text) for message in request), len(text) + len(str(calls))
        return AIMessage(
            text, tool_calls=calls, usage={"input_tokens": read // 4, "output_tokens": written // 4}
        )

    return ScriptedModel(reply, delay=0.4)  # Slow enough to watch.


support = create_swarm(
    [
        create_agent(scripted(triage_script), [handoff("orders")], name="triage"),
        create_agent(
            scripted(orders_script), [find_order, handoff("billing"), handoff("triage")], name="orders"
        ),
        create_agent(scripted(billing_script), [refund, handoff("triage")], name="billing"),
    ],
    name="support",
)

if __name__ == "__main__":
    team, config = support.with_storage(InMemorySaver()), {"configurable": {"thread_id": "1"}}
    paused = team.invoke({"messages": "Order 1042 arrived cracked. Can I get a refund?"}, config)
    print("Waiting for:", paused["__interrupt__"][0].value)
    print(team.invoke(Command(resume={"type": "approve"}), config)["messages"][-1].text)
