"""What the database keeps about a thread beside its log, and which must go when the thread does.

A thread may be deleted where no server runs, as by `treadle threads delete`, so the saver does this.
"""

from collections.abc import Collection

_DELETIONS = {
    "treadle_inbox": "thread_id = {}",
    "treadle_parts": "run_id IN (SELECT run_id FROM treadle_runs WHERE thread_id = {})",
    "treadle_runs": "thread_id = {}",
    "treadle_served_threads": "thread_id = {}",
}


def deletions(tables: Collection[str], placeholder: str) -> list[str]:
    """The statements for those tables that exist. Each takes the thread's id."""
    return [
        f"DELETE FROM {table} WHERE {condition.format(placeholder)}"
        for table, condition in _DELETIONS.items()
        if table in tables
    ]
