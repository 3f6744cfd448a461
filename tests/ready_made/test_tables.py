import sqlite3
import sys
from contextlib import closing

import pytest

from treadle_tools import Tables, tables

CLEAN = 'day,item,price,zip\n2024-01-15,Café,1250.5,01234\n2024-02-03,"Mug, large",-3,90210\n'
ROWS = "day | item | price | zip\n2024-01-15 | Café | 1250.5 | 01234\n2024-02-03 | Mug, large | -3 | 90210"
MEASURE = """import resource, subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]])
open(sys.argv[0] + ".kB", "w").write(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
"""


@pytest.fixture
def query(tmp_path):
    def query(text, sql="SELECT * FROM data"):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Tables(tmp_path).query_data("t.csv", sql)

    return query


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\u00a0"),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace("\n", ",\n\n") + ",,,,\n",
        CLEAN.replace(",", ", ").replace(",  ", ", "),
        f"```csv\n{CLEAN}```\n",
        CLEAN.replace("1250.5", '"1,250.50"').replace("-3", "(3.00)"),
        CLEAN.replace("1250.5", "1.2505E+03").replace("-3", "\u22123"),
        CLEAN.replace("2024-01-15", "1/15/2024").replace("2024-02-03", "2/3/2024"),
        CLEAN.replace("2024-01-15", "15 Jan 2024").replace("2024-02-03", "3 Feb 2024"),
        "sep=;\nday;item;price;zip\n15.01.2024;Café;1.250,5;01234\n03.02.2024;Mug, large;3-;90210\n",
        "day\titem\tprice\tzip\n15/01/2024\tCafé\t1\u00a0250,5\t01234\n03/02/2024\tMug, large\t-3\t90210",
    ],
)
def test_a_csv_as_people_save_it_reads_like_a_clean_one(query, text):
    assert query(text) == ROWS


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (f"Sales\n\n{CLEAN}", "line 1 is left out, above the header: Sales"),
        (f"What,,Values,\n{CLEAN}", "line 1 is left out, above the header: What Values"),
        (CLEAN.replace("zip\n", "zip\n,,EUR,\n"), "line 2 is left out, as units: EUR"),
        (f"{CLEAN}Total,,1247.5,\n", "line 4 is left out, as a total: Total 1247.5"),
        (CLEAN.replace("1250.5", "$1250.5").replace("-3", "-$3"), "column price: its unit is $"),
    ],
)
def test_what_is_left_out_is_noted(query, text, note):
    assert query(text) == f"{ROWS}\n\nNote: {note}."


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("a,b\nx,01/02/2024\n", "'01/02/2024' on line 2 may be day first or month first"),
        ("a;b\nx;1.234\n", "'1.234' on line 2 may have decimals or thousands"),
        ("a,b\nx,1\ny,about 2\n", "'about 2' on line 3 is not a number"),
        ("a,b\nx,$1\ny,€2\n", "mixes the units $, €"),
        ("a,b\nx,1\ny,#DIV/0!\n", "'#DIV/0!' on line 3 is read as NULL"),
        ("a,b\nNorth,1\nNORTH,2\n", "'North' on line 2 and 'NORTH' on line 3 count as different"),
        ("a,date\nx,45306\n", 'date("date" + 2415018.5)'),
        ("1,2\n3,4\n", "taken as the column names"),
    ],
)
def test_a_doubt_is_noted_with_every_result(query, text, note):
    assert note in query(text, "SELECT 1")


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (",a,A\n0,x,y\n", "column_1 | a | A_3\n0 | x | y"),
        ("name\nAda\nBen\n", "name\nAda\nBen"),
        ('id,"a ""b"""\n99999999999999999999,NA\n', 'id | a "b"\n99999999999999999999 | NA'),
        ("a,b\n", "a | b\n(no rows)"),
        ("a,b,c\nx,,\ny,1,2\n", "a | b | c\nx | NULL | NULL\ny | 1 | 2"),
        ("a,b\nx,n/a\ny,1\n", "a | b\nx | NULL\ny | 1"),
        ("a,b\n1,2\n3\n5,6\n", "a | b\n1 | 2\n3 | NULL\n5 | 6"),
        ("a,,c\nx,y,z\nu,v,w\n", "a | column_2 | c\nx | y | z\nu | v | w"),
    ],
)
def test_no_data_is_lost_to_an_odd_shape(query, text, rows):
    assert query(text).partition("\n\n")[0] == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        pytest.param("a," * 2001, "limits are 2000 columns", id="wide"),
        ("a,b\nx,1\ny,2,3\nz,4\n", "Line 3 has 3 cells"),
        ("a,b\nx,y\nu,v,w\nz,q\n", "Line 3 has 3 cells"),
        ('a,b\nx,1\ny,"2\n', "Line 3 is not valid CSV"),
        (b"PK\x03\x04\x14\0", "Save it as text"),
    ],
)
def test_a_broken_csv_is_refused_with_its_cause(query, text, message):
    with pytest.raises(ValueError, match=message):
        query(text)


