"""One caller's runs that recur. Workers start them, so a server has them only with a queue."""

from dataclasses import replace

from treadle.errors import ConfigError
from treadle.server.service.admission import check_request
from treadle.server.service.callers import Caller
from treadle.server.service.crons import Cron, Crons
from treadle.server.service.end_users import Rules
from treadle.server.service.requests import CronFilter, CronPatch, CronRequest, validated
from treadle.server.service.service import Service
from treadle.server.service.tables.sql import off_loop


class CronAccess:
    """`session.crons`: the caller's runs that recur. Without a queue, each method raises ConfigError."""

    def __init__(self, service: Service, caller: Caller) -> None:
        self._service = service
        self._caller = caller

    @property
    def are_offered(self) -> bool:
        """Whether the server has a queue, and so has crons."""
        return self._service.runner.crons is not None

    async def create(self, thread_id: str | None, request: CronRequest) -> Cron:
        """Schedule a run on a thread, or with None on a new thread each time."""
        crons, author, key = self._crons, self._caller, None
        await off_loop(self._check, request, thread_id)
        if thread_id is not None:
            thread = await off_loop(self._service.threads.find, self._caller, thread_id)
            author, key = Caller(thread.owner, author.grants), thread.thread_id
        return self._shown(await off_loop(crons.add, key, author, request))

    async def matching(self, wanted: CronFilter) -> list[Cron]:
        """All of the caller's crons that pass the filter."""
        return [*map(self._shown, await off_loop(self._crons.matching, self._caller, wanted))]

    async def update(self, cron_id: str, patch: CronPatch) -> Cron:
        """Replace the fields that the patch gives."""

        def edit(cron: Cron) -> CronRequest:
            kept = cron.request.model_dump(exclude_unset=True)
            for grant in cron.author.grants:
                self._caller.require(grant, "change a cron that a caller with more grants made")
            request = validated(CronRequest, kept | patch.model_dump(exclude_unset=True))
            self._check(request, self._shown(cron).thread_id)
            return request

        return self._shown(await off_loop(self._crons.update, cron_id, self._caller, edit))

    async def delete(self, cron_id: str) -> None:
        """Remove a cron, so that it starts no more runs."""
        await off_loop(self._crons.delete, cron_id, self._caller)

    @property
    def _crons(self) -> Crons:
        if self._service.runner.crons is None:
            raise ConfigError(
                "Crons need the queue. Serve with --queue and a postgresql:// database, "
                "and run `treadle worker`."
            )
        return self._service.runner.crons

    def _check(self, request: CronRequest, thread_id: str | None) -> None:
        """Each tick is checked again, against its thread as it is then."""
        catalog = self._service.catalog
        run = self._service.for_graph(self._caller, request)
        has_model = run.config.configurable.get("model")
        check_request(catalog, self._service.limits, run, thread_id)
        Rules(self._caller, catalog.outline(run.assistant_id)).run(run)
        if not has_model and (default := run.config.configurable.get("model")):  # Workers do not know it.
            configurable = {**request.config.configurable, "model": default}
            request.config = request.config.model_copy(update={"configurable": configurable})

    def _shown(self, cron: Cron) -> Cron:
        """What a caller with more grants put into a cron is not for this one to read."""
        request = cron.request
        if cron.author.grants and not self._caller.may("read"):
            kept = request.model_dump(exclude={"input", "command", "config", "context"}, exclude_unset=True)
            request = validated(CronRequest, kept)
        return replace(cron, thread_id=cron.thread_id and self._caller.id_of(cron.thread_id), request=request)
