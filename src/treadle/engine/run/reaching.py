"""Passing an edit of a parent's state down to a subgraph that is under way. See also `carrying`."""

from typing import Any

from treadle.engine.interface.control import ABSENT, START
from treadle.engine.program.state import Update, Values
from treadle.engine.run.carrying import carried_past, only_adds
from treadle.engine.run.frame import Frame
from treadle.engine.run.inputs import read_input
from treadle.engine.thread.jobs import Job
from treadle.engine.thread.loading import Loader
from treadle.engine.thread.migrations import pending_migrations
from treadle.engine.thread.places import Role
from treadle.storage.codec import jsonlib
from treadle.storage.codec.trees import Tree, encode
from treadle.storage.log.entries import CheckpointEntry


def pass_edit_down(frame: Frame, caller: Job, loader: Loader, entry: CheckpointEntry) -> bool:
    """Bring a resumed subgraph in line with what it is given now. False if it must start afresh."""
    log, chain = loader.log, list(loader.since_input(entry))
    if chain[-1].source != "input":  # Its beginning was pruned, so there is nothing to compare with.
        return False
    told = next((data["given"] for data in map(log.data, chain) if "given" in data), None)
    old: dict[str, Tree] = _plain(told or log.data(chain[-1])["args"][0])
    new = _as_before(old, _given(frame, chain[-1]), _given(frame, chain[-1]))
    keys = caller.edited if frame.place.role is Role.NODE else old.keys() | new.keys()
    changed = {key: new.get(key, ABSENT) for key in keys if old.get(key, ABSENT) != new.get(key, ABSENT)}
    if changed and pending_migrations(frame.program, log, chain[-1]):
        # Its input and its writes are in an older shape, so nothing can be added to them.
        start = loader.load(chain[-1]).values
        return all(
            tree == (_plain(encode(start[key], "the input")) if key in start else ABSENT)
            for key, tree in changed.items()
        )
    if not all(only_adds(old.get(key, ABSENT), tree) for key, tree in changed.items()):
        return False
    if changed:
        given = loader.decode_update({**old, **changed})
        start = loader.load(chain[-1]).values
        _add(frame, given, _rebuilt(frame, start, given, loader.handed(entry), changed))
    return True


def _given(frame: Frame, start: CheckpointEntry) -> Tree:
    """The frame's input, as it would be read back from the log."""
    is_node = frame.place.role is Role.NODE
    given = read_input(frame.program, frame.input, is_node, starts_thread=not start.parent)
    return _plain(encode(given, "the input"))


def _plain(tree: Tree) -> Tree:
    return jsonlib.loads(jsonlib.dumps(tree))


def _as_before(old: Tree, once: Tree, again: Tree) -> Tree:
    """The input, with the old values for all that differs between two readings of it, such as new ids."""
    if once == again:
        return once
    if isinstance(once, dict) and isinstance(again, dict) and isinstance(old, dict):
        return {key: _as_before(old.get(key), item, again.get(key)) for key, item in once.items()}
    if isinstance(once, list) and isinstance(again, list) and isinstance(old, list):
        return [*map(_as_before, old, once, again), *once[len(old) :]]
    return old if type(old) is type(once) else once


def _rebuilt(
    frame: Frame, start: Values, given: Update, writes: list[Update], keys: dict[str, Any]
) -> Values:
    """These keys as they would be if the subgraph had been given this, and had then written the same."""
    values = start
    for update in (given, *writes):
        part = {key: value for key, value in update.items() if key in keys}
        updates = frame.as_input(values, part) if update is given else [part]
        values = frame.program.channels.apply(values, [(START, updates)])
    return {key: values[key] for key in keys}


def _add(frame: Frame, given: Update, changes: Values) -> None:
    before = frame.checkpoint
    values = {**before.values, **changes}
    jobs = [carried_past(frame.program, job, [changes], before.values, values) for job in before.jobs]
    for job in jobs:
        job.doubts = True
    after = before.next("update", jobs)
    after.values = values
    frame.store_checkpoint(after, before, extra={"given": given})
