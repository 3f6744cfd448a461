"""Files that only their owner can read, since they hold people's conversations."""

import os
import stat
from contextlib import suppress
from functools import partial
from pathlib import Path

OWNER_ONLY = 0o600


def write_private(path: str | os.PathLike[str], data: bytes) -> None:
    """Write a new file that is private from its first byte. If that fails, no part of it is left.

    Raises OSError, such as FileExistsError.
    """
    file = open(path, "xb", opener=partial(os.open, mode=OWNER_ONLY))  # noqa: SIM115
    try:
        with file:
            file.write(data)
    except BaseException:
        with suppress(OSError):
            os.unlink(path)
        raise


def make_private(path: Path) -> None:
    """Take away the reading rights that a usual umask gives to everyone, if the file is this user's.

    A mode that someone must have chosen in order to share the file, such as 640, 660 or 666, is kept.
    """
    with suppress(OSError):
        found = path.stat()
        mode = stat.S_IMODE(found.st_mode)
        is_ours = hasattr(os, "geteuid") and found.st_uid == os.geteuid()
        if is_ours and mode & stat.S_IROTH and not mode & stat.S_IWOTH:
            path.chmod(mode & (0o770 if mode & stat.S_IWGRP else 0o700))
