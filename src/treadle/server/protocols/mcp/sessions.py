"""Tool calls for clients that open with `initialize`, as all did before MCP's revision 2026-07-28.

Such a client cancels a call, and answers a question, with a request of its own, which may reach any server of
a fleet. The SDK would keep each session in one process's memory. Here no server keeps any: a session's id
says whether its client shows forms, a call's run is found by that id and the call's, and the id of a question
names its thread.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from itertools import count
from secrets import token_urlsafe
from time import monotonic
from typing import Any

from fastapi import Response
from mcp import MCPError, types

from treadle.graph import StateSnapshot
from treadle.server.protocols.mcp import calls
from treadle.server.protocols.mcp.forms import forms_of
from treadle.server.protocols.mcp.tools import ServedTool, failed
from treadle.server.service import Run, Session, validated
from treadle.server.web import EVENT_STREAM, HEARTBEAT, Json, Trickle, server_event

_SHOWS_FORMS = "forms."
_ANSWER_SECONDS = 600
_POLL_SECONDS = 0.02, 1.0
"""How long to wait before the first look for an answer, and at most between two."""


def shows_forms(capabilities: Any) -> bool:
    modes = capabilities.get("elicitation") if isinstance(capabilities, dict) else None
    return isinstance(modes, dict) and ("form" in modes or "url" not in modes)


def new_session_id(capabilities: Any) -> str:
    return _SHOWS_FORMS * shows_forms(capabilities) + token_urlsafe(16)


async def cancel(session: Session, session_id: str, request_id: object) -> None:
    if session_id and (run := await session.runs.by_key(_key(session_id, request_id))):
        await calls.cancel(session, run)


async def take_answer(session: Session, form_id: object, result: object) -> None:
    """A client that could not show the form sends no result, which counts as the user's dismissing it."""
    thread_id, _, question_id = str(form_id).partition("/")
    filled = validated(types.ElicitResult, result or {"action": "cancel"})
    await calls.answer(session, thread_id, {question_id: filled})


def _key(session_id: str, request_id: object) -> str:
    return f"mcp {session_id} {request_id!r}"


class Call:
    def __init__(self, session: Session, session_id: str, request_id: str | int) -> None:
        self._session = session
        self._session_id = session_id
        self._id = request_id
        self._token: object = None
        self._count = count(1)
        self._run: Run

    async def respond(self, given: object) -> Response:
        try:
            params = validated(types.CallToolRequestParams, given)
            key = _key(self._session_id, self._id) if self._session_id else None
            self._run = await calls.begin(ServedTool.named(self._session, params.name), params.arguments, key)
        except MCPError as error:
            return Json({"jsonrpc": "2.0", "id": self._id, "error": _data(error.error)})
        except calls.REFUSALS as error:
            return Json(self._response(failed(str(error))))
        self._token = (params.meta or {}).get("progress_token")
        return Trickle(self._chunks(), EVENT_STREAM, on_disconnect=self._hang_up)

    async def _hang_up(self) -> None:
        """Nobody can join the call again."""
        await self._session.runs.cancel(self._run, "its client hung up")

    async def _chunks(self) -> AsyncGenerator[bytes, None]:
        while True:
            run = self._run
            async for line in calls.progress(self._session, run):
                yield self._progress(line)
            ending = await calls.ending(self._session, run)
            if not isinstance(ending, StateSnapshot):
                break
            if self._session_id.startswith(_SHOWS_FORMS):
                async for chunk in self._ask(run, ending):
                    yield chunk
            if self._run is run:
                ending = calls.left_waiting(run, ending)
                break
        yield server_event(self._response(ending))

    async def _ask(self, paused: Run, state: StateSnapshot) -> AsyncIterator[bytes]:
        """Send the first open question, and wait until the thread has another run."""
        question_id, form = next(iter(forms_of(state).items()))
        form_id = f"{paused.thread_id}/{question_id}"
        yield server_event(
            {"jsonrpc": "2.0", "id": form_id, "method": "elicitation/create", "params": _data(form)}
        )
        deadline, (pause, longest) = monotonic() + _ANSWER_SECONDS, _POLL_SECONDS
        while monotonic() < deadline:
            await asyncio.sleep(pause := min(pause * 1.5, longest))
            run = await calls.latest(self._session, paused.thread_id)
            if run and run.run_id != paused.run_id:
                self._run = run
                return
            if pause == longest:
                yield self._progress("Waiting for an answer")

    def _progress(self, line: str) -> bytes:
        if self._token is None:
            return HEARTBEAT
        params = {"progressToken": self._token, "progress": next(self._count), "message": line}
        return server_event({"jsonrpc": "2.0", "method": "notifications/progress", "params": params})

    def _response(self, result: types.CallToolResult) -> dict[str, Any]:
        return {"jsonrpc": "2.0", "id": self._id, "result": _data(result, "result_type")}


def _data(model: Any, *left_out: str) -> Any:
    return model.model_dump(by_alias=True, exclude_none=True, exclude=set(left_out))
