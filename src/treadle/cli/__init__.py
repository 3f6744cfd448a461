"""The `treadle` command. Its modules import heavy things inside functions, so that `--help` is quick."""

import io
import sys

__all__ = ["main"]


def main() -> None:
    """Run the command line. A failure is one line on stderr, unless TREADLE_DEBUG asks for its traceback."""
    from treadle.cli.app import app
    from treadle.cli.environment import load_env_file
    from treadle.cli.text import error_line, wants_tracebacks

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal has every character.
    try:
        load_env_file(".env")
        app(prog_name="treadle")
    except Exception as error:
        if wants_tracebacks():
            raise
        print(f"error: {error_line(error)}", file=sys.stderr)
        sys.exit(1)
