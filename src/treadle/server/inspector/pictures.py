"""A picture is all that the page shows of one thread, worked out from one reading of it."""

from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import Any

from pydantic import BaseModel, Field

from treadle.graph import START
from treadle.server.inspector import questions, steps
from treadle.server.inspector.transcript import Transcript
from treadle.server.inspector.values import clipped, one_line
from treadle.server.service import Run, Session, Thread, wire
from treadle.server.service.conversation import messages_in
from treadle.server.service.inspection import Inspection
from treadle.server.service.requests import Name

ACTION = "inspector"
"""The key of a run's metadata that says what it is for: `INPUT`, or the id of the question it answers."""
INPUT = "input"

_MESSAGES_PER_PAGE, _STEPS_PER_PAGE = 200, 100
_RECENT_RUNS = 10
_PLAN_KEYS = {"plan": "text", "todos": "content"}
_PLAN_STATUSES = {"in_progress": "in_progress", "done": "done", "completed": "done"}


class Place(BaseModel):
    """Where in a thread the page is. By default that is its present, with its last page of each list."""

    checkpoint_id: Name = ""
    branch: Name = ""
    pages: int = Field(1, ge=1, le=1000)
    with_state: bool = False


@dataclass(frozen=True)
class Glance:
    """What can be known of a thread without reading its state."""

    thread: Thread
    version: str
    runs: list[Run]
    """The recent ones, newest first."""
    run: Run | None
    """The one that is under way, or next."""
    steers: list[str]

    @property
    def tag(self) -> str:
        """While it stays the same, so does the thread's picture."""
        runs = [(run.run_id, run.status) for run in self.runs]
        facts = [self.version, self.thread.status, self.thread.graph, runs, self.steers]
        return blake2b(wire.dumps(facts), digest_size=8).hexdigest()


async def glance_at(session: Session, thread_id: str) -> Glance:
    """A run ends after its last write, so the runs are read first. Then no ended run lacks its writes."""
    runs = await session.runs.of_thread(thread_id, limit=_RECENT_RUNS)
    unfinished = [run for run in reversed(runs) if not run.has_ended and run.due_at is None]
    if len(unfinished) == _RECENT_RUNS:
        unfinished[:0] = await session.runs.of_thread(thread_id, "running", limit=1)
    thread, graphs = await session.threads.summary(thread_id), session.graphs
    name = thread.graph if thread.graph in graphs.names else None
    shows_messages = name and "messages" in graphs.keys(name, "output")
    steers = [each.text for each in await session.runs.waiting_steers(thread_id)] if shows_messages else []
    return Glance(
        thread, await session.threads.version(thread_id), runs, next(iter(unfinished), None), steers
    )


