"""A change to one file, as plain data, and the three tools by which a model asks for one.

{"text": ...}                                 the whole file, or None to delete it
{"old": ..., "new": ..., "everywhere": ...}   an edit
"""

from hashlib import blake2b
from typing import Any, TypeAlias

from treadle.files import replace_text, with_line_ends_of

Change: TypeAlias = dict[str, Any]

LONGEST_FILE = 10_000_000


def write_file(path: str, text: str) -> Change:
    """Create a text file, or replace all of one. To change a part, use edit_file.

    Args:
        path: The file. Its folders are made if need be.
        text: All that the file is to hold.
    """
    if path.endswith("/"):
        raise ValueError(f"{path!r} names a folder. Write a file in it, and the folder is made too.")
    if len(text) > LONGEST_FILE:
        raise ValueError(f"A file may have up to {LONGEST_FILE:,} characters. Split it.")
    return {"text": text}


def edit_file(path: str, old_text: str, new_text: str, replace_all: bool = False) -> Change:
    """Replace some text in a file. Several edits in one reply are made in order.

    Args:
        path: The file.
        old_text: The exact text to replace, with enough around it to occur only once.
        new_text: What to put in its place.
        replace_all: Replace it wherever it occurs.
    """
    return {"old": old_text, "new": new_text, "everywhere": replace_all}


def delete_file(path: str) -> Change:
    """Delete a file.

    Args:
        path: The file.
    """
    return {"text": None}


def is_deletion(change: Change) -> bool:
    return change.get("text", "") is None


def changed(path: str, text: str | None, change: Change) -> str | None:
    """A file's text after a change. None stands for a file that does not exist."""
    if change.get("text") is not None:
        return with_line_ends_of(text or "", change["text"])
    if text is None:
        raise no_such_file(path)
    if is_deletion(change):
        return None
    everywhere = change.get("everywhere", False)
    return replace_text(text, change["old"], change["new"], everywhere=everywhere, limit=LONGEST_FILE)


def no_such_file(path: str) -> FileNotFoundError:
    return FileNotFoundError(f"There is no {path!r}. Use list_files to see what there is.")


def report(path: str, change: Change) -> str:
    return f"{'Edited' if 'old' in change else 'Deleted' if is_deletion(change) else 'Wrote'} {path}."


def version_of(content: str | bytes | None) -> str:
    """Tells one content of a file from any other."""
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return "absent" if data is None else blake2b(data, digest_size=12).hexdigest()
