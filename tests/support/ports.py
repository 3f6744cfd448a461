"""Ports for servers that cannot choose their own, or that must come back on the same one."""

import socket
import sys
from contextlib import contextmanager


@contextmanager
def reserved_port():
    """A free port on loopback, which the system gives to nobody else who asks for a free one.

    Linux lets a server listen beside a socket that is only bound. Elsewhere the port cannot be held.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        yield port
