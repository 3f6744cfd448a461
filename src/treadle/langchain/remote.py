"""A graph on a server, used as a local one is. It needs the `langgraph-sdk` client, but not LangGraph."""

import os
from collections.abc import AsyncIterator, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

from langchain_core.runnables import RunnableConfig, ensure_config

from treadle import flows, graph
from treadle.errors import ConfigError, MissingExtraError, TreadleError
from treadle.flows import Either, Flow
from treadle.graph import INTERRUPT, Interrupt, Task, current_task, interrupt
from treadle.langchain.runnables import FlowRunnable

_LOCAL_KEYS = ("thread_id", "checkpoint_id", "checkpoint_ns", "checkpoint_map")


class RemoteException(TreadleError):
    """The run failed on the server."""


class RemoteGraph(FlowRunnable):
    """It runs on the server's thread of the config's `thread_id`, or on none. States come back as JSON.

    Inside another graph, the remote graph's questions pause that one, and the answers are passed on.
    """

    def __init__(
        self,
        assistant_id: str,
        *,
        url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        client: Any = None,
        sync_client: Any = None,
        name: str | None = None,
    ) -> None:
        self.assistant_id, self.name = assistant_id, name or assistant_id
        # Left to itself, the client would also send the server a key that is meant for LangSmith.
        api_key = api_key or os.environ.get("LANGGRAPH_API_KEY")
        self._address = {"url": url, "api_key": api_key, "headers": headers}
        if client is not None:
            self.client = client
        if sync_client is not None:
            self.sync_client = sync_client

    @cached_property
    def client(self) -> Any:
        """The async `langgraph-sdk` client."""
        return self._connect("get_client")

    @cached_property
    def sync_client(self) -> Any:
        """The blocking `langgraph-sdk` client."""
        return self._connect("get_sync_client")

    def _connect(self, maker: str) -> Any:
        if self._address["url"] is None:
            raise ConfigError(f"RemoteGraph({self.assistant_id!r}) needs the server's url=.")
        try:
            import langgraph_sdk
        except ImportError:
            raise MissingExtraError("RemoteGraph needs a package. Run: pip install langgraph-sdk") from None
        return getattr(langgraph_sdk, maker)(**self._address)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        """Run the graph on its server, and return its state."""
        return flows.run(self._run(input, ensure_config(config), current_task(config), options))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        return await flows.arun(self._run(input, ensure_config(config), current_task(config), options))

    def flow(self, state: Any, task: Task | None) -> Flow[Any]:
        return self._run(state, task.config if task else ensure_config(), task, {})

    def _run(self, given: Any, config: Any, task: Task | None, options: dict[str, Any]) -> Flow[Any]:
        if task is None:
            output = yield from self._wait(given, config, options)
            return _with_interrupts(output)
        while True:
            # The node runs again after each answer, and must not send again what it sent before.
            key = f"remote-{task.next_number('remote')}"
            output = yield from task.record(key, partial(self._wait, given, config, options))
            if not (questions := isinstance(output, dict) and output.get(INTERRUPT)):
                return output
            given = graph.Command(resume={each["id"]: interrupt(each["value"]) for each in questions})

    def _wait(self, given: Any, config: Any, options: dict[str, Any], task: Task | None = None) -> Flow[Any]:
        request = self._request(given, config) | options
        output = yield Either(
            lambda: self.sync_client.runs.wait(**request, raise_error=False),
            lambda: self.client.runs.wait(**request, raise_error=False),
        )
        if isinstance(output, dict) and "__error__" in output:
            raise self._failure(output["__error__"])
        return output

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        """Run the graph on its server, and yield its chunks."""
        request = self._stream_request(input, config, options)
        for part in self.sync_client.runs.stream(**request):
            yield from self._chunks(part, request)

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> AsyncIterator[Any]:
        request = self._stream_request(input, config, options)
        async for part in self.client.runs.stream(**request):
            for chunk in self._chunks(part, request):
                yield chunk

    def _request(self, given: Any, config: Any) -> dict[str, Any]:
        configurable = config.get("configurable", {})
        sent = {
            key: value
            for key, value in configurable.items()
            if isinstance(value, str | int | float | list | dict) and key[0] != "_" and key not in _LOCAL_KEYS
        }
        request = {"thread_id": configurable.get("thread_id"), "assistant_id": self.assistant_id}
        request |= {"config": {"configurable": sent}, "if_not_exists": "create"}
        if not isinstance(given, graph.Command):
            return request | {"input": given}
        parts = {"update": given.update, "goto": given.goto or None, "resume": given.resume}
        return request | {
            "command": {k: v for k, v in parts.items() if v is not None and v is not graph.ABSENT}
        }

    def _stream_request(self, given: Any, config: Any, options: dict[str, Any]) -> dict[str, Any]:
        def remote(mode: str) -> str:
            return "messages-tuple" if mode == "messages" else mode

        modes = options.pop("stream_mode", None) or "updates"
        return self._request(given, ensure_config(config)) | {
            "stream_mode": remote(modes) if isinstance(modes, str) else [*map(remote, modes)],
            "stream_subgraphs": options.pop("subgraphs", False),
            **options,
        }

    def _chunks(self, part: Any, request: dict[str, Any]) -> Iterator[Any]:
        """A server's event in the shape of a local stream's chunk, unless it is only about the run."""
        mode, *namespace = part.event.split("|")
        if mode == "error":
            raise self._failure(part.data)
        if mode in ("metadata", "end"):
            return
        data = tuple(part.data) if mode == "messages" else _with_interrupts(part.data)
        labels = [tuple(namespace)] * request["stream_subgraphs"] + [mode] * isinstance(
            request["stream_mode"], list
        )
        yield (*labels, data) if labels else data

    def _failure(self, error: Any) -> RemoteException:
        return RemoteException(f"{self.assistant_id!r} failed on the server: {error}")


def _with_interrupts(output: Any) -> Any:
    if not isinstance(output, dict) or INTERRUPT not in output:
        return output
    return {**output, INTERRUPT: [Interrupt(each["value"], each["id"]) for each in output[INTERRUPT]]}
