"""A private PgBouncer on loopback, in front of a test's PostgreSQL server."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.ports import reserved_port
from tests.support.postgres import PASSWORD


@contextmanager
def pgbouncer(server, **settings):
    """Gives a function from a URL of the server to the same database's URL through the pooler."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if not program:
        import pytest

        give_up = pytest.fail if os.environ.get("TREADLE_REQUIRE_SERVICES") == "1" else pytest.skip
        give_up("PgBouncer is not installed (on Debian: apt-get install pgbouncer)")
    settings |= {"listen_addr": "127.0.0.1", "unix_socket_dir": "", "auth_file": "users"}
    lines = ["[databases]", f"* = host=127.0.0.1 port={server.port}", "[pgbouncer]"]
    # PgBouncer refuses to run as root.
    user = {"user": "nobody", "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory(prefix="treadle-pgbouncer-") as folder, reserved_port() as port:
        settings["listen_port"] = port
        Path(folder).chmod(0o755)
        Path(folder, "users").write_text(f'"treadle" "{PASSWORD}"\n')
        Path(folder, "ini").write_text(
            "\n".join(lines + [f"{key} = {value}" for key, value in settings.items()])
        )
        with subprocess.Popen([program, "-q", "ini"], cwd=folder, **user) as process:
            try:
                while not _is_listening(port):
                    assert process.poll() is None, "PgBouncer did not start"
                    time.sleep(0.01)
                yield lambda url: url.replace(f":{server.port}/", f":{port}/")
            finally:
                process.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