def test_a_changed_csv_is_read_again_and_a_large_one_is_refused(query, monkeypatch):
    assert (query("n\n1\n"), query("n\n22\n")) == ("n\n1", "n\n22")
    monkeypatch.setattr("treadle_tools.csv_files.table.MAX_CSV_BYTES", 5)
    with pytest.raises(ValueError, match="SQLite file"):
        query(CLEAN)


@pytest.fixture
def database(tmp_path):
    path = tmp_path / "my data?#.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(
            """CREATE TABLE "my t" (n INTEGER, b BLOB); INSERT INTO "my t" VALUES (1, x'00ff'), (2, NULL);
            CREATE VIRTUAL TABLE words USING fts5(text); INSERT INTO words VALUES ('green tea');"""
        )
    return path


def test_sqlite_is_described_and_queried(database):
    data = Tables(database.parent)
    assert 'Table "my t", 2 rows: "n" INTEGER, "b" BLOB\n  1 | <2 bytes>' in data.describe_data(database.name)
    assert data.query_data(database.name, 'SELECT sum(n) AS s FROM "my t";') == "s\n3"
    assert data.query_data(database.name, "SELECT * FROM words('tea')") == "text\ngreen tea"
    assert data.query_data(database.name, "SELECT value FROM json_each('[7]')") == "value\n7"


@pytest.mark.parametrize(
    "sql",
    [
        'DELETE FROM "my t"',
        'WITH x AS (SELECT 1) UPDATE "my t" SET n = 0',
        'SELECT 1; DROP TABLE "my t"',
        "CREATE TEMP TABLE x (y)",
        "ATTACH 'other.db' AS other",
        "VACUUM INTO 'copy.db'",
        "PRAGMA query_only = OFF",
        "UPDATE sqlite_master SET sql = ''",
        "SELECT zeroblob(1000000000)",
    ],
)
def test_a_query_changes_nothing(database, monkeypatch, sql):
    monkeypatch.chdir(database.parent)
    before = database.read_bytes()
    with pytest.raises(ValueError):
        Tables().query_data(database.name, sql)
    assert database.read_bytes() == before and list(database.parent.iterdir()) == [database]


def test_an_endless_query_is_cut_or_stopped(query, monkeypatch):
    endless = "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c)"
    assert query(CLEAN, f"{endless} SELECT n FROM c").splitlines()[-2:] == [
        "100",
        "[There is more. Aggregate, or use OFFSET.]",
    ]
    monkeypatch.setattr(tables, "QUERY_SECONDS", 0.05)
    with pytest.raises(ValueError, match="was stopped"):
        query(CLEAN, f"{endless} SELECT max(n) FROM c")


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT " + ", ".join(f"hex(zeroblob({4_000_000 + n}))" for n in range(120)),
        "SELECT " + ", ".join(["b"] * 120) + " FROM (SELECT zeroblob(9000000) || '' AS b LIMIT 1)",
        "SELECT " + ", ".join(["b"] * 120) + " FROM (SELECT randomblob(9000000) AS b LIMIT 1)",
    ],
    ids=["texts", "one text", "one blob"],
)
@pytest.mark.skipif(sys.platform != "linux", reason="Other systems measure memory in other units.")
def test_a_short_query_cannot_take_much_memory(query, monkeypatch, tmp_path, sql):
    python = tmp_path / "python"
    python.write_text(f"#!{sys.executable} -IS\n{MEASURE}")
    python.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(python))
    with pytest.raises(ValueError, match="needs over 64 MB"):
        query(CLEAN, sql)
    assert int((tmp_path / "python.kB").read_text()) < 250_000
