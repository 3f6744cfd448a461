from langchain_core.embeddings import Embeddings
from langgraph.checkpoint.memory import MemorySaver
from langgraph.store.memory import InMemoryStore

from tests.support.fake_provider import Reply

from .graph import builder


class Letters(Embeddings):
    def embed_documents(self, texts):
        return [self.embed_query(text) for text in texts]

    def embed_query(self, text):
        return [float(text.count(letter)) + 0.1 for letter in "tcz"]


async def run(provider):
    results = []
    for store in (InMemoryStore(), InMemoryStore(index={"embed": Letters(), "dims": 3, "fields": ["fact"]})):
        graph = builder.compile(store=store, checkpointer=MemorySaver())
        graph.name = "Notes"
        facts = [
            ("note_down", {"topic": "pet", "fact": "a cat"}),
            ("note_down", {"topic": "food", "fact": "pizza"}),
        ]
        provider.script(Reply(calls=facts), "Noted.", "You have a cat.", "I know nothing.")
        for thread, user, said in [(1, "ana", "I have a cat."), (2, "ana", "Hello?"), (3, "bo", "Hello?")]:
            config = {"thread_id": str(thread), "user_id": user}
            results.append(await graph.ainvoke({"messages": ("user", said)}, config))
    return results, [item.key for item in store.search(("notes", "ana"), query="zzz", limit=1)]
