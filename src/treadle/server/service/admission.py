"""Checking a run before it is accepted, so that a client hears of its mistakes at once."""

import re
from typing import Any

from pydantic import ValidationError

from treadle.errors import ConfigError, InvalidUpdateError
from treadle.graph import END, RECURSION_LIMIT, START, GraphInfo, StateSnapshot, ThreadReader
from treadle.server.service.callers import Caller
from treadle.server.service.catalog import Catalog
from treadle.server.service.end_users import Rules
from treadle.server.service.errors import ConflictError
from treadle.server.service.execution import options_of
from treadle.server.service.limits import Limits
from treadle.server.service.requests import CheckpointRef, RunRequest, check_depth, describe, validated
from treadle.server.service.sizes import check_update
from treadle.server.service.tables.runs import thread_is_busy
from treadle.server.service.tables.threads import Thread
from treadle.server.service.threads import Threads
from treadle.server.service.typed_input import given_to

_RESERVED = ("idempotency_key", "thread_id", "busy_timeout", "on_busy", "owner")
_CONNECTION = re.compile(r"(base_?url|api_?(key|base|url)|auth_?token|default_?headers)$", re.IGNORECASE)


def check_request(catalog: Catalog, limits: Limits, request: RunRequest, thread_id: str | None) -> None:
    """Refuse what is wrong whatever the thread holds. A checkpoint named in the config moves out of it."""
    graph = catalog.graph(request.assistant_id)
    check_depth(limits.json_depth, [request.input, request.context, request.config.configurable])
    update = request.command.update if request.command else request.input
    check_update(limits, catalog.outline(request.assistant_id), update)
    check_config(catalog, request, thread_id)
    if request.command is not None and request.input is not None:
        raise ConfigError("Give a run either `input` or `command`, not both.")
    if thread_id is None and ((request.input is None and request.command is None) or request.address):
        raise ConfigError(
            "A run without a thread has nothing to continue. Give it an input, and no checkpoint."
        )
    try:
        given = given_to(catalog, request.assistant_id, request)
        graph.prepare(given, request.config.model_dump(), **options_of(request)).check()
    except ValidationError as error:
        raise InvalidUpdateError(
            f"The request does not fit {error.title}: {describe(error.errors())}"
        ) from None
    except (TypeError, ValueError) as error:
        raise InvalidUpdateError(str(error)) from None


def check_config(catalog: Catalog, request: RunRequest, thread_id: str | None) -> None:
    configurable = request.config.configurable
    if thread_id is not None and configurable.get("thread_id") == thread_id:
        del configurable["thread_id"]
    address = {key: configurable.pop(key) for key in CheckpointRef.model_fields if key in configurable}
    if address and not request.address:
        request.checkpoint = validated(CheckpointRef, address)
    for key in configurable.keys() & _RESERVED:
        raise ConfigError(f"A client may not set {key!r} in the config; the server sets it.")
    for settings in (configurable, request.context):
        _refuse_connections(settings)
        if isinstance(settings, dict) and settings.get("model") is not None:
            catalog.model(settings["model"])
    if catalog.shared and catalog.default_model and not configurable.get("model"):
        # Workers do not know this server's default.
        request.config = request.config.model_copy(
            update={"configurable": {**configurable, "model": catalog.default_model}}
        )
    most_steps = catalog.info(request.assistant_id).config.get("recursion_limit", RECURSION_LIMIT)
    if (request.config.recursion_limit or 0) > most_steps:
        raise ConfigError(f"recursion_limit may be at most {most_steps} for this graph.")


def _refuse_connections(settings: Any) -> None:
    if isinstance(settings, dict):
        for key in filter(lambda key: _CONNECTION.search(key[-40:].replace("-", "_")), settings):
            raise ConfigError(f"A client may not set {key[-40:]!r}. Base URLs and keys are the operator's.")
        settings = list(settings.values())
    for inner in settings if isinstance(settings, list) else ():
        _refuse_connections(inner)


def check_against_thread(
    threads: Threads, catalog: Catalog, caller: Caller, thread: Thread, request: RunRequest
) -> RunRequest:
    """The request as the thread can take it from this caller, or a refusal. It blocks."""
    thread_id, name = caller.id_of(thread.thread_id), request.assistant_id
    _check_graph(threads, catalog, caller, thread, name)
    if request.multitask_strategy == "reject" and (info := threads.info(thread)) and info.status == "busy":
        raise thread_is_busy(thread_id)
    stored, present = threads.state_at(thread, request.address), threads.state_at(thread, {})
    request = Rules(caller, catalog.outline(name), stored, present).run(request)
    if request.input is not None and not request.address:
        return request
    state = ThreadReader(threads.saver(thread), thread.thread_id).state(request.address)
    command = request.command
    if command is None and state.created_at is None and request.input is None and not thread.has_runs:
        raise InvalidUpdateError(f"Thread {thread_id!r} has nothing to continue. Give the run an input.")
    if request.input is None and not state.config["configurable"].get("checkpoint_ns"):
        graph = catalog.info(name)
        _check_gate(caller, graph, state, request)
        for node in {task.name for task in state.tasks} - {START, *graph.nodes, *graph.renamed}:
            raise ConflictError(
                f"The thread waits at node {node!r}, which graph {name!r} does not have. "
                "Use the graph that paused it, or compile this one with renamed=."
            )
    if command is not None and command.is_answer and not request.address:
        # Otherwise the second of two approvals would wait its turn, and approve whatever is asked next.
        command.resume = threads.reader(thread).match_answers(command.resume)
    return request


def _check_gate(caller: Caller, graph: GraphInfo, state: StateSnapshot, request: RunRequest) -> None:
    """Tell the client at once. The run itself would only stop there again, as it does at any other gate."""
    command = request.command
    if command is not None and (command.is_answer or command.goto == [END]):
        return
    for task in state.tasks:
        if task.name in graph.interrupt_before and not (
            task.error or task.interrupts or task.result or task.state
        ):
            caller.require("release", f"go on to {task.name!r}, where the graph waits for its operator")


def _check_graph(threads: Threads, catalog: Catalog, caller: Caller, thread: Thread, name: str) -> None:
    if thread.graph == name:
        return
    info, is_served = threads.info(thread), thread.graph in catalog.graphs
    is_out_of_reach = info is None and thread.stamp and thread.graph and not is_served
    if is_out_of_reach or ((thread.has_runs or info) and threads.saver(thread) is not catalog.saver(name)):
        raise ConflictError(f"Graph {name!r} keeps its threads elsewhere than this one. Start a new thread.")
    if (thread.has_runs or info) and thread.graph and is_served:
        old, new = catalog.outline(thread.graph), catalog.outline(name)
        if (old.writable, old.readable) != (
            new.writable,
            new.readable,
        ):  # One would open what the other hides.
            caller.require("steer", f"run graph {name!r} on a thread of graph {thread.graph!r}")
