"""Runs that recur."""

from fastapi import APIRouter, Request, Response

from treadle.server.protocols.langgraph import shapes
from treadle.server.service.requests import CronFilter, CronPatch, CronRequest, CronSearch
from treadle.server.web import CurrentSession, Json, read

router = APIRouter()


@router.post("/threads/{thread_id}/runs/crons")
@router.post("/runs/crons")
async def create(session: CurrentSession, request: Request) -> Response:
    cron = await session.crons.create(request.path_params.get("thread_id"), await read(request, CronRequest))
    return Json(shapes.cron(cron))


@router.post("/runs/crons/search")
async def search(session: CurrentSession, request: Request) -> Response:
    body = await read(request, CronSearch)
    found = sorted(
        map(shapes.cron, await session.crons.matching(body)),
        key=lambda cron: (cron[body.sort_by] is None, cron[body.sort_by] or "", cron["cron_id"]),
        reverse=body.sort_order == "desc",
    )
    return Json([shapes.selected(cron, body.select) for cron in found[body.offset :][: body.limit]])


@router.post("/runs/crons/count")
async def count(session: CurrentSession, request: Request) -> Response:
    return Json(len(await session.crons.matching(await read(request, CronFilter))))


@router.patch("/runs/crons/{cron_id}")
async def update(session: CurrentSession, request: Request, cron_id: str) -> Response:
    return Json(shapes.cron(await session.crons.update(cron_id, await read(request, CronPatch))))


@router.delete("/runs/crons/{cron_id}")
async def delete(session: CurrentSession, cron_id: str) -> Response:
    await session.crons.delete(cron_id)
    return Response(status_code=204)
