from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command

from tests.support.fake_provider import Reply

from .graph import workflow


def sorting(verdict):
    def reply(request):
        return (
            Reply(calls=[("Sorting", {"verdict": verdict})])
            if "tools" in request.body
            else f'{{"verdict": "{verdict}"}}'
        )

    return reply


def run(provider):
    drafts = [Reply(calls=[("send", {"to": "bo", "text": text})]) for text in ("No.", "No, thank you.")]
    provider.script(
        sorting("ignore"), sorting("answer"), *drafts, Reply(calls=[("Finished", {"finished": True})])
    )
    edit = {"type": "edit", "args": {"action": "send", "args": {"to": "bo", "text": "Another day."}}}
    with SqliteSaver.from_conn_string(":memory:") as saver:
        store = InMemoryStore()
        graph = workflow.compile(checkpointer=saver, store=store)
        results = [graph.invoke({"mail": {"text": "Buy now"}}, {"configurable": {"thread_id": "spam"}})]
        config = {"configurable": {"thread_id": "lunch"}}
        for given in (
            {"mail": {"text": "Lunch?"}},
            Command(resume=[{"type": "response", "args": "Be kind."}]),
        ):
            results.append(list(graph.stream(given, config)))
            state = graph.get_state(config, subgraphs=True)
            results.append((state.next, state.interrupts, state.tasks[0].state.values))
        results.append(graph.invoke(Command(resume=[edit]), config))
        return results, [item.value for item in store.search(("mail",))], graph.get_state(config).values
