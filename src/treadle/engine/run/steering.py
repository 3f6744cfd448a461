"""Taking messages that were sent to a thread while it ran.

Only the run may write to its thread, so others leave a letter in the saver's inbox. The run moves letters
into the state between two steps, in a checkpoint of their own. That takes two commits, one to the log and one
to the inbox, and the process may die between them. So the first also stores the letters' ids in a memo, and a
letter that the memo names is only ever discarded.
"""

from collections.abc import Sequence
from typing import Any

from treadle.engine.interface.control import START
from treadle.engine.interface.task import FlowNode
from treadle.engine.program.messages import is_tool_result
from treadle.engine.program.nodes import Node, Program
from treadle.engine.program.state import Update
from treadle.engine.run.frame import Frame
from treadle.engine.thread.places import Role
from treadle.flows import Flow
from treadle.storage.codec.decoding import decode
from treadle.storage.log.backend import Letter
from treadle.storage.log.marks import current_memo, memo_scope
from treadle.storage.log.reader import Log

MESSAGES = "messages"
_TAKEN = "letters taken"


def can_be_steered(program: Program) -> bool:
    return MESSAGES in program.channels.reducers and MESSAGES in program.input.keys


def as_update(letters: Sequence[Letter]) -> Update:
    return {MESSAGES: [{"role": "user", "content": each.body.decode(), "id": each.id} for each in letters]}


def taken_ids(log: Log) -> list[str]:
    """It blocks on the saver."""
    mark = current_memo(log, memo_scope("thread", _TAKEN))
    return decode(mark.body["memo"]) if mark else []


def has_letters(frame: Frame) -> bool:
    """As far as the run's last write has shown. This costs no I/O."""
    log = frame.log
    return log is not None and log.saver.has_seen_letters(log.thread_id) and can_be_steered(frame.program)


def new_letters(frame: Frame) -> Flow[list[Letter]]:
    """The letters that are not in the thread yet. The others leave the inbox."""
    log = frame.log
    assert log is not None
    letters: list[Letter] = yield from frame.on_saver(log.saver.inbox, log.thread_id)
    if not letters:
        return []
    taken = (yield from frame.memo(_TAKEN, "thread")).value or ()
    if old := [each.id for each in letters if each.id in taken]:
        yield from frame.commit(sync=True)
        yield from frame.on_saver(log.saver.discard, log.thread_id, old)
    return [each for each in letters if each.id not in taken]


def mark_taken(frame: Frame, letters: Sequence[Letter]) -> None:
    """Call this right after buffering the checkpoint that holds them, so that one commit stores both."""
    if letters:
        frame.run.memos[memo_scope("thread", _TAKEN)].save([each.id for each in letters])


def holds_the_conversation(frame: Frame) -> bool:
    """Whether the graph's messages are the thread's own, as in a swarm's member but not in a subagent."""
    if frame.log is None or not can_be_steered(frame.program):
        return False
    if frame.outer is None:
        return True
    if frame.place.role is not Role.NODE or MESSAGES not in frame.program.output.keys:
        return False
    job, *siblings = frame.outer.checkpoint.jobs
    action = frame.outer.program.nodes[job.node].action
    # If it cannot salvage its writes, new input would drop the message with them.
    is_safe = isinstance(action, FlowNode) and action.salvages and not siblings and not job.is_sent
    return is_safe and holds_the_conversation(frame.outer)


def steer_step(frame: Frame) -> Flow[None]:
    """Add the waiting letters to the state, if the step that is about to run asks a model."""
    if not _is_about_to_ask(frame) or not (letters := (yield from new_letters(frame))):
        return
    before, update = frame.checkpoint, as_update(letters)
    after = before.next("update", before.jobs)
    after.values = frame.program.channels.apply(before.values, [(START, [update])])
    frame.store_checkpoint(after, before, extra={"handed": [update]} if frame.outer else None, steered=True)
    mark_taken(frame, letters)
    if frame.outer is not None:
        frame.handed.append(update)
    frame.last_step += 1
    yield from frame.commit(sync=True)
    assert frame.log is not None
    yield from frame.on_saver(frame.log.saver.discard, frame.log.thread_id, [each.id for each in letters])
    if frame.audience.listeners:
        frame.announce("step_ended", after, True)
        frame.audience.deliver()


def _is_about_to_ask(frame: Frame) -> bool:
    checkpoint, nodes = frame.checkpoint, frame.program.nodes
    jobs = checkpoint.jobs
    # A job that has come some way did so with the messages as they were.
    if any(job.outcome or job.questions or job.recorded or job.called or job.is_sent for job in jobs):
        return False
    messages: Any = checkpoint.values.get(MESSAGES)
    follows_tools = isinstance(messages, list) and len(messages) > 0 and is_tool_result(messages[-1])
    return all(_asks(nodes[job.node], checkpoint.ran if follows_tools else ()) for job in jobs)


def _asks(node: Node, tool_nodes: Sequence[str]) -> bool:
    """A plain function counts if tools' results go to it and a router may lead from it back to the tools."""
    if isinstance(node.action, FlowNode) and node.action.takes_steering is not None:
        return node.action.takes_steering
    places = [router.path_map.values() if router.path_map else router.hinted for router in node.routers]
    return node.graph is None and any(
        known is None or name in known for name in tool_nodes for known in [*places, node.destinations]
    )
