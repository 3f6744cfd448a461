"""Checking a run before it is accepted, so that a client hears of its mistakes at once."""

import re
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException

from treadle.engine.interface.config import RECURSION_LIMIT
from treadle.engine.interface.control import START
from treadle.engine.program.nodes import Program
from treadle.engine.program.state import WHOLE
from treadle.engine.run.interrupts import already_answered, match_answers
from treadle.engine.run.outcomes import interpret
from treadle.errors import ConfigError, InvalidUpdateError
from treadle.graph import CompiledGraph
from treadle.server.service.catalog import Catalog
from treadle.server.service.execution import options_of
from treadle.server.service.requests import CheckpointRef, RunRequest, describe, validated
from treadle.server.service.tables.runs import thread_is_busy
from treadle.server.service.tables.threads import Thread
from treadle.server.service.threads import Threads

_RESERVED = ("idempotency_key", "thread_id", "busy_timeout", "on_busy", "owner")
_CONNECTION = re.compile(r"(base_?url|api_?(key|base|url)|auth_?token|default_?headers)$", re.IGNORECASE)


def check_request(catalog: Catalog, request: RunRequest, thread_id: str | None) -> None:
    """Refuse what is wrong whatever the thread holds. A checkpoint named in the config moves out of it."""
    graph, configurable = catalog.graph(request.assistant_id), request.config.configurable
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
    most_steps = graph._program.config.get("recursion_limit", RECURSION_LIMIT)
    if (request.config.recursion_limit or 0) > most_steps:
        raise ConfigError(f"recursion_limit may be at most {most_steps} for this graph.")
    if request.command is not None and request.input is not None:
        raise ConfigError("Give a run either `input` or `command`, not both.")
    if thread_id is None and ((request.input is None and request.command is None) or request.address):
        raise ConfigError(
            "A run without a thread has nothing to continue. Give it an input, and no checkpoint."
        )
    try:
        _rehearse(graph, request)
    except ValidationError as error:
        raise InvalidUpdateError(
            f"The request does not fit {error.title}: {describe(error.errors())}"
        ) from None
    except (TypeError, ValueError) as error:
        raise InvalidUpdateError(str(error)) from None


def _refuse_connections(settings: Any) -> None:
    if isinstance(settings, dict):
        for key in filter(lambda key: _CONNECTION.search(key[-40:].replace("-", "_")), settings):
            raise ConfigError(f"A client may not set {key[-40:]!r}. Base URLs and keys are the operator's.")
        settings = list(settings.values())
    for inner in settings if isinstance(settings, list) else ():
        _refuse_connections(inner)


def _rehearse(graph: CompiledGraph, request: RunRequest) -> None:
    graph._frame(request.config.model_dump(), options_of(request))
    if request.command is not None:
        command = request.command.to_command()
        interpret(
            graph._program, START, type(command)(update=command.update, goto=command.goto), has_parent=False
        )
    elif request.input is not None:
        _check_input(graph._program, request.input)


def _check_input(program: Program, given: Any) -> None:
    channels = program.channels
    if WHOLE not in channels.keys:
        if not isinstance(given, dict):
            raise InvalidUpdateError(
                f"The input is an object with some of the keys {list(program.input.keys)}."
            )
        given = {key: value for key, value in given.items() if key in program.input.keys}
    update = channels.as_update(given, START)
    unreduced = {key: value for key, value in update.items() if key not in channels.reducers}
    channels.validate(unreduced, [(START, [unreduced])], fields_only=True)


def check_against_thread(threads: Threads, catalog: Catalog, thread: Thread, request: RunRequest) -> None:
    """Refuse what the thread cannot take, and tie an answer to the question that is open now. It blocks."""
    moves = threads.saver(thread) is not catalog.saver(request.assistant_id)
    if moves and (thread.has_runs or threads.info(thread)):
        raise HTTPException(
            409,
            f"Graph {request.assistant_id!r} keeps its threads elsewhere than this one. Start a new thread.",
        )
    if request.multitask_strategy == "reject" and (info := threads.info(thread)) and info.status == "busy":
        raise thread_is_busy(thread.thread_id)
    if request.input is not None and not request.address:
        return
    checkpoint, command = threads.checkpoint(thread, request.address), request.command
    if command is None and checkpoint is None and request.input is None and not thread.has_runs:
        raise InvalidUpdateError(
            f"Thread {thread.thread_id!r} has nothing to continue. Give the run an input."
        )
    if checkpoint is not None and request.input is None and not checkpoint.namespace:
        program = catalog.graph(request.assistant_id)._program
        for name in (
            {job.planned_as for job in checkpoint.jobs} - program.nodes.keys() - program.renamed.keys()
        ):
            raise HTTPException(
                409,
                f"The thread waits at node {name!r}, which graph {request.assistant_id!r} does not have. "
                "Use the graph that paused it, or compile this one with renamed=.",
            )
    if command is not None and command.is_answer and not request.address:
        if checkpoint is None:
            raise already_answered(thread.thread_id)
        # Otherwise the second of two approvals would wait its turn, and approve whatever is asked next.
        command.resume = match_answers(command.resume, checkpoint, thread.thread_id)
