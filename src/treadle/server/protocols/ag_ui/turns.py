"""What a client's request asks of its thread: new input, answers, another try, or nothing."""

from dataclasses import replace
from typing import Any

from ag_ui import core as ui

from treadle.agents.loans import front_end_call
from treadle.graph import END, StateSnapshot
from treadle.messages import BaseMessage
from treadle.server.protocols.ag_ui.history import Difference, compare
from treadle.server.protocols.ag_ui.messages import (
    conversation,
    from_ui,
    items_in,
    messages_in,
    read_all,
    to_ui,
)
from treadle.server.protocols.ag_ui.questions import answers_in, confirms, results_in
from treadle.server.protocols.ag_ui.state import changes
from treadle.server.service import ConflictError, Run, Session, wire
from treadle.server.service.parts import EVENTS
from treadle.server.service.questions import gate_id
from treadle.server.service.requests import HistoryQuery

_RUN_ID = "ag_ui_run_id"
_MOST_TURNS_BACK = 1000
_END_THE_TURN = {"command": {"goto": END}}


class Turn:
    def __init__(
        self,
        session: Session,
        name: str,
        given: ui.RunAgentInput,
        state: StateSnapshot | None,
        last_run: Run | None,
    ) -> None:
        self.name, self.given, self.last_run = name, given, last_run
        self._session = session
        self._state = state if state and state.created_at else None
        self._values = self._state.values if self._state else None
        self._questions = self._state.interrupts if self._state else ()
        self._chats = session.graphs.chats(name)
        self.stored = conversation(self._state)
        self._fork: StateSnapshot | None = None
        self._difference = self._compared() if self._chats else Difference()

    @property
    def is_busy(self) -> bool:
        return self.last_run is not None and not self.last_run.has_ended

    @property
    def is_at_gate(self) -> bool:
        has_stopped = self.last_run is not None and self.last_run.status != "success"
        return bool(self._state and self._state.next) and not self._questions and not has_stopped

    @property
    def _is_cut_off(self) -> bool:
        """Whether the last run failed or was stopped with work left to do."""
        return bool(self._state and self._state.next) and not (
            self._questions or self.is_at_gate or self.is_busy
        )

    @property
    def _is_sent_again(self) -> bool:
        return self.last_run is not None and self.last_run.request.metadata.get(_RUN_ID) == self.given.run_id

    def _compared(self) -> Difference:
        messages, may_write = self.given.messages, self._session.caller.may("write")
        if self._state and not self.stored:
            # The thread's messages are hidden from this caller, or it keeps none. Only the last can be new.
            users = [each for each in messages[-1:] if each.role == "user"]
            return Difference([*users])
        found = compare(messages, self.stored, may_write)
        place = found.unanswered
        if place is None or self.given.resume or self._is_sent_again:
            return found
        is_paused = self.is_at_gate or bool(self._questions)
        is_latest = all(each.type != "human" for each in self.stored[place + 1 :])
        if is_latest and (self._is_cut_off or self.is_busy or (is_paused and not self.stored[place + 1 :])):
            return found  # Steps that are done must not be done again.
        return replace(found, added=[to_ui(self.stored[place])], edited=place)

    async def find_fork(self) -> None:
        """Look for the checkpoint at which the message that is replaced came in."""
        if (place := self._difference.edited) is None:
            return
        kept = {message.id for message in self.stored[:place]}
        query = HistoryQuery(limit=_MOST_TURNS_BACK, metadata={"source": "input"})
        async for state in self._session.threads.history(self.given.thread_id, query):
            before = messages_in(state.values)
            if not before or before[-1].id in kept:
                # Messages that came in along with it are sent again, which only a person's can be.
                lacking = _after(before, self.stored[:place])
                self._fork = state if all(each.type in ("human", "system") for each in lacking) else None
                return

    def request(self) -> dict[str, Any] | None:
        """The run to start, or None if the client has nothing new."""
        if (action := self._action()) is None:
            return None
        props = self.given.forwarded_props
        graphs, settings = self._session.graphs, props if isinstance(props, dict) else {}
        shares_state = graphs.keys(self.name, "output") != ["messages"]
        return {
            "assistant_id": self.name,
            "if_not_exists": "create",
            "stream_mode": [EVENTS, "values"] if shares_state else [EVENTS],
            "metadata": {_RUN_ID: self.given.run_id},
            "config": settings.get("config"),
            "context": settings.get("context"),
            "front_end": self._front_end(),
            **action,
        }

    def _front_end(self) -> dict[str, Any]:
        given = self.given
        # A call that waits for its result stays the front end's, even if that now offers no such tool.
        tools = {
            call["tool"]: {"name": call["tool"]} for call in map(front_end_call, self._questions) if call
        }
        if not results_in(given.messages, self._questions) and not given.resume:
            tools = {}
        tools |= {
            tool.name: tool.model_dump(include={"name", "description", "parameters"})
            for tool in given.tools or ()
        }
        return {
            "tools": list(tools.values()),
            "context": [each.model_dump(include={"description", "value"}) for each in given.context or ()],
            "props": given.forwarded_props,
            "joins_system_messages": any(each.role in ("system", "developer") for each in given.messages),
        }

    def _action(self) -> dict[str, Any] | None:
        update, difference = self._update(), self._difference
        if difference.edited is not None:
            fork = self._fork and self._fork.config["configurable"]["checkpoint_id"]
            return {"input": update, "checkpoint_id": fork}
        if answering := self._at_gate() or self._answering(update):
            return answering
        if difference.added:
            return {"input": update}
        if self._is_cut_off and (self.given.messages or not self._chats):
            return {"input": None if self._chats or not self._changes() else update}
        if self._questions or self.is_at_gate or self.is_busy or self._is_sent_again or self.given.resume:
            return None
        return {"input": update} if not self._chats or (update and self._state is None) else None

    def _at_gate(self) -> dict[str, Any] | None:
        if self._state is None or not self.is_at_gate or self._difference.added:
            return None
        for entry in self.given.resume or ():
            if entry.interrupt_id == gate_id(self._state):
                return {"input": None} if confirms(entry) else _END_THE_TURN
        return None

    def _answering(self, update: Any) -> dict[str, Any] | None:
        if self._is_cut_off:  # After an error, a client still sends the answers that the failed run took.
            return None
        gate = self._state and gate_id(self._state)
        entries = [each for each in self.given.resume or () if each.interrupt_id != gate]
        results = results_in(self.given.messages, self._questions)
        answers, added = answers_in(entries, self._questions), self._difference.added
        if not results and all(each.status == "cancelled" for each in entries):
            is_open = {each.interrupt_id for each in entries} & {each.id for each in self._questions}
            return _END_THE_TURN if is_open and not added else None
        if added and len(self.stored) > len(messages_in(self._values)):
            return None  # A paused subgraph would not see the new message.
        return {
            "command": {"resume": answers | results, "update": (update if added else self._changes()) or None}
        }

    def _changes(self) -> dict[str, Any]:
        return changes(self._session, self.name, self.given.state, self._values)

    def _update(self) -> Any:
        graphs, given = self._session.graphs, self.given.state
        if not graphs.keys(self.name, "input"):
            return given
        update = self._changes()
        if isinstance(given, dict) and (self._difference.added or not self._chats):
            required = (graphs.schema(self.name, "input") or {}).get("required", ())
            plain = [key for key in required if key in given and not graphs.has_reducer(self.name, key)]
            update = {key: given[key] for key in plain if key != "messages"} | update
        return {**update, "messages": self._messages()} if self._difference.added else update

    def _messages(self) -> list[Any]:
        added, place = [*map(from_ui, self._difference.added)], self._difference.edited
        if not self._session.graphs.has_reducer(self.name, "messages"):
            items = items_in(self._values)
            kept = [items[at] for at, _ in read_all(items)][:place]
            return [*wire.plain(kept), *added]
        if place is None:
            return added
        if self._fork:
            lacking = _after(messages_in(self._fork.values), self.stored[:place])
            return [*(from_ui(to_ui(each)) for each in lacking), *added]
        # There is no such checkpoint, as after a prune, so the later messages are removed instead.
        if not all(each.id for _, each in read_all(items_in(self._values))):
            raise ConflictError("The thread can no longer go back to this message. Send it as a new one.")
        later = messages_in(self._values)[place:]
        return [*({"type": "remove", "id": each.id} for each in later if each.type != "system"), *added]


def _after(earlier: list[BaseMessage], messages: list[BaseMessage]) -> list[BaseMessage]:
    ids = [message.id for message in messages]
    return messages[ids.index(earlier[-1].id) + 1 :] if earlier else messages
