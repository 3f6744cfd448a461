"""Long-term memory. With an auth hook, each owner sees a store of their own."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Response
from pydantic import Field

from treadle.server.service.requests import Body, Filter, Offset, PageSize, read
from treadle.server.service.wire import Json
from treadle.server.web.responses import Caller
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
async def put(caller: Caller) -> Response:
    item = await read(caller.request, ItemPut)
    ttl = ... if item.ttl is None else item.ttl
    await _store(caller).aput(item.namespace, item.key, item.value, item.index, ttl=ttl)
    return Response(status_code=204)


@router.get("/items")
async def get(caller: Caller, namespace: str, key: str, refresh_ttl: bool | None = None) -> Response:
    item = await _store(caller).aget(namespace.split("."), key, refresh_ttl=refresh_ttl)
    if item is None:
        raise HTTPException(404, f"There is no item {key!r:.80} in {namespace!r:.80}.")
    return Json(item.dict())


@router.delete("/items")
async def delete(caller: Caller) -> Response:
    item = await read(caller.request, ItemAddress)
    await _store(caller).adelete(item.namespace, item.key)
    return Response(status_code=204)


@router.post("/items/search")
async def search(caller: Caller) -> Response:
    options = dict(await read(caller.request, ItemSearch))
    return Json({"items": [item.dict() for item in await _store(caller).asearch(**options)]})


@router.post("/namespaces")
async def namespaces(caller: Caller) -> Response:
    options = dict(await read(caller.request, NamespaceSearch))
    return Json({"namespaces": await _store(caller).alist_namespaces(**options)})


def _store(caller: Caller) -> BaseStore:
    """That of the first graph, unless the query names another. They differ only if one brought its own."""
    catalog = caller.service.catalog
    name = caller.request.query_params.get("assistant_id") or next(iter(catalog.graphs))
    store: BaseStore = catalog.graph_for(name, caller.owner).store
    return store
