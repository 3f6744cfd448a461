"""`treadle port`."""

from pathlib import Path
from typing import Annotated

import typer

from treadle.cli.text import one_line, safe


def port(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A LangGraph project, or one file of it.")],
    write: Annotated[bool, typer.Option("--write", help="Change the files, and show no diff.")] = False,
) -> None:
    """Port a LangGraph program to Treadle.

    It shows the changes as a diff, then lists what is left for you to do.
    """
    from treadle.port import port_folder

    changed, left = 0, []
    for file in port_folder(folder, write=write):
        changed += file.changed
        if file.changed:
            print(one_line(f"Ported {file.path}") if write else safe("\n".join(file.diff())))
        for line, advice, cell in file.leftovers:
            left.append(one_line(f"{file.path}:{f'cell {cell}:' if cell else ''}{line}: {advice}"))
    if left:
        print("\nLeft for you to do:", *left, "", sep="\n")
    files = f"{changed} file{'s' * (changed != 1)}"
    if not changed:
        print("No file needs a change.")
    else:
        print(f"Changed {files}." if write else f"{files} would change. Add --write to change them.")
