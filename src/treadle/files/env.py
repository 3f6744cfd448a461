"""Reading a `.env` file, however it was saved."""

import io
import os
from pathlib import Path

from treadle.files.decoding import decode_text


def env_stream(path: str | os.PathLike[str]) -> io.StringIO:
    """The file's text, for python-dotenv's `stream=`."""
    return io.StringIO(decode_text(Path(path).read_bytes(), str(path)), newline=None)
