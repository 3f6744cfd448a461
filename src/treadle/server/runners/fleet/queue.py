"""All that the fleet asks of DBOS. Its workflows carry only ids, as JSON. Every method blocks."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from threading import Event
from typing import Any

import psycopg
import sqlalchemy
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer

from treadle.errors import ConfigError, StorageError
from treadle.server.service.tables.runs import Run
from treadle.server.service.tables.sql import SHARED_POOL_SIZE, Query
from treadle.storage.sql.postgres import READ_ONLY, PostgresDatabase, digest
from treadle.storage.sql.postgres_connection import shares_sessions

RUN, DUE, TICK = "treadle.run", "treadle.due", "treadle.tick"
"""The workflows: execute a run, put a delayed run in line, and start a cron's run."""

_APP, _RUNS, _TIMERS = "treadle", "runs", "timers"
# DBOS keeps a workflow for the code version that began it. Here any version goes on from the checkpoint.
_VERSION = "1"
# Workers are woken when there is work. This is for the signals that get lost.
_POLL_SECONDS = 0.25
_SWEEP, _KEPT = 2000, timedelta(minutes=1)

_COMMON = f"""positional_args => ARRAY[to_json(CAST(:run_id AS text))],
    app_version => '{_VERSION}', application_name => '{_APP}'"""
# DBOS orders by priority and then by the millisecond, which can tie, or differ from the order of commits.
_ENQUEUE = f"""SELECT {{queue}}.enqueue_workflow('{RUN}', '{_RUNS}', {_COMMON},
    workflow_id => :run_id, queue_partition_key => :thread_id,
    priority => (
        SELECT coalesce(max(priority), 0) + 1 FROM {{queue}}.workflow_status WHERE queue_name = '{_RUNS}'
        AND status IN ('ENQUEUED', 'PENDING') AND queue_partition_key = :thread_id))"""
_DELAY = f"""SELECT {{queue}}.enqueue_workflow('{DUE}', '{_TIMERS}', {_COMMON},
    workflow_id => concat('due-', CAST(:run_id AS text)), delay_until_epoch_ms => :due_ms)"""


def queue_schema(schema: str) -> str:
    """Where DBOS keeps its tables for the fleet whose own are in `schema`. The name needs no quotes."""
    if schema == "public":
        return "treadle_queue"
    return f"treadle_queue_{schema if re.fullmatch('[a-z0-9_]{1,49}', schema) else digest(schema).hex()}"


