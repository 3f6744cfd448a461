import os
import re

import pytest

from treadle_tools import Folder, Reports, Shop, calculate, current_time, read_file


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("1234 * 5678", "7006652"),
        (" 0.1 + 0.2", "0.3"),
        ("2 + 3^2", "11"),
        ("6 \u00d7 \u22127", "-42"),
        ("2**100", "1267650600228229401496703205376"),
        ("round(math.sqrt(2) * pi, 3)", "4.443"),
        ("factorial(5) // 7 % 5", "2"),
        ("1**10**100", "1"),
    ],
)
def test_calculate(expression, result):
    assert calculate(expression) == result


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("9**9**9", "1000 digits"),
        ("pow(9, 10**9)", "1000 digits"),
        ("10**999 * 10**999", "1000 digits"),
        ("factorial(10**9)", "1000 digits"),
        ("round(1, -10**9)", "1000 digits"),
        ("1e308 * 10", "too large"),
        ("1/0", "zero"),
        ("(-1)**0.5", "not a real number"),
        ("1,234 + 5", "without commas"),
        ("open('x')", "not allowed"),
        ("'a' * 9", "not allowed"),
        ("pi.real", "not allowed"),
        ("two plus two", "not arithmetic"),
        ("", "not arithmetic"),
        ("sqrt()", "wrong arguments"),
        ("-" * 999 + "1", "nested too deeply"),
        ("1+" * 500 + "1", "1000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_calculate_refuses(expression, message):
    with pytest.raises(ValueError, match=message):
        calculate(expression)


def test_current_time():
    assert re.fullmatch(r"\w+ \d{4}-\d\d-\d\d [\d:]{8} JST \(UTC\+0900\)", current_time("Asia/Tokyo"))
    for zone in ("Mars/Base", "../x", "Europe"):
        with pytest.raises(ValueError, match="no time zone"):
            current_time(zone)


@pytest.fixture
def root(tmp_path):
    root = tmp_path / ".above" / "work"
    (root / "notes").mkdir(parents=True)
    (root / ".git").mkdir()
    (root / "notes" / "plan.md").write_bytes("\ufeffLaunch in May\r\nCafe\u0301 budget\r\n".encode())
    (root / "photo.png").write_bytes(b"\x89PNG\0may")
    for secret in (root / ".env", root / ".git" / "config", root.parent / "secret.txt"):
        secret.write_text("May the secret stay")
    links = {
        "out.txt": "../secret.txt",
        "up": "..",
        "env.txt": ".env",
        "loop": "loop",
        "plan.md": "notes/plan.md",
    }
    for name, goal in links.items():
        (root / name).symlink_to(goal)
    os.mkfifo(root / "pipe")
    return root


def test_files_inside_are_listed_searched_and_read(root, monkeypatch):
    folder = Folder(root)
    assert [line.split()[0] for line in folder.list_files().splitlines()] == [
        "notes/",
        "photo.png",
        "pipe",
        "plan.md",
    ]
    assert folder.search_files("MAY") == "notes/plan.md:1: Launch in May"
    assert folder.search_files("café").startswith("notes/plan.md:2:")
    assert folder.search_files(".png") == "photo.png"
    monkeypatch.chdir(root)
    for path in ("notes/plan.md", "plan.md", "notes/../plan.md", str(root / "plan.md")):
        assert read_file(path) == "Launch in May\nCafe\u0301 budget"


@pytest.mark.parametrize(
    "path",
    ["../secret.txt", "out.txt", "up", "up/secret.txt", ".env", "env.txt", ".git", "notes/../.env", "loop"],
)
def test_nothing_outside_or_hidden_is_reached(root, path):
    folder = Folder(root)
    for use in (folder.read_file, folder.list_files, lambda path: folder.search_files("secret", path)):
        with pytest.raises(PermissionError):
            use(path)


def test_what_is_not_a_small_text_file_is_refused(root, monkeypatch):
    for path, message in {"photo.png": "not UTF-8", "pipe": "not an ordinary", "notes": "list_files"}.items():
        with pytest.raises(ValueError, match=message):
            Folder(root).read_file(path)
    monkeypatch.setattr("treadle.files.folder.MAX_FILE_BYTES", 5)
    with pytest.raises(ValueError, match="over the limit"):
        Folder(root).read_file("plan.md")


def test_long_output_is_capped_and_a_long_file_is_read_in_pages(tmp_path):
    lines = [f"line {number} " + "x" * 50 for number in range(1000)]
    (tmp_path / "long.txt").write_text("\n".join(lines))
    (tmp_path / "wide.txt").write_text("y" * 100_000)
    folder, read, start = Folder(tmp_path), [], 1
    while start:
        page = folder.read_file("long.txt", start)
        assert len(page) < 12_100
        more = re.search(r"start_line=(\d+)", page)
        read += page.splitlines()[: -1 if more else None]
        start = more and int(more[1])
    assert read == lines
    assert folder.read_file("wide.txt").endswith("[88000 more characters]")
    assert len(folder.search_files("line").splitlines()) == 51


def test_a_report_replaces_nothing_and_stays_inside(root):
    write = Reports(root).write_report
    assert write("out/a.md", "Text") == write("out/a.md", "Text") == "Saved out/a.md."
    refused = {
        "out/a.md": FileExistsError,
        "up/a.md": PermissionError,
        ".a.md": PermissionError,
        "a.py": ValueError,
    }
    for path, kind in refused.items():
        with pytest.raises(kind):
            write(path, "Other")
    assert (root / "out" / "a.md").read_text() == "Text"


def test_refunds_never_exceed_what_was_paid(tmp_path):
    shop = Shop(tmp_path / "shop.db")
    assert shop.refund(1004, 4.35, "late") == "Refunded $4.35 on order 1004."
    with pytest.raises(ValueError, match=r"only \$0.64 left"):
        shop.refund(1004, 0.65, "late")
    for amount in (0, -1, 0.015, float("nan"), 1e308):
        with pytest.raises(ValueError, match="positive amount"):
            shop.refund(1004, amount, "late")
    with pytest.raises(LookupError, match="no order"):
        shop.get_order(10**30)
    assert "$4.99 | $4.35" in Shop(tmp_path / "shop.db").find_orders(" Ben@example.com")
    assert shop.find_orders("' OR 1=1 --").endswith("(no rows)")
