"""Bringing a checkpoint that older code wrote up to the graph's present schema.

Each checkpoint records how many of the graph's migrations its values have had. The rest are applied as it
is loaded, in memory, so reading writes nothing. They are stored when the thread next runs or is edited.
"""

from collections.abc import Callable, Sequence
from typing import Any

from treadle.engine.interface.control import START, Overwrite
from treadle.engine.program.nodes import Program
from treadle.engine.program.state import WHOLE, Values, isolated, owned
from treadle.engine.program.state.validation import is_same
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.jobs import FINISHED, Job, writes_of
from treadle.errors import InvalidUpdateError, ThreadVersionError
from treadle.storage.log.entries import CheckpointEntry
from treadle.storage.log.reader import Log


def pending_migrations(program: Program, log: Log, entry: CheckpointEntry) -> Sequence[Callable[[Any], Any]]:
    had, known = entry.body.get("migrations", 0), len(program.migrations)
    if had > known:
        raise ThreadVersionError(
            f"Thread {log.thread_id!r} was written by newer code: it has had {had} migration"
            f"{'s' * (had != 1)}, and this graph has {known}. It was left as it is. Use the newer code."
        )
    return program.migrations[had:]


def migrate(
    program: Program, log: Log, entry: CheckpointEntry, checkpoint: Checkpoint, present: Values | None
) -> None:
    """Migrate a checkpoint's values, and the writes that wait in it. `present` is the two, as stored."""
    old, jobs = checkpoint.values, checkpoint.jobs
    if jobs and jobs[0].node == START:  # The input is still to be applied, and is as old as the state.
        old, jobs[0] = program.channels.apply(old, [(START, [jobs[0].arg])]), Job(START, {})
    if present is None and any(job.status is FINISHED for job in jobs):
        jobs[:] = [job.afresh() if _needs_a_lost_reducer(program, old, job) else job for job in jobs]
        present = program.channels.apply(old, writes_of(jobs))
    checkpoint.values, checkpoint.is_migrated = _migrated(program, log, entry, old), True
    if present is not None:
        checkpoint.preview = _migrated(program, log, entry, present)


def _needs_a_lost_reducer(program: Program, values: Values, job: Job) -> bool:
    """After a crash in mid-step, a write to a key that has left the schema may add or may replace."""
    keys = {key for _, updates in writes_of([job]) for update in updates for key in update}
    return any(key in values and key not in program.channels.keys for key in keys)


def _migrated(program: Program, log: Log, entry: CheckpointEntry, values: Values) -> Values:
    channels, pending = program.channels, pending_migrations(program, log, entry)
    is_whole = WHOLE in channels.keys
    state = isolated(values.get(WHOLE) if is_whole else dict(values))
    for number, migration in enumerate(pending, len(program.migrations) - len(pending) + 1):
        try:
            state = migration(state)
            if not (is_whole or isinstance(state, dict)):
                raise InvalidUpdateError(f"A migration returns the new values as a dict, not {state!r:.60}.")
            if number == len(program.migrations):
                return _fitted(
                    program, values if "validated" in entry.body or not channels.model else {}, state
                )
        except Exception as error:
            name = getattr(migration, "__name__", type(migration).__name__)
            error.add_note(f"In migration {number} ({name}) of thread {log.thread_id!r}, which is unchanged.")
            raise
    return values


def _fitted(program: Program, before: Values, state: Any) -> Values:
    """What a migration changed is checked as a write is. Keys that the schema lacks are kept as they are."""
    channels = program.channels
    state = {WHOLE: state} if WHOLE in channels.keys else state
    kept = {key: before[key] for key in state if key in before and is_same(before[key], state[key])}
    changed = {key: value for key, value in state.items() if key not in kept}
    strays = {key: owned(changed.pop(key)) for key in changed.keys() - channels.keys.keys()}
    overwrites = {key: Overwrite(value) for key, value in changed.items()}
    writes = [
        ("migration", [channels.as_update(overwrites.get(WHOLE, overwrites), "migration")] if changed else [])
    ]
    values = channels.apply(kept | strays, writes)
    channels.validate(values, writes, fields_only=True)
    return channels.filled(dict(values))
