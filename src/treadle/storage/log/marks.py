"""Marks: what a thread remembers beside its checkpoints. Only the newest mark of a scope counts.

An idempotency key's mark says that a call began, with a digest of its input, or that it ended. A memo's
mark holds a small value. Both can lapse through what comes later: other input ends an unfinished call,
and a new turn empties a turn's memos. Pruning removes that evidence, so it settles them first.
"""

from collections.abc import Iterable, Iterator

from treadle.storage.log.entries import KEY, MARK, PRUNED, SHORTCUT, CheckpointEntry, Entry, MarkEntry
from treadle.storage.log.reader import Log


def key_scope(idempotency_key: object) -> str:
    return f"{KEY}{idempotency_key}"


def memo_scope(per: str, name: str) -> str:
    return f"{MARK}{per}:{name}"


def is_memo(scope: str) -> bool:
    return scope.startswith(("@turn:", "@thread:"))


def is_of_turn(scope: str) -> bool:
    return scope.startswith("@turn:")


def is_superseded(log: Log, call: MarkEntry) -> bool:
    """Whether other input, or an edit, has come since this mark of a call with an idempotency key."""
    return "superseded" in call.body or any(map(_ends_a_call, log.since(call.seq)))


def current_memo(log: Log, scope: str) -> MarkEntry | None:
    memo = log.mark(scope)
    has_lapsed = memo and is_of_turn(scope) and any(map(_ends_a_turn, log.since(memo.seq)))
    return None if has_lapsed else memo


def after_pruning(entries: Iterable[Entry]) -> Iterator[MarkEntry]:
    """The marks that still count, in a form that needs no checkpoint. `entries` are oldest first."""
    newest: dict[str, MarkEntry] = {}
    calls_ended = turns_ended = 0
    for entry in entries:
        if isinstance(entry, MarkEntry):
            newest[entry.scope] = entry
        elif isinstance(entry, CheckpointEntry) and not entry.scope:
            calls_ended = entry.seq if _ends_a_call(entry) else calls_ended
            turns_ended = entry.seq if _ends_a_turn(entry) else turns_ended
    for scope, mark in newest.items():
        if scope in (PRUNED, SHORTCUT) or (is_of_turn(scope) and mark.seq < turns_ended):
            continue
        is_cut_off = scope.startswith(KEY) and "ended" not in mark.body and mark.seq < calls_ended
        yield MarkEntry(mark.seq, scope, {**mark.body, "superseded": True}) if is_cut_off else mark


def _ends_a_call(later: CheckpointEntry) -> bool:
    return later.source != "loop" and "restated" not in later.body and "steered" not in later.body


def _ends_a_turn(later: CheckpointEntry) -> bool:
    return later.begins_turn or (later.source == "fork" and "replaces" not in later.body)
