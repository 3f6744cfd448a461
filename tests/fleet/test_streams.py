"""The ways from a worker to a reader, and what they cost the database."""

import asyncio
from contextlib import closing, nullcontext

import psycopg
import pytest
from typer.testing import CliRunner

from tests.fleet.graphs import WORDS
from tests.support.fleet import Fleet
from tests.support.server import eventually
from treadle import ConfigError
from treadle.cli.app import app
from treadle.server import create_app
from treadle.server.runners.fleet.relay import IS_UP, Relay, place_for
from treadle.server.runners.fleet.signals import Receiver
from treadle.server.runners.fleet.tables import RELAYS

# Triggers, since the counter of transactions is shared with the other tests' databases.
NOTE_WRITES = """
    CREATE TABLE writes (transaction xid8, statement text);
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO public.writes VALUES (pg_current_xact_id(), current_query()); RETURN NULL; END $$"""
TRIGGERS = """
    SELECT format(
        'CREATE TRIGGER note AFTER INSERT OR UPDATE OR DELETE ON %I.%I FOR EACH ROW EXECUTE FUNCTION note()',
        schemaname, tablename)
    FROM pg_tables WHERE starts_with(tablename, 'treadle') OR schemaname = 'treadle_queue'"""
# How many of these there are depends on the machine's speed: renewing leases, indexing, and tidying up.
BY_THE_CLOCK = r"^\s*(UPDATE treadle_threads SET expires_at|DELETE FROM)|SET words = ''|treadle_queue.queues"


@pytest.fixture(scope="module")
def own(postgres):
    """A server and a worker. Each test leaves them linked."""
    targets = "tests.fleet.graphs:dictation", "tests.server.graphs:counter"
    with Fleet(postgres.create_database(), *targets) as fleet:
        fleet.first = fleet.server()
        fleet.sql = fleet.enter_context(psycopg.connect(fleet.url, autocommit=True)).execute
        fleet.sql(NOTE_WRITES)
        for (trigger,) in fleet.sql(TRIGGERS).fetchall():
            fleet.sql(trigger)
        fleet.worker()
        eventually(lambda: is_linked(fleet))
        yield fleet


def is_linked(fleet):
    """Whether a run's events go with its ending."""
    first, *_ = fleet.first.client.runs.stream(None, "counter", input={"count": 1}, stream_mode="custom")
    query = "SELECT run.xmin = part.xmin FROM treadle_runs run JOIN treadle_parts part USING (run_id)"
    return set(fleet.sql(f"{query} WHERE run_id = %s", [first.data["run_id"]])) == {(True,)}


class Dictation:
    """A turn whose model says a word only when the reader has the one before."""

    def __init__(self, server, folder):
        self._folder, self.thread = folder, server.new_thread()
        self.heard = []

    def start(self, server):
        runs, given = server.client.runs, {"messages": str(self._folder)}
        stream = runs.stream(self.thread, "dictation", input=given, stream_mode="messages-tuple")
        self.run_id = next(stream).data["run_id"]
        return stream

    def join(self, server, **options):
        stream = server.client.runs.join_stream(self.thread, self.run_id, **options)
        return (part for part in stream if part.event != "metadata")

    def hear(self, stream, words):
        for word in words:
            (self._folder / word).touch()
            self.heard.append(next(stream))
            assert self.heard[-1].data[0]["content"] == word

    def end(self, stream):
        (self._folder / "stop").touch()
        self.heard.extend(stream)
        assert self.heard[-1].data == {"status": "success"}
        assert "gap" not in [part.event for part in self.heard]


def test_a_lone_streamed_turn_makes_eight_commits_however_often_its_reader_hears(own, tmp_path):
    def is_done():
        return not own.sql("SELECT FROM treadle_queue.workflow_status WHERE status != 'SUCCESS'").rowcount

    turn = Dictation(own.first, tmp_path)
    eventually(is_done)
    own.sql("DELETE FROM writes")
    with psycopg.connect(own.url, autocommit=True) as listener:
        listener.execute("LISTEN treadle_news")
        stream = turn.start(own.first)
        turn.hear(stream, WORDS)
        turn.end(stream)
        eventually(is_done)
        assert not list(listener.notifies(timeout=0.01)), "a notification is a writing transaction too"
    commits = "SELECT min(statement) FROM writes GROUP BY transaction HAVING NOT bool_or(statement ~ %s)"
    statements = own.sql(commits, [BY_THE_CLOCK]).fetchall()
    assert len(statements) == 8, statements
    assert list(turn.join(own.first)) == turn.heard


def test_a_server_that_comes_in_mid_run_replays_it_and_follows_it(own, tmp_path):
    turn = Dictation(own.first, tmp_path)
    first = turn.start(own.first)
    turn.hear(first, WORDS[:2])
    first.close()
    second = own.server()
    late, rejoined = turn.join(second), turn.join(second, last_event_id=turn.heard[-1].id)
    assert [next(late), next(late)] == turn.heard
    turn.hear(rejoined, WORDS[2:4])
    for word in WORDS:
        (tmp_path / word).touch()
    turn.end(rejoined)
    assert list(late) == turn.heard[2:]
    second.process.kill()
    eventually(lambda: is_linked(own))


