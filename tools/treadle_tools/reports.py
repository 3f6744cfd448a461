"""Saving a report, which is the only way in which a ready-made agent writes to the user's folder."""

import os

from treadle import Folder, tool

MAX_REPORT = 200_000


class Reports:
    """`write_report`, for new Markdown files under `root`. In an agent it waits for approval."""

    def __init__(self, root: str | os.PathLike[str] = ".") -> None:
        self._folder = Folder(root)
        self.write_report = tool("write_report", needs_approval=True)(self._write_report)
        """The tool `write_report(path, text)`, which saves a new Markdown file and never replaces one."""

    def _write_report(self, path: str, text: str) -> str:
        """Save a report as a new Markdown file. The user is asked first.

        Args:
            path: A new name that ends in .md, relative to the working folder.
            text: The whole report.
        """
        real, content = self._folder.resolve(path), text.encode(errors="replace")
        if real.suffix.lower() != ".md":
            raise ValueError(f"A report's name ends in .md, and {path!r} does not.")
        if len(text) > MAX_REPORT:
            raise ValueError(f"A report may have {MAX_REPORT} characters, not {len(text)}.")
        real.parent.mkdir(parents=True, exist_ok=True)
        try:
            with real.open("xb") as file:
                file.write(content)
        except FileExistsError:
            # After a crash the same call may run again, and finds its own work.
            if not (real.is_file() and real.stat().st_size == len(content) and real.read_bytes() == content):
                raise FileExistsError(f"{path!r} already exists and is kept. Choose another name.") from None
        return f"Saved {path}."
