"""From the options of `treadle chat` to a conversation: which graph, which model, which thread."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path

from treadle.agents import LLMNode
from treadle.cli.chat.conversation import Conversation, new_thread_id
from treadle.cli.options import resolve_db, stored
from treadle.cli.targets import load_target, project_targets, ready_made
from treadle.errors import ConfigError, MissingExtraError
from treadle.graph import GraphInfo
from treadle.mcp.tools import mcp_tools
from treadle.models import init_chat_model
from treadle.storage.savers import open_saver
from treadle.storage.sql.database import is_postgres


@contextmanager
def open_conversation(
    target: str | None, model: str | None, thread: str | None, db: str | None, mcp: Path | None
) -> Iterator[Conversation]:
    if model is not None:
        model = init_chat_model(model).name
    target = target or _agent_of(thread, db)
    with mcp_tools(mcp) if mcp else nullcontext(()) as tools:
        name, graph = load_target(target, tools, model)
        _check_chats(target, graph.describe())
        why = None
        if model is None and (target in ready_made().NAMES or _lacks_model(graph.describe())):
            model, why = _default_model()
        with stored(graph if graph.describe().name else graph.with_storage(name=name), db) as graph:
            yield Conversation(graph, thread or new_thread_id(), model, why, _command(target, db, mcp))


def _check_chats(target: str, graph: GraphInfo) -> None:
    if graph.input_keys and "messages" not in graph.input_keys:
        raise ConfigError(
            f"{target} has no 'messages' in its input, so it cannot chat. Build it on MessagesState, "
            "or give it JSON in the inspector of `treadle serve`."
        )


def _command(target: str, db: str | None, mcp: Path | None) -> str:
    command = ["treadle", "chat", *([target] if target != "assistant" or project_targets() else [])]
    if db and db != os.environ.get("TREADLE_DB"):
        command += ["--db", "URL" if is_postgres(db) else db]  # A URL may hold a password.
    if mcp:
        command += ["--mcp", str(mcp)]
    return shlex.join(command)


def _agent_of(thread_id: str | None, db: str | None) -> str:
    """With no TARGET, a thread goes on with the agent that it had, and a new one gets the project's first."""
    in_project = list(project_targets())
    if thread_id:
        with open_saver(resolve_db(db)) as saver:
            thread = saver.get_thread(thread_id)
        if thread and thread.graph in (*in_project, *ready_made().NAMES):
            return str(thread.graph)
        for name in in_project if thread else ():
            if thread and load_target(name)[1].name == thread.graph:
                return name
        if thread and thread.graph:
            raise ConfigError(
                f"Thread {thread_id!r} belongs to the graph {thread.graph!r}. "
                "Name it, as in: treadle chat file.py:attribute --thread ID"
            )
    return next(iter(in_project), "assistant")


def _lacks_model(graph: GraphInfo) -> bool:
    """Whether the graph calls models and leaves it to each run to name one."""
    actions = (node.action for inner in graph.walk() for node in inner.nodes.values())
    models = [action.model for action in actions if isinstance(action, LLMNode)]
    return bool(models) and not any(models) and "model" not in graph.config.get("configurable", {})


def _default_model() -> tuple[str, str]:
    """The model, and why it was chosen."""
    model: str = ready_made().default_model()
    provider = model.partition(":")[0]
    if os.environ.get("TREADLE_MODEL"):
        return init_chat_model(model).name, "TREADLE_MODEL names it"
    if provider != "local":
        return model, f"{provider.upper()}_API_KEY is set"
    if not (find_spec("torch") and find_spec("transformers")):
        raise MissingExtraError(
            "There is no model to talk to. Set ANTHROPIC_API_KEY or OPENAI_API_KEY, give --model, or install "
            "the 'local' extra, which needs no key. In Treadle's folder, run: pip install '.[local]'"
        )
    return model, "no API key is set"
