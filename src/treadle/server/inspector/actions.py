"""What the page does. Each request says what was on screen, and is refused if that is no longer so.

What acts on a thread's present carries the `version` that was seen. What forks carries a checkpoint's id,
and a checkpoint never changes. The thread's graph is the server's to know, once the thread has one.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, TypeAlias

from fastapi import APIRouter, Depends, Request, Response
from pydantic import Field

from treadle.server.inspector import edits, forms
from treadle.server.inspector.pictures import ACTION, INPUT
from treadle.server.inspector.values import parsed
from treadle.server.service import ConflictError, RunRequest, ServiceError, Session, off_loop, validated
from treadle.server.service.parts import EVENTS
from treadle.server.service.requests import Body, Name, StateQuery, StateUpdate, ThreadCreate
from treadle.server.web import CurrentSession, Json, read

router = APIRouter()

_ENDING_SECONDS = 5
"""How long a run that has let go of its thread may take to be recorded as ended."""


def _parser(request: Request) -> Callable[[str], Any]:
    return partial(parsed, limits=request.app.state.service.limits)


Parse: TypeAlias = Annotated[Callable[[str], Any], Depends(_parser)]


class _Settings(Body):
    graph: Name = ""
    """The graph that the page shows."""
    model: Name = ""
    context: str = ""
    """JSON."""


class _Input(_Settings):
    version: Name = ""
    checkpoint_id: Name = ""
    """A past checkpoint to go on from."""
    text: str | None = None
    input: str | None = None
    """JSON. With neither it nor a text, the thread goes on."""


class _Answer(_Settings):
    version: Name
    question_id: Name
    answer: str
    """JSON."""


class _Fork(_Settings):
    checkpoint_id: Name
    state: str
    """JSON."""
    as_node: Name = ""
    keeps_next: bool = False
    """Whether the same nodes run next, whatever the edit would make their routers choose."""


class _Steering(_Settings):
    text: str


class _Rewording(_Settings):
    checkpoint_id: Name
    place: Annotated[int, Field(ge=0)]
    text: str


@router.post("/threads")
async def begin(request: Request, session: CurrentSession, parse: Parse) -> Response:
    """A thread is made only for a run that is accepted."""
    body = await read(request, _Input)
    run = await off_loop(_with_input, session, body, parse, _request(body, body.graph, parse))
    await session.runs.check(None, run)
    thread_id = await session.threads.create(ThreadCreate(metadata={"graph_id": body.graph}))
    try:
        return await _start(session, thread_id, run)
    except Exception:
        with suppress(Exception):  # The first error is the one to tell.
            await session.threads.delete(thread_id)
        raise


@router.post("/threads/{thread_id}/runs")
async def run(request: Request, session: CurrentSession, thread_id: str, parse: Parse) -> Response:
    body = await read(request, _Input)
    asked = await _request_on(session, thread_id, body, parse)
    asked = await off_loop(_with_input, session, body, parse, asked)
    asked.checkpoint_id = body.checkpoint_id or None
    return await _start(session, thread_id, asked, seen=None if body.checkpoint_id else body.version)


@router.post("/threads/{thread_id}/steers")
async def steer(request: Request, session: CurrentSession, thread_id: str, parse: Parse) -> Response:
    """If the run has just ended, another takes the message. If it has paused, the message waits."""
    body = await read(request, _Steering)
    asked = await _request_on(session, thread_id, body, parse)
    if not (await session.runs.steer(thread_id, body.text)).is_running:
        state = await session.threads.state(thread_id)
        if not state.next and await session.runs.waiting_steers(thread_id):
            seen = await session.threads.version(thread_id)
            for ending in await session.runs.of_thread(thread_id, "running"):
                with suppress(TimeoutError):
                    await asyncio.wait_for(session.runs.result(ending), _ENDING_SECONDS)
            with suppress(ServiceError):  # The message is stored, and the next run takes it.
                await session.runs.start(thread_id, asked, seen=seen)
    return Json({"thread_id": thread_id})


@router.post("/threads/{thread_id}/answers")
async def answer(request: Request, session: CurrentSession, thread_id: str, parse: Parse) -> Response:
    body = await read(request, _Answer)
    more = {"command": {"resume": {body.question_id: await off_loop(parse, body.answer)}}}
    asked = await _request_on(session, thread_id, body, parse, metadata={ACTION: body.question_id}, **more)
    state = await session.threads.state(thread_id)
    if body.question_id not in (question.id for question in state.interrupts):
        raise ConflictError("This question is no longer open, so your answer was not used.")
    return await _start(session, thread_id, asked, seen=body.version)


@router.post("/threads/{thread_id}/forks")
async def fork(request: Request, session: CurrentSession, thread_id: str, parse: Parse) -> Response:
    body = await read(request, _Fork)
    asked, at = await _request_on(session, thread_id, body, parse), body.checkpoint_id
    state = await session.threads.state(thread_id, StateQuery(checkpoint_id=at))
    changed = await off_loop(lambda: edits.changes(state.values, parse(body.state)))
    if not state.config["configurable"].get("checkpoint_ns") and "" not in changed:
        await off_loop(_check_types, session, body.graph, "state", changed)
    update = await off_loop(edits.overwriting, state.values, changed)
    if changed:
        as_node = edits.COPY if body.keeps_next else body.as_node or None
        edit = StateUpdate(checkpoint_id=at, values=update, as_node=as_node)
        return await _run_edit(session, thread_id, asked, edit)
    asked.checkpoint_id = at
    return await _start(session, thread_id, asked)


@router.post("/threads/{thread_id}/rewordings")
async def reword(request: Request, session: CurrentSession, thread_id: str, parse: Parse) -> Response:
    body = await read(request, _Rewording)
    asked = await _request_on(session, thread_id, body, parse)
    edit = await edits.with_new_text(session, thread_id, body.checkpoint_id, body.place, body.text)
    return await _run_edit(session, thread_id, asked, edit)


@router.delete("/threads/{thread_id}")
async def delete(session: CurrentSession, thread_id: str, version: Name = "") -> Response:
    await session.threads.delete(thread_id, seen=version)
    return Json(None)


def _request(body: _Settings, assistant_id: str, parse: Callable[[str], Any], **more: Any) -> RunRequest:
    settings = {"config": {"configurable": {"model": body.model}}} if body.model else {}
    settings |= {"context": parse(body.context)} if body.context else {}
    how = {"assistant_id": assistant_id, "stream_mode": EVENTS, "multitask_strategy": "reject"}
    return validated(RunRequest, how | settings | more)


async def _request_on(
    session: Session, thread_id: str, body: _Settings, parse: Callable[[str], Any], **more: Any
) -> RunRequest:
    thread, served = await session.threads.summary(thread_id), await session.threads.graph_name(thread_id)
    if thread.graph and not served:
        raise ConflictError(f"This thread's graph, {thread.graph!r}, is not served here.")
    if served and served != body.graph:
        raise ConflictError(f"This thread runs graph {served!r}, and not {body.graph!r:.60}. Look again.")
    return _request(body, await session.threads.assistant_id(thread_id) or body.graph, parse, **more)


def _with_input(session: Session, body: _Input, parse: Callable[[str], Any], run: RunRequest) -> RunRequest:
    if body.text is not None:
        session.graphs.check_chats(body.graph)
        given = {"messages": [{"role": "user", "content": body.text}]}
    elif body.input is not None:
        _check_types(session, body.graph, "input", given := parse(body.input))
        run.converts_input = True
    else:
        return run
    run.input, run.metadata = given, {ACTION: INPUT}
    return run


def _check_types(session: Session, graph: str, part: str, values: Any) -> None:
    graphs = session.graphs
    if not graphs.validates(graph) and (schema := graphs.schema(graph, part)):
        keys = graphs.keys(graph, "input") if part == "input" else ()
        reduced = {key for key in keys if graphs.has_reducer(graph, key)}
        forms.check(values, schema, set(graphs.message_keys(graph)), reduced)


async def _run_edit(session: Session, thread_id: str, run: RunRequest, edit: StateUpdate) -> Response:
    await session.runs.check(thread_id, run)
    run.checkpoint_id = await edits.store_on_a_new_branch(session, thread_id, edit)
    return await _start(session, thread_id, run)


async def _start(session: Session, thread_id: str, request: RunRequest, seen: str | None = None) -> Response:
    started = await session.runs.start(thread_id, request, seen=seen)
    return Json({"thread_id": thread_id, "run_id": started.run_id})