class Queue:
    """The queue as any process sees it. DBOS's tables are made if need be."""

    def __init__(self, url: str) -> None:
        self._database = PostgresDatabase(url, None, 1)
        self._closing = Event()
        self._engines: list[sqlalchemy.Engine] = []
        with self._as_storage_errors():
            with self._database.connect() as connection, self._database.connect() as other:
                if shares_sessions(connection, other):
                    raise ConfigError(
                        f"{self._database.name} is a pooler in transaction mode, and the queue needs "
                        "sessions of its own. Connect to PostgreSQL itself, or use session mode."
                    )
                self.schema = queue_schema(connection.schema)
                name = connection.info.dbname
            parameters = {"target_session_attrs": "read-write"} | self._database.address.parameters()
            password = parameters.pop("password", None)
            location = sqlalchemy.URL.create(
                "postgresql+psycopg", "", password, database=name, query=parameters
            )
            DBOS.migrate(location.render_as_string(hide_password=False), schema=self.schema)
            self._client = DBOSClient(
                system_database_engine=self._engine(self._connect, size=1),
                dbos_system_schema=self.schema,
                serializer=DBOSPortableJSONSerializer(),
                application_name=_APP,
                retry_connection_errors=False,
                lazy=True,
            )

    def enqueue(self, query: Query, run: Run) -> None:
        """Give a run its workflow, if it has none. The transaction must have locked its thread's row."""
        if run.due_at is None:
            query(_ENQUEUE.format(queue=self.schema), {"run_id": run.run_id, "thread_id": run.thread_id})
        else:
            query(_DELAY.format(queue=self.schema), {"run_id": run.run_id, "due_ms": int(run.due_at * 1000)})

    def configure(self, concurrency: int) -> None:
        """Make DBOS's queues, or change how many runs each worker is given at once."""
        with self._as_storage_errors():
            self._client.register_queue(_TIMERS, polling_interval_sec=2 * _POLL_SECONDS)
            self._client.register_queue(
                _RUNS,
                partition_concurrency=1,
                worker_concurrency=concurrency,
                polling_interval_sec=_POLL_SECONDS,
            )

    def hand_on(self, run_id: str) -> None:
        """Give up a run's workflow. It stays first in its thread's line."""
        with self._as_storage_errors():
            self._client.resume_workflow(run_id)

    def schedule(self, cron_id: str, schedule: str, timezone: str | None) -> None:
        entry: Any = {"schedule_name": cron_id, "workflow_name": TICK, "queue_name": _TIMERS}
        entry |= {"schedule": schedule, "cron_timezone": timezone, "context": cron_id}
        with self._as_storage_errors():
            self._client.apply_schedules([entry])

    def unschedule(self, cron_id: str) -> None:
        with self._as_storage_errors():
            self._client.delete_schedule(cron_id)

    def sweep(self) -> bool:
        """Delete some finished workflows, as the run table is the record. Says whether there may be more."""
        with self._as_storage_errors():
            finished = self._client.list_workflows(
                status="SUCCESS",
                completed_before=(datetime.now(UTC) - _KEPT).isoformat(),
                limit=_SWEEP,
                load_input=False,
                load_output=False,
            )
            self._client.delete_workflows([workflow.workflow_id for workflow in finished])
        return len(finished) == _SWEEP

    def consume(self, worker_id: str, workflows: Mapping[str, Callable[..., Any]]) -> None:
        """Start to execute workflows on the running event loop. A process can do so for one queue."""
        DBOS(
            config={
                "name": _APP,
                "system_database_engine": self._engine(self._connect_patiently, size=SHARED_POOL_SIZE),
                "dbos_system_schema": self.schema,
                "run_migrations": False,
                "application_version": _VERSION,
                "executor_id": worker_id,
                "serializer": DBOSPortableJSONSerializer(),
                "enable_otlp": False,
                "log_level": "WARNING",
                "scheduler_polling_interval_sec": 1,
            }
        )
        for name, function in workflows.items():
            # DBOS would count a drain as a failure. The run table counts the real ones.
            DBOS.workflow(name=name, max_recovery_attempts=None)(function)
        DBOS.launch()

    def wake(self) -> None:
        """Have this process look for runs now."""
        with suppress(Exception):  # It is not consuming yet, or any more.
            DBOS.wake_queue(_RUNS)

    def take_from(self, worker_ids: list[str]) -> int:
        """Put these workers' workflows back in line, and count them."""
        return len(DBOS.recover_workflows(worker_ids))

    def stop_consuming(self, seconds: float) -> None:
        """Take no more workflows, and wait at most so long for those that have begun."""
        DBOS.destroy(destroy_registry=True, workflow_completion_timeout_sec=int(seconds) + 1)

    def close(self) -> None:
        self._closing.set()
        for engine in self._engines:
            engine.dispose()

    def _engine(self, connect: Callable[[], Any], size: int) -> sqlalchemy.Engine:
        engine = sqlalchemy.create_engine(
            "postgresql+psycopg://", creator=connect, pool_size=size, max_overflow=0, pool_pre_ping=True
        )
        sqlalchemy.event.listen(engine, "handle_error", _reconnect_after_failover)
        self._engines.append(engine)
        return engine

    def _connect(self) -> psycopg.Connection[Any]:
        connection = self._database.connect()
        # A process that freezes in a transaction must not keep other workers from its rows.
        connection.execute("SET idle_in_transaction_session_timeout = '3s'")
        connection.autocommit, connection.per_transaction = False, None
        return connection

    def _connect_patiently(self) -> psycopg.Connection[Any]:
        """After a long outage, DBOS's own backoff would leave the queue unread for a minute more."""
        while True:
            try:
                return self._connect()
            except psycopg.OperationalError:
                if self._closing.wait(_POLL_SECONDS):
                    raise

    @contextmanager
    def _as_storage_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlalchemy.exc.SQLAlchemyError, psycopg.Error) as error:
            reason = str(getattr(error, "orig", error)).partition("\n")[0].rstrip(".")
            raise StorageError(f"Cannot use the queue in {self._database.name}: {reason}.") from None


def _reconnect_after_failover(failure: sqlalchemy.engine.ExceptionContext) -> None:
    if getattr(failure.original_exception, "sqlstate", None) == READ_ONLY:
        failure.is_disconnect = True