@dataclass(frozen=True)
class Picture:
    glance: Glance
    found: Inspection
    place: Place
    graph: str | None
    """The name under which its graph is served, if it is."""
    queued: list[Any]
    may_release: bool

    @classmethod
    async def of(cls, session: Session, glance: Glance, place: Place) -> "Picture":
        thread_id, limit = glance.thread.thread_id, place.pages * _STEPS_PER_PAGE
        found = await session.threads.inspect(thread_id, place.checkpoint_id, place.branch, limit)
        queued = await session.runs.queued_inputs(thread_id) if glance.thread.has_runs else []
        graph = await session.threads.graph_name(thread_id)
        return cls(glance, found, place, graph, queued, session.caller.may("release"))

    @property
    def status(self) -> str:
        """The thread's, as the list has it."""
        return "busy" if self.glance.run else self.glance.thread.status

    @cached_property
    def transcript(self) -> Transcript:
        return Transcript(self.found.messages, self.status if self.found.is_present else "idle")

    def as_json(self) -> dict[str, Any]:
        glance, found, state = self.glance, self.found, self.found.state
        limit = self.place.pages * _MESSAGES_PER_PAGE
        opening = next((each.text for each in found.messages if each.type == "human"), "")
        shows_state = state.created_at and (self.place.with_state or not found.messages)
        return {
            "thread_id": glance.thread.thread_id,
            "tag": glance.tag,
            "version": glance.version,
            "graph": self.graph or glance.thread.graph,
            "title": clipped(opening, 120) or title_of(glance.thread),
            "status": self.status,
            "model": (state.metadata or {}).get("model"),
            "run_id": glance.run and glance.run.run_id,
            "lost_run_id": self._lost_run_id(),
            "queued": [*glance.steers, *map(_queued_text, filter(None, self.queued))],
            "checkpoint_id": state.config["configurable"].get("checkpoint_id"),
            "step": (state.metadata or {}).get("step"),
            "is_present": found.is_present,
            "branches": self._branches(),
            "transcript": self.transcript.items(limit),
            "has_earlier_messages": len(found.messages) > limit,
            "plan": self._plan(),
            "nodes": self._nodes(),
            "steps": [steps.worded(row) for row in reversed(found.rows)],
            "has_earlier_steps": found.steps > len(found.rows),
            "totals": steps.totals(found.steps, found.usage),
            **({"state": state.values} if shows_state else {}),
            **self._needs(),
        }

    def _branches(self) -> dict[str, Any]:
        tips, tip = self.found.tips, self.found.tip
        place = tips.index(tip) if tip in tips else len(tips) - 1
        beside = {
            "previous": tips[place - 1] if place > 0 else None,
            "next": next(iter(tips[place + 1 :]), None),
        }
        return {"tip": tip, "number": place + 1, "count": len(tips), **beside}

    def _needs(self) -> dict[str, Any]:
        """Its open questions, or else why it has stopped."""
        found, state = self.found, self.found.state
        is_older_tip = not found.is_present and self.place.checkpoint_id == found.tip
        asked = state.interrupts if found.is_present else ()
        # Input that fails leaves a paused thread as it was.
        has_failed = self.status == "error" or (self._lost_run_id() and self.glance.runs[0].status == "error")
        failure = self._failure() if found.is_present and has_failed else None
        can_go_on = self.status != "busy" and (found.is_present or is_older_tip) and not (asked or failure)
        return {
            "questions": [questions.card_of(each) | {"refusal": self._refusal(each.id)} for each in asked],
            "failure": failure,
            "paused_before": list(dict.fromkeys(state.next)) if can_go_on else [],
            "waits_for_operator": can_go_on and not self.may_release and self._is_at_gate(),
        }

    def _is_at_gate(self) -> bool:
        """A run that ended well left it here, and not a Stop or an edit."""
        labels = self.found.state.metadata or {}
        has_paused = any(run.status == "success" for run in self.glance.runs[:1])
        return (
            has_paused
            and self.found.is_present
            and bool(self.found.state.next)
            and labels.get("source") != "update"
        )

    def _refusal(self, question_id: str) -> str | None:
        for run in self.glance.runs[:1]:
            if run.request.metadata.get(ACTION) == question_id and "error" in run.ending:
                return str(run.ending["error"]["message"])
        return None

    def _failure(self) -> dict[str, Any]:
        failed = [(level, task) for level in self.found.levels for task in level.unfinished if task.error]
        last = next((run.ending.get("error") for run in self.glance.runs if run.has_ended), None)
        can_retry = any(node != START for node in self.found.state.next) and not self.found.state.interrupts
        if failed and not self._lost_run_id():
            level, task = failed[-1]
            path = " \N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK} ".join((*level.path, task.name))
            title = "The input was refused" if task.name == START else f"{path} failed"
            return {"title": title, "text": task.error, "can_retry": can_retry}
        text = last["message"] if last else "It was run by another program, which has the error."
        return {"title": "The run failed", "text": text, "can_retry": can_retry}

    def _lost_run_id(self) -> str | None:
        """The last run's, if it was stopped or failed before it had stored its input."""
        if not self.found.is_present or not self.glance.runs:
            return None
        run, state = self.glance.runs[0], self.found.state
        has_stored = (state.metadata or {}).get("run_id") == run.run_id and state.next != (START,)
        gave_input = run.request.metadata.get(ACTION) == INPUT
        return (
            run.run_id if gave_input and run.status in ("error", "interrupted") and not has_stored else None
        )

    def _plan(self) -> list[dict[str, str]]:
        """That of `Plan`, or the to-do list of LangChain's middleware. A subgraph's is the newer."""
        states = (wire.fields_of(level.state.values) or {} for level in reversed(self.found.levels))
        plans = (_plan_in(values.get(key), text) for values in states for key, text in _PLAN_KEYS.items())
        return next(filter(None, plans), [])

    def _nodes(self) -> dict[str, str]:
        """What each node is doing, by its id in the graph's drawing."""
        nodes = dict.fromkeys(self.found.ran_in_this_turn, "visited")
        waiting = "busy" if self.status == "busy" and self.found.is_present else "interrupted"
        for level in self.found.levels:
            for task in level.state.tasks:
                if task.name in level.state.next:
                    has_failed = task.error and waiting != "busy" and self.found.is_present
                    nodes[":".join((*level.path, task.name))] = "error" if has_failed else waiting
        return nodes


def title_of(thread: Thread) -> str:
    return thread.title or f"{thread.graph or 'Thread'} · {clipped(thread.thread_id, 14)}"


def _plan_in(items: Any, text: str) -> list[dict[str, str]]:
    if isinstance(items, list) and all(isinstance(it, dict) and {text, "status"} <= set(it) for it in items):
        statuses = (_PLAN_STATUSES.get(str(item["status"]), "pending") for item in items)
        return [
            {"text": str(item[text]), "status": status} for item, status in zip(items, statuses, strict=True)
        ]
    return []


def _queued_text(given: Any) -> str:
    return "\n".join(message.text for message in messages_in(given)) or one_line(given)
