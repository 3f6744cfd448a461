"""One POST to /mcp. The SDK's server answers it, unless it belongs to a call in a session."""

from importlib.metadata import version
from typing import Any

from anyio import CancelScope
from fastapi import Request, Response
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from pydantic import BaseModel, StrictInt
from starlette.types import Message, Receive, Scope, Send

from treadle.graph import StateSnapshot
from treadle.server.protocols.mcp import calls, sessions
from treadle.server.protocols.mcp.forms import forms_of
from treadle.server.protocols.mcp.tools import ServedTool, failed
from treadle.server.service import Run, Session, StoppingError
from treadle.server.service.log import report
from treadle.server.web import read

_VERSION = version("treadle")


class _Envelope(BaseModel):
    id: StrictInt | str | None = None
    method: str | None = None
    params: dict[str, Any] | None = None
    result: Any = None


async def respond(session: Session, request: Request) -> Response:
    message, body = await read(request, _Envelope), await request.body()
    if request.headers.get("mcp-protocol-version") not in (None, *HANDSHAKE_PROTOCOL_VERSIONS):
        return _BySdk(session, body, streams=True)
    session_id, params = request.headers.get("mcp-session-id", ""), message.params or {}
    match message:
        case _Envelope(method="initialize"):
            session_id = sessions.new_session_id(params.get("capabilities"))
            return _BySdk(session, body, headers={"Mcp-Session-Id": session_id})
        case _Envelope(method="tools/call", id=str(id) | int(id)):
            return await sessions.Call(session, session_id, id).respond(params)
        case _Envelope(method="notifications/cancelled"):
            await sessions.cancel(session, session_id, params.get("requestId"))
        case _Envelope(method=None, id=str(id)):
            await sessions.take_answer(session, id, message.result)
        case _:
            return _BySdk(session, body)
    return Response(status_code=202)


class _BySdk(Response):
    """Each request gets a server of its own, which knows only its caller."""

    def __init__(
        self, session: Session, body: bytes, streams: bool = False, headers: dict[str, str] | None = None
    ) -> None:
        self.background = None
        self.init_headers(headers)
        self._session = session
        self._body = body
        self._streams = streams
        self._run: Run | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        unread: list[Message] = [{"type": "http.request", "body": self._body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *self.raw_headers]
            await send(message)

        server: Server[Any] = Server(
            "treadle", version=_VERSION, on_list_tools=self._list, on_call_tool=self._call
        )
        manager = StreamableHTTPSessionManager(
            server, stateless=True, json_response=not self._streams, max_request_body_size=len(self._body) + 1
        )
        async with manager.run():
            await manager.handle_request(scope, replay, marked)
        if self._run is not None:  # These clients cancel a call by hanging up, and the SDK drops its handler.
            await self._session.runs.cancel(self._run, "its client hung up")

    async def _list(self, context: ServerRequestContext[Any], params: object) -> types.ListToolsResult:
        tools = ServedTool.all_of(self._session)
        return types.ListToolsResult(tools=[tool.declaration(name) for name, tool in tools.items()])

    async def _call(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        tool = ServedTool.named(self._session, params.name)
        try:
            return await self._carry_out(tool, context, params)
        except calls.REFUSALS as error:
            self._run = None if isinstance(error, StoppingError) else self._run
            return failed(str(error))
        except Exception as error:  # The SDK would log it with its terminal escapes, and with no id.
            error_id = report("A request failed", error)
            problem = f"The server failed. Its log says why, under the error id {error_id}."
            raise MCPError(types.INTERNAL_ERROR, problem) from None

    async def _carry_out(
        self, tool: ServedTool, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        # A hang-up while the run is being accepted must not leave it running unknown.
        with CancelScope(shield=True):
            if params.request_state is None:
                run = self._run = await calls.begin(tool, params.arguments)
            else:
                given = params.input_responses or {}
                filled = {id: form for id, form in given.items() if isinstance(form, types.ElicitResult)}
                run = self._run = await calls.answer(self._session, params.request_state, filled)
        done = 0
        async for line in calls.progress(self._session, run):
            await context.session.report_progress(done := done + 1, message=line)
        self._run = None
        ending = await calls.ending(self._session, run)
        if not isinstance(ending, StateSnapshot):
            return ending
        capabilities = context.session.client_capabilities
        if not sessions.shows_forms(capabilities and capabilities.model_dump(exclude_none=True)):
            return calls.left_waiting(run, ending)
        asked: types.InputRequests = {
            id: types.ElicitRequest(params=form) for id, form in forms_of(ending).items()
        }
        return types.InputRequiredResult(input_requests=asked, request_state=run.thread_id)
