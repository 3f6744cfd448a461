"""A private PostgreSQL server on loopback, for tests and benchmarks.

with PostgresServer() as server:
    url = server.create_database()
"""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import psycopg

from tests.support.ports import reserved_port

PASSWORD = "scratch-s3cret"


class PostgresUnavailable(RuntimeError):
    pass


def find_binaries():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    initdb = debian[-1] if debian else shutil.which("initdb")
    if not initdb:
        raise PostgresUnavailable("PostgreSQL is not installed (on Debian: apt-get install postgresql)")
    return Path(initdb).resolve().parent


class PostgresServer:
    """Benchmarks pass `fsync=True`. Without it, data still survives a restart or a crash of the server."""

    def __init__(self, *, fsync=False, **settings):
        self._binaries = find_binaries()
        self._settings = {
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            "max_connections": 300,
            "shared_buffers": "64MB",
            "fsync": "on" if fsync else "off",
            **settings,
        }
        self._folder = Path(tempfile.mkdtemp(prefix="treadle-postgres-"))
        # PostgreSQL refuses to run as root.
        self._user = {"user": "nobody", "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
        self._process = None
        self._numbers = count(1)
        self._reservation = ExitStack()
        self.port = self._reservation.enter_context(reserved_port())

    def __enter__(self):
        try:
            self._initialize()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.stop(crash=True)
        self._reservation.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def url(self, database="postgres"):
        return f"postgresql://treadle:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def execute(self, sql, database="postgres"):
        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def create_database(self):
        """The URL of a new, empty database."""
        name = f"scratch_{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def dump(self, url, *options):
        """The database as plain SQL statements, without comments or psql's own commands."""
        sql = subprocess.check_output([self._binaries / "pg_dump", "--inserts", "--no-owner", *options, url])
        kept = (line for line in sql.splitlines() if line and not line.startswith((b"--", b"\\")))
        return b"".join(line + b"\n" for line in kept)

    def drop_database(self, url):
        self.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def start(self):
        options = [f"--{name}={value}" for name, value in {**self._settings, "port": self.port}.items()]
        log = self._folder / "log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [self._binaries / "postgres", "-D", "data", *options],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                **self._user,
            )
        deadline = time.monotonic() + 60
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                self.execute("SELECT 1")
                return
            except psycopg.OperationalError:
                time.sleep(0.02)
        raise RuntimeError(f"PostgreSQL did not start:\n{log.read_text()}")

    def stop(self, *, crash=False):
        """Shut down in good order or, with `crash`, at once, so that the next start must recover."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._process.wait(60)
            self._process = None

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()

    def _initialize(self):
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            for path in (self._folder, self._folder / "password"):
                shutil.chown(path, "nobody")
        options = ["--username=treadle", "--pwfile=password", "--auth=md5", "--encoding=UTF8", "--no-sync"]
        result = subprocess.run(
            [self._binaries / "initdb", "-D", "data", "--locale=C.UTF-8", *options],
            cwd=self._folder,
            capture_output=True,
            text=True,
            **self._user,
        )
        if result.returncode:
            raise RuntimeError(f"initdb failed:\n{result.stderr}")
