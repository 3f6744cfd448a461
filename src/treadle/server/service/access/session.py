"""All that a protocol needs of the service."""

from treadle.server.service.access.assistants import AssistantAccess
from treadle.server.service.access.crons import CronAccess
from treadle.server.service.access.graphs import GraphAccess
from treadle.server.service.access.runs import RunAccess
from treadle.server.service.access.threads import ThreadAccess
from treadle.server.service.callers import Caller
from treadle.server.service.service import Service
from treadle.storage.stores import BaseStore


class Session:
    """The service as one caller may use it. It holds nothing, so one is made for each request."""

    def __init__(self, service: Service, caller: Caller) -> None:
        self.caller: Caller = caller
        self.graphs: GraphAccess = GraphAccess(service.catalog, caller)
        self.assistants: AssistantAccess = AssistantAccess(service, caller)
        self.threads: ThreadAccess = ThreadAccess(service, caller)
        self.runs: RunAccess = RunAccess(service, caller)
        self.crons: CronAccess = CronAccess(service, caller)
        self._catalog = service.catalog

    def store(self, graph: str | None = None) -> BaseStore:
        """The caller's memories in a graph's store, by default the first graph's."""
        store: BaseStore = self._catalog.graph_for(graph or self.graphs.names[0], self.caller.owner).store
        return store
