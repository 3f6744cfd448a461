"""One call of a tool, whichever revision of MCP carries it: its runs, their progress, and its result."""

from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Any

from mcp import types

from treadle import CustomEvent, NodeStartEvent, ToolStartEvent
from treadle.errors import AnswerError, ConfigError, InvalidUpdateError, ThreadBusyError
from treadle.graph import StateSnapshot
from treadle.server.protocols.mcp.forms import DECLINED, GIVE_UP, action_for, forms_of
from treadle.server.protocols.mcp.tools import ServedTool, failed
from treadle.server.service import NotFoundError, Run, RunRequest, ServiceError, Session, off_loop, validated
from treadle.server.service.parts import EVENTS
from treadle.server.service.questions import why_it_waits

REFUSALS = (ServiceError, AnswerError, ConfigError, InvalidUpdateError, ThreadBusyError)
"""The errors whose text is fit for the caller."""


async def begin(tool: ServedTool, arguments: dict[str, Any] | None, key: str | None = None) -> Run:
    given = await off_loop(tool.input, arguments or {})
    return await tool.session.runs.start(None, _request(tool.graph, {"input": given}), key=key)


async def answer(session: Session, thread_id: str, filled: Mapping[str, types.ElicitResult]) -> Run:
    last = await latest(session, thread_id)
    if last is None or not last.has_ended:
        raise AnswerError("This question was already answered, or was never asked.")
    action = action_for(await session.threads.state(thread_id), filled)
    return await session.runs.start(
        thread_id, _request(last.graph, {**action, "multitask_strategy": "reject"})
    )


async def latest(session: Session, thread_id: str) -> Run | None:
    """None for a call that has never paused, which has no thread."""
    with suppress(NotFoundError):
        return next(iter(await session.runs.of_thread(thread_id, limit=1)), None)
    return None


async def cancel(session: Session, first: Run) -> None:
    """Stop the call that began with this run, whether it works or waits."""
    run = await latest(session, first.thread_id) or first
    if not run.has_ended:
        await session.runs.cancel(run, "cancelled by its client")
    elif (await session.runs.result(run)).paused:
        await session.runs.start(run.thread_id, _request(run.graph, GIVE_UP))


def _request(graph: str, action: Mapping[str, Any]) -> RunRequest:
    return validated(RunRequest, {"assistant_id": graph, "stream_mode": EVENTS, **action})


async def progress(session: Session, run: Run) -> AsyncIterator[str]:
    """A line for each thing that the run begins. Quiet seconds repeat the last, lest a client give up."""
    line = "Working"
    if EVENTS not in run.request.stream_mode:  # Its question was answered through another protocol.
        async for _ in session.runs.pulses(run):
            yield line
        return
    async for batch in session.runs.events(run):
        lines = [*filter(None, map(_line, batch))] if batch else [line]
        for line in lines:
            yield line


def _line(event: object) -> str | None:
    match event:
        case NodeStartEvent():
            return f"Running {' > '.join(event.path)}"
        case ToolStartEvent():
            return f"Calling {event.call.name}"
        case CustomEvent(data=str(text)):
            return text
    return None


async def ending(session: Session, run: Run) -> types.CallToolResult | StateSnapshot:
    """The call's result, or the state of its thread if that waits for an answer that this caller may give."""
    result = await session.runs.result(run)
    if run.request.metadata.get(DECLINED):
        return failed("The user did not answer a question, so the run was ended.")
    if result.paused and not result.interrupts and not session.caller.may("release"):
        return failed(f"{why_it_waits(run.thread_id, ())} Calling the tool again would start it anew.")
    if result.paused:
        return await session.threads.state(run.thread_id)
    return ServedTool(session, run.graph).output(result)


def left_waiting(run: Run, state: StateSnapshot) -> types.CallToolResult:
    questions = "".join(f"\n- {form.message}" for form in forms_of(state).values())
    return failed(
        f"This has not finished. It waits for a person's answer on thread {run.thread_id}, which they can "
        f"give in the server's inspector. Calling the tool again would start it anew.{questions}"
    )
