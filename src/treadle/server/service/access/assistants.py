"""One caller's assistants. Each served graph is one, under its own name, and callers may save more.

Those that the operator saves are for every owner to run, but not to change.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any
from uuid import uuid4

from treadle.errors import ConfigError
from treadle.server.service.admission import check_config
from treadle.server.service.callers import NOBODY, Caller
from treadle.server.service.errors import ConflictError, ForbiddenError, TooLargeError
from treadle.server.service.requests import (
    AssistantCreate,
    AssistantPatch,
    AssistantSearch,
    AssistantVersion,
    ConfigBody,
    RunRequest,
    VersionSearch,
    contains,
    validated,
)
from treadle.server.service.service import Service
from treadle.server.service.tables.assistants import Assistant
from treadle.server.service.tables.sql import off_loop

_MOST_BYTES = 2**18


class AssistantAccess:
    """`session.assistants`: each served graph under its own name, and the assistants that were saved.

    A method that takes an assistant's id raises NotFoundError unless the caller may use that assistant.
    """

    def __init__(self, service: Service, caller: Caller) -> None:
        self._table = service.assistants
        self._catalog = service.catalog
        self._caller = caller

    async def get(self, assistant_id: str) -> Assistant:
        """An assistant, in its present version."""
        return self._shown(await self._find(assistant_id))

    async def search(self, search: AssistantSearch) -> tuple[list[Assistant], int]:
        """One page of the assistants that match, and how many match in all."""
        found = [
            each
            for each in (*map(self._of_graph, self._catalog.graphs), *await self._saved())
            if search.graph_id in (None, each.saved.graph_id)
            and search.name.casefold() in each.saved.name.casefold()
            and contains(each.saved.metadata, search.metadata)
        ]
        found.sort(key=lambda each: _field(each, search.sort_by), reverse=search.sort_order == "desc")
        return await self._whole(found[search.offset :][: search.limit]), len(found)

    async def versions(self, assistant_id: str, search: VersionSearch) -> list[Assistant]:
        """One page of an assistant's versions, newest first."""
        current = await self._find(assistant_id)
        versions = [current]
        if assistant_id not in self._catalog.graphs:
            versions = await off_loop(self._table.versions, current.assistant_id)
        found = [each for each in versions if contains(each.saved.metadata, search.metadata)]
        return await self._whole(found[search.offset :][: search.limit])

    async def create(self, request: AssistantCreate) -> Assistant:
        """Save an assistant. An id that is taken raises ConflictError, unless `if_exists` says otherwise."""
        given = request.model_dump(include=set(AssistantVersion.model_fields), exclude_unset=True)
        saved, chosen = self._checked(given), request.assistant_id
        key = self._caller.key_of(chosen) if chosen else str(uuid4())
        known = await off_loop(self._table.find, self._caller, chosen) if chosen else None
        is_taken = known is not None or chosen in self._catalog.graphs
        is_new = not is_taken and await off_loop(self._table.add, key, self._caller.owner, saved)
        if not is_new and request.if_exists == "raise":
            raise ConflictError(f"The assistant id {chosen!r} is taken. Choose another, or leave it out.")
        return await self.get(chosen or key)

    async def update(self, assistant_id: str, patch: AssistantPatch) -> Assistant:
        """Save a new version. Metadata is added to, and whatever else is given is replaced."""

        def edit(old: AssistantVersion) -> AssistantVersion:
            changes = patch.model_dump(exclude_unset=True) | {"metadata": old.metadata | patch.metadata}
            return self._checked(old.model_dump(exclude_unset=True) | changes)

        return self._shown(await off_loop(self._table.revise, await self._own_key(assistant_id), edit))

    async def choose_version(self, assistant_id: str, version: int) -> Assistant:
        """Make a saved version the present one."""
        return self._shown(await off_loop(self._table.choose, await self._own_key(assistant_id), version))

    async def delete(self, assistant_id: str) -> None:
        """Remove a saved assistant with all its versions."""
        await off_loop(self._table.delete, await self._own_key(assistant_id))

    async def _find(self, assistant_id: str) -> Assistant:
        if assistant_id not in self._catalog.graphs:
            if found := await off_loop(self._table.find, self._caller, assistant_id):
                return found
            self._catalog.graph(assistant_id)
        return self._of_graph(assistant_id)

    async def _own_key(self, assistant_id: str) -> str:
        if assistant_id in self._catalog.graphs:
            raise ConflictError(
                f"{assistant_id!r} is a served graph, which only its code can change. "
                "Create an assistant with it as graph_id."
            )
        found = await self._find(assistant_id)
        if not self._caller.owns(found.owner):
            raise ForbiddenError(f"Assistant {assistant_id!r} is the operator's. Create one of your own.")
        return found.assistant_id

    async def _saved(self) -> list[Assistant]:
        return await off_loop(self._table.usable_by, self._caller)

    async def _whole(self, page: Iterable[Assistant]) -> list[Assistant]:
        return await off_loop(lambda: [self._shown(self._table.whole(each)) for each in page])

    def _checked(self, given: dict[str, Any]) -> AssistantVersion:
        """A saved config may hold only what a run's may. Each run checks it again."""
        saved = validated(AssistantVersion, given)
        if len(saved.model_dump_json().encode()) > _MOST_BYTES:
            raise TooLargeError(f"An assistant may take {_MOST_BYTES} bytes as JSON.")
        trial = RunRequest(
            assistant_id=saved.graph_id, config=saved.config.model_copy(deep=True), context=saved.context
        )
        check_config(self._catalog, trial, None)
        if trial.address:
            raise ConfigError("An assistant's config cannot name a checkpoint. Name it in the run.")
        return saved

    def _of_graph(self, name: str) -> Assistant:
        about = {"description": self._catalog.info(name).description, "metadata": {"created_by": "system"}}
        saved = AssistantVersion.model_construct(None, graph_id=name, name=name, **about)
        return Assistant(name, NOBODY, 1, self._catalog.loaded_at, self._catalog.loaded_at, saved)

    def _shown(self, assistant: Assistant) -> Assistant:
        saved = assistant.saved
        if not (self._caller.owns(assistant.owner) or self._caller.may("read")):
            saved = saved.model_copy(update={"config": ConfigBody(), "context": {}})
        return replace(assistant, assistant_id=self._caller.id_of(assistant.assistant_id), saved=saved)


def _field(assistant: Assistant, name: str) -> Any:
    return getattr(assistant.saved if name in ("graph_id", "name") else assistant, name)
