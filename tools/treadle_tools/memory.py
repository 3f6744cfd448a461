"""Facts that outlast a thread, kept in the graph's store."""

from hashlib import sha256

from treadle import BaseStore, ToolRuntime

MAX_FACT = 1000
MAX_RECALLED = 10


def remember(fact: str, runtime: ToolRuntime) -> str:
    """Save a fact for later conversations.

    Args:
        fact: One full sentence.
    """
    fact = " ".join(fact.split())
    if not 0 < len(fact) <= MAX_FACT:
        raise ValueError(f"A fact has 1 to {MAX_FACT} characters, not {len(fact)}.")
    # The key comes from the fact, so saving it again makes no second copy.
    key = sha256(fact.casefold().encode(errors="replace")).hexdigest()[:16]
    _store(runtime).put(_namespace(runtime), key, {"text": fact})
    return "Saved."


def recall(topic: str, runtime: ToolRuntime) -> str:
    """Look up facts that were saved in earlier conversations.

    Args:
        topic: Words to look for.
    """
    items = _store(runtime).search(_namespace(runtime), query=topic, limit=MAX_RECALLED)
    found = [item for item in items if item.score is not None]
    newest = [] if found else _store(runtime).search(_namespace(runtime), limit=MAX_RECALLED)
    lines = [f"{item.updated_at:%Y-%m-%d}: {item.value['text']}" for item in found or newest]
    return "\n".join(["Nothing has those words. The newest facts are:", *lines] if newest else lines) or (
        "Nothing has been saved."
    )


def _store(runtime: ToolRuntime) -> BaseStore:
    if runtime.store is None:
        raise RuntimeError("This agent has no long-term memory. Build it with store=.")
    store: BaseStore = runtime.store
    return store


def _namespace(runtime: ToolRuntime) -> tuple[str, str]:
    return "memories", str(runtime.config.get("configurable", {}).get("user_id") or "default")
