"""`treadle threads`: looking after stored threads, without the graphs that wrote them."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle.cli.options import Db, resolve_db
from treadle.cli.text import one_line, safe
from treadle.errors import ConfigError

if TYPE_CHECKING:
    from treadle.storage.saver import Saver

app = typer.Typer(help="List, show, fork, export, prune and delete threads.", no_args_is_help=True)

Thread = Annotated[str, typer.Argument(metavar="THREAD", help="The thread's id.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Checkpoint = Annotated[
    str | None, typer.Option(metavar="ID", help="A checkpoint from `show --history`. By default, the latest.")
]

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_CALL_BLOCKS = ("tool_use", "tool_call", "function_call")
"""Some providers repeat a reply's tool calls among its content."""
_SPEAKERS = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool"}


@app.command("list")
def list_threads(
    db: Db = None,
    status: Annotated[str | None, typer.Option(help="Only idle, busy, interrupted or error.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only so many.")] = None,
    as_json: Json = False,
) -> None:
    """List threads, the most recently used first."""
    from treadle.storage.log.export import describe_thread

    with open_existing(db) as saver:
        threads = [*map(describe_thread, saver.list_threads(status=status, limit=limit))]  # type: ignore[arg-type]
    rows = [(t["thread_id"], t["status"], t["graph"] or "-", _local(t["updated_at"])) for t in threads]
    table = _table(("THREAD", "STATUS", "GRAPH", "UPDATED"), rows) if rows else "No threads."
    _report(as_json, threads, table)


@app.command()
def show(
    thread_id: Thread,
    db: Db = None,
    checkpoint: Checkpoint = None,
    history: Annotated[bool, typer.Option("--history", help="List its checkpoints too.")] = False,
    as_json: Json = False,
) -> None:
    """Show a thread's state, and what it waits for."""
    from treadle.storage.log.copies import find_checkpoint
    from treadle.storage.log.export import (
        describe_checkpoint,
        describe_state,
        describe_thread,
        require_thread,
    )
    from treadle.storage.log.reader import Log, steadily

    def describe(log: Log) -> dict[str, Any]:
        state = describe_state(log, find_checkpoint(log, checkpoint), present=not checkpoint)
        listed = [describe_checkpoint(log, entry) for entry in log.history("")] if history else None
        return state | ({"history": listed} if history else {})

    with open_existing(db) as saver:
        thread = require_thread(saver, thread_id)
        shown = describe_thread(thread) | steadily(saver, thread.thread_id, describe)
    _report(as_json, shown, "\n".join(_thread_lines(shown)))


@app.command()
def fork(
    thread_id: Thread,
    new_id: Annotated[
        str | None, typer.Argument(metavar="[NEW]", help="The copy's id. By default, a new one.")
    ] = None,
    db: Db = None,
    checkpoint: Checkpoint = None,
    as_json: Json = False,
) -> None:
    """Copy a thread, up to a checkpoint, to a new thread."""
    from treadle import flows
    from treadle.storage.log.copies import fork_thread

    new_id = f"{thread_id[:500]}-{os.urandom(3).hex()}" if new_id is None else new_id
    with open_existing(db) as saver:
        latest = flows.run(fork_thread(saver, thread_id, new_id, checkpoint))
    result = {"thread_id": new_id, "forked_from": thread_id, "checkpoint_id": latest}
    _report(as_json, result, f"Forked {thread_id} to {new_id}")


@app.command()
def export(
    thread_id: Thread,
    db: Db = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="A new file. By default, stdout.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="An export is JSON in any case.")] = False,
) -> None:
    """Write out a whole thread, for reading or for `treadle replay`."""
    from treadle.storage.log.export import dump_export, export_thread
    from treadle.storage.sql.private_files import write_private

    with open_existing(db) as saver:
        document = dump_export(export_thread(saver, thread_id))
    if output is None:
        _write_json(document.decode())
        return
    try:
        write_private(output, document)
    except OSError as error:
        raise ConfigError(f"Cannot create {output}: {error.strerror}. Choose another file.") from None
    _report(as_json, {"thread_id": thread_id, "output": str(output)}, f"Exported {thread_id} to {output}")


