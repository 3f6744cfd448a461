"""Real processes that start quickly, and the chat that most scenarios give them."""

import sys
from contextlib import contextmanager

from tests.support.forking import forking_with
from treadle import AIMessage, ChatModel, PostgresSaver, SqliteSaver, create_agent
from treadle.storage.sql.database import is_postgres

PATIENCE = 600

context = forking_with(
    "psycopg", "psycopg_pool", "treadle.models.schema", __name__, *({"pytest"} & sys.modules.keys())
)


class Worker:
    """Runs `work(pipe, *args)` in another process."""

    def __init__(self, work, *args):
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=work, args=(theirs, *args), daemon=True)
        self.process.start()
        theirs.close()

    def hear(self):
        assert self.pipe.poll(PATIENCE), "a worker went silent"
        return self.pipe.recv()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def outcome_of(work, *args):
    with Worker(work, *args) as worker:
        return worker.hear()


@contextmanager
def crowd(size, work, *args):
    """Workers that run `work(pipe, number, barrier, *args)`."""
    barrier = context.Barrier(size, timeout=PATIENCE)
    workers = [Worker(work, number, barrier, *args) for number in range(size)]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.__exit__()


def saver_on(db, lease=None):
    """A `lease` of None is the default one."""
    return (PostgresSaver if is_postgres(db) else SqliteSaver)(
        db, **({"lease_seconds": lease} if lease else {})
    )


def on(thread_id):
    return {"configurable": {"thread_id": thread_id}}


class Rule(ChatModel):
    """Replies by a function of the request. Unlike ScriptedModel, it keeps nothing."""

    def __init__(self, rule):
        self._rule = rule

    def reply(self, request, tokens):
        yield from ()
        return self._rule(request)


def chat(saver=None):
    """An agent that says each message backwards."""
    model = Rule(lambda request: AIMessage(request[-1].text[::-1]))
    return create_agent(model, [], name="mirror", system_prompt="Say it backwards.", checkpointer=saver)


def turns_of(graph, thread_id):
    """What the user said, having checked that each message is followed by its reply."""
    messages = graph.get_state(on(thread_id)).values["messages"]
    said = [message.text for message in messages[::2]]
    assert [message.text[::-1] for message in messages[1::2]] == said, "a message lacks its reply"
    return said
