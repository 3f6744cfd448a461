"""Long-term memory. With an auth hook, each owner sees a store of their own."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from treadle.server.service import NotFoundError, Session
from treadle.server.service.requests import Body, Filter, Offset, PageSize
from treadle.server.web import CurrentSession, Json, read
from treadle.storage.stores import BaseStore

router = APIRouter(prefix="/store")


class ItemAddress(Body):
    namespace: list[str]
    key: str


class ItemPut(ItemAddress):
    value: dict[str, Any]
    index: Literal[False] | list[str] | None = None
    ttl: float | None = None


class ItemSearch(Body):
    namespace_prefix: list[str] = Field(default_factory=list)
    filter: Filter = Field(default_factory=dict)
    query: Annotated[str, Field(max_length=10_000)] | None = None
    limit: PageSize = 10
    offset: Offset = 0
    refresh_ttl: bool | None = None


class NamespaceSearch(Body):
    prefix: list[str] | None = None
    suffix: list[str] | None = None
    max_depth: Offset | None = None
    limit: PageSize = 100
    offset: Offset = 0


@router.put("/items")
async def put(session: CurrentSession, request: Request) -> Response:
    item = await read(request, ItemPut)
    ttl = ... if item.ttl is None else item.ttl
    await _store(session, request).aput(item.namespace, item.key, item.value, item.index, ttl=ttl)
    return Response(status_code=204)


@router.get("/items")
async def get(
    session: CurrentSession, request: Request, namespace: str, key: str, refresh_ttl: bool | None = None
) -> Response:
    item = await _store(session, request).aget(namespace.split("."), key, refresh_ttl=refresh_ttl)
    if item is None:
        raise NotFoundError(f"There is no item {key!r:.80} in {namespace!r:.80}.")
    return Json(item.dict())


@router.delete("/items")
async def delete(session: CurrentSession, request: Request) -> Response:
    item = await read(request, ItemAddress)
    await _store(session, request).adelete(item.namespace, item.key)
    return Response(status_code=204)


@router.post("/items/search")
async def search(session: CurrentSession, request: Request) -> Response:
    options = dict(await read(request, ItemSearch))
    return Json({"items": [item.dict() for item in await _store(session, request).asearch(**options)]})


@router.post("/namespaces")
async def namespaces(session: CurrentSession, request: Request) -> Response:
    options = dict(await read(request, NamespaceSearch))
    return Json({"namespaces": await _store(session, request).alist_namespaces(**options)})


def _store(session: Session, request: Request) -> BaseStore:
    """That of the first graph, unless the query names another. They differ only if one brought its own."""
    return session.store(request.query_params.get("assistant_id"))
