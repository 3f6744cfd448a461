"""Answering today's model calls, tool calls and @tasks from a stretch of the recorded log."""

import builtins
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any, NoReturn

from treadle.engine.interface.control import Pause
from treadle.engine.run.context import Frame, Task, current_task
from treadle.errors import ConfigError, ModelError
from treadle.flows import Flow
from treadle.messages import AIMessage, ToolCall, ToolMessage
from treadle.models import ModelRequest
from treadle.models.notes import MODEL, Fingerprint, noting_task
from treadle.storage.codec.trees import Decoder, Tree
from treadle.testing.follower import Follower, Stop
from treadle.testing.stretches import JobId
from treadle.tools.notes import TOOL, checksum, task_name
from treadle.tools.tool import Tool

active: ContextVar["Playback | None"] = ContextVar("treadle_replay", default=None)

_PARTS = ("system_prompt", "tools", "settings", "history")


def follow(place: Frame | Task, work: Flow[Any]) -> Flow[Any]:
    """For the engine's `around`. Runs outside a replay pass through."""
    playback = active.get()
    if playback is None:
        return work
    return playback.enter(place, work) if isinstance(place, Frame) else playback.attempt(place, work)


class Playback:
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

    def enter(self, frame: Frame, work: Flow[Any]) -> Flow[Any]:
        if frame.parent is None:
            self._refuse(
                f"a node runs the graph {frame.program.name or 'graph'!r} on a thread of its own, which "
                "this would change. Call it from a @task or a tool, whose result is recorded."
            )
        self._follower.programs[frame.namespace] = frame.program
        return (yield from work)

    def attempt(self, task: Task, work: Flow[Any]) -> Flow[Any]:
        follower = self._follower
        follower.catch_up()
        if task.frame.log is not None and self._twin(task) not in follower.stretch.begun:
            raise Stop  # The recorded graph never ran this node.
        record = self._record(task, task.key)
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

    def reply(self, request: ModelRequest) -> AIMessage:
        task, today = self._asker("a model"), Fingerprint.of(request)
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
        return reply.replace(name=None) if reply.name == task.frame.agent else reply

    def run_tool(self, tool: Tool, call: ToolCall, proceed: Callable[[], Flow[Any]]) -> Flow[Any]:
        if tool._plumbing:
            return (yield from proceed())
        task = self._asker("a tool")
        with self._follower.lock:
            unused = self._unused.get(task, [])
            notes = [note for note in unused if note[:3] == [TOOL, tool.name, checksum(call)]]
            if notes:
                note = next((note for note in notes if len(note[-1]) == 1), notes[0])
                unused.remove(note)
                self.tool_calls += 1
        if tool.name in self._run:
            return (yield from proceed())
        if not notes:
            self._check_still_asks(task, call)
            self._unrecorded(task, f"it calls {tool.name}({call.arguments:.200}), which the recording lacks.")
        if note[3]:
            self._with_skipped_notes.add(task)
        match self._decode(task, note[-1]):
            case [ToolMessage() as message]:
                return message.replace(tool_call_id=call.id)
            case [[ToolMessage() as message, *commands]]:
                return [message.replace(tool_call_id=call.id), *commands]
            case [result]:
                return result
            case [kind, text]:
                raise _error_like(kind, text)
        self._refuse(
            f"the result of {tool.name!r} could not be stored. Let it run, with run=[{tool.name!r}]."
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
        if not ending and task.frame.log is not None:
            raise Stop
        if "result" not in self._record(task, task.key):
            if "paused" in ending and (task.key or can_ask):
                raise Pause(self._decode(task, ending["paused"]))
            if "error" in ending:
                raise RuntimeError(f"The recorded run failed here, with {ending['error']}")
        self._differ(task, detail)

    def _asker(self, what: str) -> Task:
        task = noting_task(current_task())
        if task is None:
            self._refuse(f"{what} is called from outside the graph's nodes.")
        return task

    def _twin(self, task: Task) -> JobId | None:
        return self._follower.twin((task.job.origin, task.job.index))

    def _record(self, task: Task, key: str) -> dict[str, Tree]:
        follower = self._follower
        with follower.lock:
            twin = self._twin(task) if task.frame.log is not None else None
            entry = follower.stretch.records.get((twin, follower.recorded_key(key))) if twin else None
            return follower.recorded.data(entry) if entry else {}

    def _decode(self, task: Task, tree: Tree) -> Any:
        return Decoder(task.frame.program.classes).decode(tree)

    def _differ(self, task: Task, detail: str) -> NoReturn:
        self._follower.differ("request", _where(task), detail)

    def _refuse(self, why: str) -> NoReturn:
        self.refusal = ConfigError(f"The thread cannot be replayed: {why}")
        raise Stop


def _where(task: Task) -> str:
    return "/".join([*task.frame.path, task.node.name])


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