@pytest.mark.parametrize("column", ["password", "certificate"])
def test_a_stream_goes_on_through_the_table_while_its_link_is_refused(own, servers, sql, tmp_path, column):
    turn = Dictation(own.first, tmp_path)
    stream = turn.start(own.first)
    turn.hear(stream, WORDS[:2])
    assert not own.sql("SELECT FROM treadle_parts WHERE run_id = %s", [turn.run_id]).rowcount
    [(session, right)] = own.sql(f"SELECT session, {column} FROM treadle_relays WHERE {IS_UP}")
    [(wrong,), *_] = eventually(lambda: sql(f"SELECT {column} FROM treadle_relays"))
    change = f"UPDATE treadle_relays SET {column} = %s WHERE session = %s"
    own.sql(change, [wrong, session])
    eventually(lambda: own.sql("SELECT FROM treadle_parts WHERE run_id = %s", [turn.run_id]).rowcount)
    turn.hear(stream, WORDS[2:5])
    assert not is_linked(own)
    own.sql(change, [right, session])
    eventually(lambda: is_linked(own))
    turn.hear(stream, WORDS[5:7])
    for word in WORDS:
        (tmp_path / word).touch()
    turn.end(stream)
    assert list(turn.join(own.first)) == turn.heard


def test_beside_a_server_that_takes_no_calls_the_events_of_runs_share_their_transactions(own):
    deaf = own.server("--relay", "off")
    eventually(lambda: not is_linked(own))
    runs, given = deaf.client.runs, {"count": 200}
    with psycopg.connect(own.url) as holding:
        holding.execute("LOCK treadle_threads IN EXCLUSIVE MODE")  # So that the runs begin together.
        accepted = [runs.create(None, "counter", input=given, stream_mode="custom") for _ in range(8)]
    for run in accepted:
        parts = runs.join_stream(run["thread_id"], run["run_id"])
        assert [part.data["number"] for part in parts if part.event == "custom"] == [*range(200)]
    shared = "SELECT count(DISTINCT run_id) FROM treadle_parts WHERE run_id = ANY(%s) GROUP BY xmin::text"
    assert max(own.sql(shared, [[run["run_id"] for run in accepted]])) > (1,)
    deaf.process.kill()
    eventually(lambda: is_linked(own))


def test_the_password_is_in_no_statement_that_postgres_could_log(postgres_url):
    async def register(connection):
        relay = Relay(print)
        await relay.open(("127.0.0.1", 0))
        relay.register(connection)
        await relay.close()

    logged = []
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute(RELAYS.statements[0])
        connection.add_notice_handler(
            lambda note: logged.append(note.message_primary + str(note.message_detail))
        )
        connection.execute("SET log_statement = 'all'; SET client_min_messages = 'log'")
        asyncio.run(register(connection))
        [(certificate, password)] = connection.execute("SELECT certificate, password FROM treadle_relays")
    assert certificate in "".join(logged) and password not in "".join(logged)


def test_a_server_that_cannot_make_itself_known_says_why_once(postgres_url, caplog):
    tries = []

    def register(connection):
        tries.append(connection)
        Relay(print).register(connection)

    async def listen():
        with closing(Receiver(postgres_url, {}, register)):
            eventually(lambda: len(tries) > 3)

    asyncio.run(listen())
    assert len([message for message in caplog.messages if "treadle_relays" in message]) == 1


def test_the_relay_is_an_address_that_workers_can_call(postgres, tmp_path):
    assert place_for(None, postgres.url()) == ("127.0.0.1", 0)
    places = [place_for(relay, "") for relay in ("off", "10.0.0.5", "host:8124", "[fd00::5]:1")]
    assert places == [None, ("10.0.0.5", 0), ("host", 8124), ("fd00::5", 1)]
    for relay in ("", "0.0.0.0", "[::]:1", ":1", "host:port", "host:65536", "wss://host", "a@b", 8124):
        with pytest.raises(ConfigError, match="an address of this machine"):
            place_for(relay, "")
    with pytest.raises(ConfigError, match="needs queue"):
        create_app({}, db=tmp_path / "db", relay="off")


@pytest.mark.parametrize("own_host", ["127.0.0.1", "::1", "10.0.0.5", "fd00::5"])
def test_by_default_no_port_is_open_to_other_machines(postgres, monkeypatch, own_host):
    monkeypatch.setattr("treadle.server.runners.fleet.relay._own_host", lambda connection: own_host)
    assert place_for("auto", postgres.url()) == (own_host, 0)
    assert place_for(None, postgres.url()) == ((own_host, 0) if own_host in ("127.0.0.1", "::1") else None)


@pytest.mark.parametrize(
    ("options", "relay"),
    [
        ("--queue", None),
        ("--queue --host localhost", None),
        ("--queue --relay auto", "auto"),
        ("--queue --host 0.0.0.0", "auto"),
        ("--queue --host 0.0.0.0 --relay off", "off"),
        ("--host 0.0.0.0", None),
    ],
)
def test_the_command_asks_for_an_open_relay_only_if_its_api_is_open(monkeypatch, tmp_path, options, relay):
    def stop_here(graphs, **given):
        raise LookupError(given["relay"])

    monkeypatch.setattr("treadle.server.listening.listen", lambda host, port: nullcontext())
    monkeypatch.setattr("treadle.server.create_app", stop_here)
    command = ["serve", "tests.server.graphs:job", "--db", str(tmp_path / "db"), "--token", "t" * 32]
    assert CliRunner().invoke(app, [*command, *options.split()]).exception.args == (relay,)
