"""Answering today's model calls, tool calls and @tasks from a stretch of the recorded log."""

import builtins
from collections.abc import Collection
from typing import Any, NoReturn

from treadle.errors import ConfigError, ModelError
from treadle.flows import Flow
from treadle.graph import GraphCall, Pause, Task
from treadle.messages import AIMessage, ToolCall, ToolMessage
from treadle.middleware import Middleware, ModelCallRequest, ToolCallRequest
from treadle.middleware.base import Handler
from treadle.models import ModelRequest
from treadle.models.notes import MODEL, Fingerprint, noting_task
from treadle.storage.codec.decoding import Decoder
from treadle.storage.codec.trees import Tree
from treadle.storage.log.entries import JobId
from treadle.testing.follower import Follower, Stop
from treadle.tools.execution import APPROVED
from treadle.tools.notes import TOOL, Recording, checksum, task_name

_PARTS = ("system_prompt", "tools", "settings", "history")


class Playback(Middleware):
    """It stands in for every model and tool of a run. `Following` tells it which task is under way."""

    innermost = True

    def __init__(self, follower: Follower, ignore: Collection[str], run: Collection[str]) -> None:
        self.model_calls = 0
        self.tool_calls = 0
        self.refusal: ConfigError | None = None
        self._follower = follower
        self._parts = [part for part in _PARTS if part not in ignore]
        self._run = run
        self._unused: dict[Task, list[Tree]] = {}
        self._with_skipped_notes: set[Task] = set()
        """A tool that did not run for them had made calls of its own."""

    def attempt(self, task: Task, work: Flow[Any]) -> Flow[Any]:
        follower = self._follower
        yield from task.graph_call.commit()
        follower.catch_up()
        if task.graph_call.is_stored and self._twin(task) not in follower.stretch.begun:
            raise Stop  # The recorded graph never ran this node.
        record = self._record(task, task.key)
        if _is_approved_run(task) and not record.get("notes"):
            return (yield from self._without_own_notes(task, record, work))
        if (name := task_name(task.key)) and name not in self._run:
            if "result" not in record:
                self._unrecorded(task, f"it calls the @task {name!r}, which has no recorded result.")
            return self._decode(task, record["result"])
        self._unused[task] = list(record.get("notes", ()))
        try:
            result = yield from work
            self._check_all_used(task)
        finally:
            del self._unused[task]
            self._with_skipped_notes.discard(task)
        return result

    def recall(self, task: Task, key: str, default: Any) -> Any:
        record = self._record(task, f"{task.key}/{key}".removeprefix("/"))
        return self._decode(task, record["result"]) if "result" in record else default

    def _without_own_notes(self, task: Task, record: dict[str, Tree], work: Flow[Any]) -> Flow[Any]:
        """An approved call's result came after its run had ended, or its notes are with its caller's."""
        if "result" in record:
            return self._decode(task, record["result"])
        caller = task.job_id, task.key.rpartition("/")[0]
        outer = next((each for each in list(self._unused) if (each.job_id, each.key) == caller), task)
        self._unused[task] = self._unused.get(outer, [])
        try:
            return (yield from work)
        finally:
            del self._unused[task]
            if task in self._with_skipped_notes:
                self._with_skipped_notes.add(outer)

    def wrap_every_model_call(self, request: ModelCallRequest, handler: Handler) -> Flow[AIMessage]:
        yield from ()
        task, today = self._asker(request.task, "a model"), Fingerprint.of(request)
        with self._follower.lock:
            notes = [note for note in self._unused.get(task, ()) if note[0] == MODEL]
            # Where a fallback answered, the failure before it need not be acted out.
            notes.sort(key=lambda note: isinstance(note[2], str))
            if not notes:
                self._unrecorded(task, "it makes a model call that the recording lacks.", can_ask=False)
            note = min(notes, key=lambda note: len(self._changes(note, today)))
            if changes := self._changes(note, today):
                recorded = Fingerprint.parse(note[1])
                self._differ(task, "; ".join(_explain(part, request, recorded, today) for part in changes))
            self._unused[task].remove(note)
            self.model_calls += 1
        if isinstance(note[2], str):
            raise ModelError(f"The recorded call failed with {note[2]}.")
        reply: AIMessage = self._decode(task, note[2])
        return reply.replace(name=None) if reply.name == task.graph_call.agent else reply

    def wrap_every_tool_call(self, request: ToolCallRequest, handler: Handler) -> Flow[Any]:
        tool, call = request.tool, request.tool_call
        if tool is None or tool.only_steers:
            return (yield from handler(request))
        task = self._asker(request.task, "a tool")
        with self._follower.lock:
            unused = self._unused.get(task, [])
            notes = [note for note in unused if note[:3] == [TOOL, tool.name, checksum(call)]]
            if notes:
                note = next((note for note in notes if len(note[-1]) == 1), notes[0])
                unused.remove(note)
                self.tool_calls += 1
        if tool.name in self._run:
            return (yield from handler(request))
        if not notes:
            if not _is_approved_run(task):  # One that was cut off has asked, and the recording asks again.
                self._check_still_asks(task, call)
            self._unrecorded(task, f"it calls {tool.name}({call.arguments:.200}), which the recording lacks.")
        if note[3]:
            self._with_skipped_notes.add(task)
        return self._ending(task, call, note)

    def _ending(self, task: Task, call: ToolCall, note: Tree) -> Any:
        match self._decode(task, note[-1]):
            case [ToolMessage() as message]:
                return message.replace(tool_call_id=call.id)
            case [[ToolMessage() as message, *commands]]:
                return [message.replace(tool_call_id=call.id), *commands]
            case [result]:
                return result
            case [kind, text]:
                raise _error_like(kind, text)
        return self.refuse(
            f"the result of {note[1]!r} could not be stored. Let it run, with run=[{note[1]!r}]."
        )

    def _changes(self, note: Tree, today: Fingerprint) -> list[str]:
        recorded = Fingerprint.parse(note[1])
        return [part for part in self._parts if getattr(recorded, part) != getattr(today, part)]

    def _check_all_used(self, task: Task) -> None:
        """A call that failed need not be made again."""
        for note in () if task in self._with_skipped_notes else self._unused[task]:
            if note[0] == TOOL and len(note[-1]) < 2:
                self._differ(task, f"it does not make the recorded call of the tool {note[1]!r}.")
            if note[0] == MODEL and not isinstance(note[2], str):
                self._differ(task, "it makes fewer model calls than the recording has.")

    def _check_still_asks(self, task: Task, call: ToolCall) -> None:
        wanted = {"type": "approval", "tool": call.name, "args": call.args}.items()
        for question in self._decode(task, self._record(task, "").get("paused", [])):
            if isinstance(question.value, dict) and all(question.value.get(k) == v for k, v in wanted):
                detail = f"it runs {call.name!r} at once, where the recording asked for approval."
                self._follower.differ("question", _where(task), detail)

    def _unrecorded(self, task: Task, detail: str, *, can_ask: bool = True) -> NoReturn:
        """A call that has no record is new, unless the recorded job ended inside it."""
        ending = self._record(task, "")
        if not ending and task.graph_call.is_stored:
            raise Stop
        if "result" not in self._record(task, task.key):
            if "paused" in ending and (task.key or can_ask):
                raise Pause(self._decode(task, ending["paused"]))
            if "error" in ending:
                raise RuntimeError(f"The recorded run failed here, with {ending['error']}")
        self._differ(task, detail)

    def _asker(self, running: Task, what: str) -> Task:
        task = noting_task(running)
        if task is None:
            self.refuse(f"{what} is called from outside the graph's nodes.")
        return task

    def _twin(self, task: Task) -> JobId | None:
        return self._follower.twin(task.job_id)

    def _record(self, task: Task, key: str) -> dict[str, Tree]:
        follower = self._follower
        with follower.lock:
            twin = self._twin(task) if task.graph_call.is_stored else None
            entry = follower.stretch.records.get((twin, follower.recorded_key(key))) if twin else None
            return follower.recorded.data(entry) if entry else {}

    def _decode(self, task: Task, tree: Tree) -> Any:
        return Decoder(task.graph_call.graph.classes).decode(tree)

    def _differ(self, task: Task, detail: str) -> NoReturn:
        self._follower.differ("request", _where(task), detail)

    def refuse(self, why: str) -> NoReturn:
        self.refusal = ConfigError(f"The thread cannot be replayed: {why}")
        raise Stop


