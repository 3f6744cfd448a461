"""Runs that recur. Workers start them, so a server has them only with a queue."""

from typing import TYPE_CHECKING

from fastapi import APIRouter, Response

from treadle.errors import ConfigError
from treadle.server.service.admission import check_request
from treadle.server.service.requests import CronFilter, CronPatch, CronRequest, CronSearch, read, validated
from treadle.server.service.tables.sql import off_loop
from treadle.server.service.wire import Json
from treadle.server.web.responses import Caller

if TYPE_CHECKING:
    from treadle.server.runners.fleet.crons import Cron, Crons

router = APIRouter()


@router.post("/threads/{thread_id}/runs/crons")
@router.post("/runs/crons")
async def create(caller: Caller) -> Response:
    crons, owner = _crons(caller), caller.owner
    request = await read(caller.request, CronRequest)
    thread_id = caller.request.path_params.get("thread_id")
    check_request(caller.service.catalog, request, thread_id)
    if thread_id is not None:
        owner = (await off_loop(caller.service.threads.find, thread_id, owner)).owner
    return Json((await off_loop(crons.add, thread_id, owner, request)).to_wire())


@router.post("/runs/crons/search")
async def search(caller: Caller) -> Response:
    return Json(await off_loop(_crons(caller).search, caller.owner, await read(caller.request, CronSearch)))


@router.post("/runs/crons/count")
async def count(caller: Caller) -> Response:
    found = await off_loop(_crons(caller).matching, caller.owner, await read(caller.request, CronFilter))
    return Json(len(found))


@router.patch("/runs/crons/{cron_id}")
async def update(caller: Caller, cron_id: str) -> Response:
    crons = _crons(caller)
    changes = (await read(caller.request, CronPatch)).model_dump(exclude_unset=True)

    def edit(cron: "Cron") -> CronRequest:
        request = validated(CronRequest, cron.request.model_dump(exclude_unset=True) | changes)
        check_request(caller.service.catalog, request, cron.thread_id)
        return request

    return Json((await off_loop(crons.update, cron_id, caller.owner, edit)).to_wire())


@router.delete("/runs/crons/{cron_id}")
async def delete(caller: Caller, cron_id: str) -> Response:
    await off_loop(_crons(caller).delete, cron_id, caller.owner)
    return Response(status_code=204)


def _crons(caller: Caller) -> "Crons":
    if caller.service.runner.crons is None:
        raise ConfigError(
            "Crons need the queue. Serve with --queue and a postgresql:// database, and run `treadle worker`."
        )
    return caller.service.runner.crons
