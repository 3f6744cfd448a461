"""A thread of one graph, as the chat sees it."""

import secrets
import shlex
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any

from treadle.graph import CompiledGraph, Config, Event, Interrupt, StateSnapshot
from treadle.messages import AnyMessage, to_messages


@dataclass
class Conversation:
    graph: CompiledGraph
    thread_id: str
    model: str | None
    """None leaves the choice to the graph."""
    why_model: str | None
    """Why that model was chosen, if the user did not name it."""
    command: str
    """The command that opened this, less its thread and model."""

    @property
    def config(self) -> Config:
        return {
            "configurable": {"thread_id": self.thread_id, **({"model": self.model} if self.model else {})}
        }

    def state(self) -> StateSnapshot:
        return self.graph.get_state(self.config)

    def messages(self) -> list[AnyMessage]:
        """The thread's messages, with those of an agent that stopped in the middle of the conversation."""
        return _deepest(self.graph.get_state(self.config, subgraphs=True))

    def events(self, given: Any) -> Generator[Event, None, None]:
        return self.graph.events(given, self.config)

    def is_steered(self) -> bool:
        """Whether messages from `steer` wait for a run."""
        return bool(self.graph.waiting_steers(self.config))

    def reopening(self) -> str:
        """The command that goes on with this thread."""
        model = ["--model", self.model] if self.model and not self.why_model else []
        return f"{self.command} {shlex.join([*model, '--thread', self.thread_id])}"


def new_thread_id() -> str:
    return secrets.token_hex(4)


def messages_of(values: Any) -> list[AnyMessage]:
    return list(to_messages(values.get("messages") or [])) if isinstance(values, Mapping) else []


def _deepest(state: StateSnapshot) -> list[AnyMessage]:
    own = messages_of(state.values)
    for task in state.tasks:
        inner = _deepest(task.state) if isinstance(task.state, StateSnapshot) else []
        if len(inner) > len(own) and inner[: len(own)] == own:
            return inner
    return own


def is_approval(question: Interrupt) -> bool:
    value = question.value
    return isinstance(value, dict) and value.get("type") == "approval" and {"tool", "args"} <= value.keys()
