"""AG-UI, which CopilotKit and its kind speak. One request is one run, and its thread id is the thread's."""

from functools import partial

from ag_ui.core import RunAgentInput
from fastapi import APIRouter, Request, Response

from treadle.server.protocols.ag_ui.messages import WITH_SUBGRAPHS
from treadle.server.protocols.ag_ui.replies import Reply
from treadle.server.protocols.ag_ui.turns import Turn
from treadle.server.service import NotFoundError, Run, RunRequest, Session, off_loop, validated
from treadle.server.service.requests import ThreadCreate
from treadle.server.web import EVENT_STREAM, CurrentSession, Protocol, Trickle, read

router = APIRouter(prefix="/ag-ui")

PROTOCOL = Protocol(router)


@router.post("/{name}")
async def run_agent(session: CurrentSession, request: Request, name: str) -> Response:
    session.graphs.check(name)
    given = await read(request, RunAgentInput)
    validated(ThreadCreate, {"thread_id": given.thread_id})
    turn = await _turn(session, name, given)
    asked = await off_loop(turn.request)
    if asked is None:  # The client only wants to catch up, also with a run that is under way.
        reply = Reply(session, turn, turn.last_run if turn.is_busy else None)
        return Trickle(reply.chunks(), EVENT_STREAM)
    run = await session.runs.start(given.thread_id, validated(RunRequest, asked))
    # Closing the connection is all that a client's Stop button does.
    stop = partial(session.runs.cancel, run, "its client hung up")
    return Trickle(Reply(session, turn, run).chunks(), EVENT_STREAM, on_disconnect=stop)


async def _turn(session: Session, name: str, given: RunAgentInput) -> Turn:
    runs: list[Run] = []
    try:
        runs = await session.runs.of_thread(given.thread_id, limit=1)
        state = await session.threads.state(given.thread_id, WITH_SUBGRAPHS)
    except NotFoundError:
        state = None
    turn = await off_loop(Turn, session, name, given, state, next(iter(runs), None))
    await turn.find_fork()
    return turn
