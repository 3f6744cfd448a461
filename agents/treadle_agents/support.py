"""A swarm that serves the customers of a sample shop."""

import os
from collections.abc import Iterable
from typing import Any

from treadle import Agent, Budget, ChatModel, create_agent, create_swarm, handoff
from treadle_agents.defaults import default_model, window_for
from treadle_tools import Shop, current_time

SHARED = """\
You work in customer support at a sample kitchen shop, whose orders are numbered 1001 to 1006. Be warm
and brief, and say only what your tools confirm. Hand over at once what is a colleague's job."""

ROLES = {
    "triage": "Greets customers and finds out what they need.",
    "orders": "Finds orders, and explains their status and tracking.",
    "refunds": "Refunds orders that are lost, damaged, or returned within 30 days, after looking them up.",
}


def create_support(
    model: ChatModel | str | None = None,
    tools: Iterable[Any] = (),
    *,
    database: str | os.PathLike[str] | None = None,
) -> Agent:
    """A support team over the sample shop in `database`. Each of its agents also gets `tools`."""
    model, shop, extra = model or default_model(), Shop(database), list(tools)
    lookups = [shop.find_orders, shop.get_order, current_time]
    own: dict[str, list[Any]] = {"triage": [], "orders": lookups, "refunds": [*lookups, shop.refund]}
    agents = [
        create_agent(
            model,
            [
                *own[name],
                *(handoff(other, description=ROLES[other]) for other in ROLES if other != name),
                *extra,
            ],
            name=name,
            system_prompt=f"{SHARED}\nYou are the {name} agent. Your job: {role}",
            max_context_tokens=window_for(model),
        )
        for name, role in ROLES.items()
    ]
    return create_swarm(
        agents,
        name="support",
        description="Customer support for a sample shop: orders, tracking and refunds.",
        budget=Budget(model_calls=25),
    )