@app.command()
def prune(
    thread_id: Annotated[
        str | None, typer.Argument(metavar="[THREAD]", help="By default, every thread that is not busy.")
    ] = None,
    db: Db = None,
    keep_last: Annotated[
        int | None, typer.Option("--keep-last", "--keep", min=1, metavar="N", help="Keep N checkpoints.")
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Drop only those older than this, such as 30d or 12h.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Drop old checkpoints. The present state and its open questions stay."""
    if keep_last is None and older_than is None:
        raise ConfigError("Say what to prune: --keep-last N, --older-than AGE, or both.")
    age = None if older_than is None else _age(older_than)
    with open_existing(db) as saver:
        _require(saver, [] if thread_id is None else [thread_id])
        dropped = saver.prune(thread_id, keep_last=keep_last, older_than=age)
    _report(as_json, {"pruned": dropped}, f"Pruned {dropped} checkpoint{'s' * (dropped != 1)}.")


@app.command()
def delete(
    thread_ids: Annotated[list[str], typer.Argument(metavar="THREAD...", help="The threads' ids.")],
    db: Db = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first, as a terminal would.")] = False,
    as_json: Json = False,
) -> None:
    """Delete threads and all their history."""
    names = one_line(", ".join(thread_ids))
    with open_existing(db) as saver:
        _require(saver, thread_ids)
        if not yes and sys.stdin.isatty():
            typer.confirm(f"Delete {names} for good?", abort=True, err=True)
        for thread_id in thread_ids:
            saver.delete_thread(thread_id)
    _report(as_json, {"deleted": thread_ids}, f"Deleted {names}")


def open_existing(db: str | None) -> "Saver":
    """A mistyped path must not become a new, empty database."""
    from treadle.storage.savers import open_saver

    if db and "://" not in db and not Path(db).expanduser().exists():
        raise ConfigError(f"There is no database {db}. Check --db.")
    return open_saver(resolve_db(db))


def _require(saver: "Saver", thread_ids: Sequence[str]) -> None:
    from treadle.storage.log.export import require_thread

    for thread_id in thread_ids:
        require_thread(saver, thread_id)


def _age(text: str) -> timedelta:
    found = re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?([smhdw])", text.strip())
    if found is None:
        raise ConfigError(f"{text!r} is not an age. Write a number and s, m, h, d or w, such as 30d.")
    return timedelta(**{_UNITS[found[2]]: float(found[1])})


def _report(as_json: bool, data: Any, text: str) -> None:
    if as_json:
        _write_json(json.dumps(data, indent=2, ensure_ascii=False) + "\n")
    else:
        print(safe(text))


def _write_json(text: str) -> None:
    """JSON is UTF-8 in any locale. What it leaves bare and a terminal would obey is escaped here."""
    text = re.sub("[\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda found: f"\\u{ord(found[0]):04x}", text)
    sys.stdout.buffer.write(text.encode(errors="backslashreplace"))


def _local(moment: str) -> str:
    return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M:%S}"


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    cells = [[one_line(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _thread_lines(shown: dict[str, Any]) -> Iterator[str]:
    graph = f" of {shown['graph']}" if shown["graph"] else ""
    yield one_line(f"Thread {shown['thread_id']}{graph}: {shown['status']}")
    yield f"Checkpoint {shown['checkpoint_id']}, step {shown['step']}, {_local(shown['at'])}\n"
    for key, value in shown["values"].items():
        if isinstance(value, list) and value and all(map(_is_message, value)):
            yield f"{one_line(key)}:"
            yield from ("  " + _message_text(message).replace("\n", "\n    ") for message in value)
        else:
            yield f"{one_line(key)}: {_compact(value)}"
    for task in shown["tasks"]:
        yield f"\n{'Next' if task['writes'] is None else 'Finished'}: {task['node']}"
        yield from (f"  wrote {_compact(update)}" for update in task["writes"] or ())
        yield from (
            f"  asks {_compact(each['value'])} (question {each['id']})" for each in task["interrupts"]
        )
        if task["error"]:
            yield f"  failed: {one_line(task['error'])}"
    if "history" in shown:
        rows = [
            (each["checkpoint_id"], each["step"], each["source"], _local(each["at"]), ", ".join(each["next"]))
            for each in shown["history"]
        ]
        yield "\n" + _table(("CHECKPOINT", "STEP", "SOURCE", "AT", "NEXT"), rows)


def _is_message(value: Any) -> bool:
    """Storage leaves out a message's fields that hold their default."""
    if not isinstance(value, dict) or not isinstance(value.get("type"), str):
        return False
    content, calls = value.get("content", ""), value.get("tool_calls", [])
    has_parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    has_calls = isinstance(calls, list) and all(isinstance(call, dict) for call in calls)
    return value["type"] in _SPEAKERS and "id" in value and has_calls and (has_parts or type(content) is str)


def _message_text(message: dict[str, Any]) -> str:
    content = message.get("content", "")
    blocks = [{"text": content}] if isinstance(content, str) else content
    parts = [
        each.get("text", f"[{each.get('type')}]") for each in blocks if each.get("type") not in _CALL_BLOCKS
    ]
    for call in message.get("tool_calls", ()):
        parts.append(f"-> {call.get('name')}({call.get('arguments') or _compact(call.get('args', {}))})")
    name = f" ({one_line(message['name'])})" if message.get("name") else ""
    return f"{_SPEAKERS[message['type']]}{name}: " + "\n".join(map(str, filter(None, parts)))


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
