"""Shorthands for testing agents."""

from treadle import AIMessage, InMemorySaver, PostgresSaver, SqliteSaver, create_agent
from treadle.testing import ScriptedModel

THREAD = {"configurable": {"thread_id": "t"}}


def calling(*calls, **fields):
    """A reply that makes these calls, each a name or (name, arguments)."""
    pairs = [(call, {}) if isinstance(call, str) else call for call in calls]
    return AIMessage(tool_calls=[{"name": name, "args": args} for name, args in pairs], **fields)


def scripted(replies, tools=(), **options):
    """An agent on an in-memory saver, and its model."""
    model = ScriptedModel(replies)
    return create_agent(model, tools, **{"checkpointer": InMemorySaver(), **options}), model


def member(name, replies, tools=(), **options):
    return create_agent(ScriptedModel(replies), tools, name=name, **options)


def results(state):
    return [message for message in state["messages"] if message.type == "tool"]


def texts(messages):
    return [message.text for message in messages]


def assert_every_call_is_answered(messages):
    """In the transcript itself, and not only in a repaired request."""
    remaining = iter(messages)
    for message in remaining:
        assert message.type != "tool"
        asked = sorted(call.id for call in getattr(message, "tool_calls", ()))
        assert sorted(next(remaining).tool_call_id for _ in asked) == asked


def short_lived_saver(db):
    """For a process that is about to be killed, so that its threads are soon free."""
    return (PostgresSaver if "://" in db else SqliteSaver)(db, lease_seconds=1)
