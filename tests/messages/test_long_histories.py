"""`add_messages` remembers the ids of long histories. What it returns must never depend on that."""

import gc
from weakref import ref

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from treadle import AIMessage, HumanMessage, InMemorySaver, add_messages, create_agent
from treadle.testing import ScriptedModel

ids = st.integers(95, 110).map(str)
moves = st.tuples(st.sampled_from(["add", "fork", "edit in place"]), st.integers(0, 20), ids)


@seed(1)
@settings(max_examples=200, deadline=None, database=None)
@given(st.lists(moves, max_size=12))
def test_forks_and_edits_of_a_long_history_merge_by_id(script):
    histories = [[HumanMessage("old", id=str(number)) for number in range(100)]]
    for move, place, id in script:
        history = histories[place % len(histories)] if move == "fork" else histories[-1]
        message = AIMessage(f"new {len(histories)}", id=id)
        if move == "edit in place":
            if all(old.id != id for old in history):
                history[place + 1] = message
            continue
        before = history.copy()
        histories.append(add_messages(history, [message]))
        assert histories[-1] == list({each.id: each for each in [*before, message]}.values())
        assert history == before


def test_nothing_keeps_a_conversation_that_is_gone():
    agent = create_agent(ScriptedModel(["Noted."]), checkpointer=InMemorySaver())
    state = agent.invoke({"messages": ["Hello."] * 100}, {"configurable": {"thread_id": "t"}})
    messages = [*map(ref, state["messages"])]
    del agent, state
    gc.collect()
    assert [message() for message in messages] == [None] * 101