class Following(Recording):
    """Leads a playback through the graphs and tasks of a run."""

    def __init__(self, playback: Playback, follower: Follower) -> None:
        self._playback = playback
        self._follower = follower

    def wrap_graph(self, call: GraphCall, work: Flow[None]) -> Flow[None]:
        self._follower.programs[call.namespace] = call.graph
        return work

    def wrap_task(self, task: Task, work: Flow[Any]) -> Flow[Any]:
        return self._playback.attempt(task, work)

    def recall(self, task: Task, key: str, default: Any) -> Any:
        return self._playback.recall(task, key, default)

    def enter_run(self, call: GraphCall) -> None:
        self._playback.refuse(
            f"a node runs the graph {call.graph.name or 'graph'!r} on a thread of its own, which "
            "this would change. Call it from a @task or a tool, whose result is recorded."
        )


def _is_approved_run(task: Task) -> bool:
    return task.key.rpartition("/")[2].startswith(APPROVED)


def _where(task: Task) -> str:
    return "/".join([*task.graph_call.path, task.node_name])


def _explain(part: str, request: ModelRequest, recorded: Fingerprint, today: Fingerprint) -> str:
    if part == "system_prompt":
        prompt = "\n".join(message.text for message in request.messages[: len(request) - today.length])
        return f"the system prompt has changed, to {prompt[:200] + '…' * (len(prompt) > 200)!r}"
    if part == "tools":
        names = ", ".join(tool.name for tool in request.tools) or "none"
        return f"the tools have changed: a name, a description, a schema or their order (today: {names})"
    if part == "settings":
        return "the settings, the tool choice or the response format have changed"
    if recorded.length != today.length:
        return f"the history has {today.length} messages, where the recorded request had {recorded.length}"
    return f"the history has changed, in one or more of its {today.length} messages"


def _error_like(kind: str, text: str) -> Exception:
    """An error that reads as the recorded one did, and is caught like it if it is one of Python's own."""
    known = getattr(builtins, kind, None)
    base = known if isinstance(known, type) and issubclass(known, Exception) else Exception
    error: Exception = base.__new__(type(kind, (base,), {"__str__": lambda self: text}))
    error.args = (text,)
    return error
