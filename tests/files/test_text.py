import os
import random
import re

import pytest

from treadle import ConfigError, Folder, decode_text, read_page, search_texts
from treadle.cli.environment import load_env_file

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_any_short_text_is_decoded_exactly(encoding):
    words = ["é", "Müller", "£1", "5€", "½", "20°C", "ÅSA", "“hi”", "±", "¿Qué?", "12", "# coding: latin-1"]
    if encoding != "cp1252":
        words += ["日本", "😀", "───", "Łódź", "\x1b[0m"]
    pick = random.Random(1)
    for size in range(200):
        text = "".join(pick.choice(words) + pick.choice(",;\n ") for _ in range(size % 9))
        assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("data", [b"\x89PNG\r\n\x1a\n\0\0", b"%PDF-1.7\n", b"PK\x03\x04\x14\0", b"\x81\x8d"])
def test_what_is_not_text_is_refused_by_name(data):
    with pytest.raises(ValueError, match=r"a\.bin is not UTF-8"):
        decode_text(data, "a.bin")


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_files_read_the_same_however_they_were_saved(tmp_path, monkeypatch, encoding, end):
    text = 'WHO=José\nPRICE="£5\nnet"\nKEPT=new'
    for name in ("a.txt", ".env"):
        (tmp_path / name).write_bytes(text.replace("\n", end).encode(encoding))
    assert Folder(tmp_path).read_file("a.txt") == text
    assert Folder(tmp_path).search_files("£5") == 'a.txt:2: PRICE="£5'
    monkeypatch.setattr(os, "environ", {"KEPT": "old"})
    load_env_file(tmp_path / ".env")
    assert os.environ == {"WHO": "José", "PRICE": "£5\nnet", "KEPT": "old"}


def test_a_line_that_powershell_appended_to_an_env_file_in_utf_16_is_explained(tmp_path):
    (tmp_path / ".env").write_bytes(b"# Settings\n" * 100 + "KEY=1\n".encode("utf-16-le"))
    with pytest.raises(ConfigError, match="Save the whole file as UTF-8"):
        load_env_file(tmp_path / ".env")


@pytest.mark.parametrize(
    ("phrase", "line"),
    [
        ("price of tea", "The price\u00a0of\u202ftea"),
        ("price\u00a0of tea", "price  of\ttea"),
        ('it\'s "well-made"', "It\u2019s \u201cwell\u2011made\u201d"),
        ("office", "o\ufb03\u00adce"),
        ("STRASSE", "Straße"),
    ],
)
def test_search_sees_through_typography(phrase, line):
    assert search_texts(phrase, [("a", f"First\n{line}\nLast")]) == f"a:2: {line}"


def test_search_finds_a_wrapped_phrase_and_shows_a_match_deep_in_a_line():
    assert search_texts("price of tea", [("a", "\nThe price\n  of tea")]) == "a:2: The price of tea"
    assert "needle" in search_texts("needle", [("a", "ß   " * 5000 + "needle" + " x" * 500)])


def test_pages_add_up_to_the_whole_text_however_long_its_lines():
    text = "\n".join(["short", "a" * 14_997 + "END", "", "b" * 24_000, "last"])
    read, place = "", (1, 1)
    while more := re.search(
        r"\n\[.*start_line=(\d+)(?:, start_column=(\d+))?.*$", page := read_page(text, *place)
    ):
        read += page[: more.start()] + ("" if more[2] else "\n")
        place = int(more[1]), int(more[2] or 1)
    assert read + page == text
    assert read_page(text, 1, 99) == "Line 1 has only 5 characters."


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Wrocław", "cp1250"),
        ("Łukasz", "cp1250"),
        ("Dvořák", "cp1250"),
        ("Москва", "cp1251"),
        ("чай", "koi8_r"),
        ("Αθήνα", "cp1253"),
        ("Ayşe Işık", "cp1254"),  # noqa: RUF001
        ("שלום", "cp1255"),
        ("北京", "gbk"),
        ("서울", "cp949"),
        ("東京都", "shift_jis"),
        ("Müller", "mac_roman"),
        ("Köln und Göteborg, Gérard", "cp850"),
    ],
)
def test_another_code_page_is_not_taken_for_windows_1252(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_bytes(f"Name\n{text}\n".encode(encoding))
    with pytest.raises(ValueError, match=r"a\.txt is not UTF-8, and line 2 .* Save it as UTF-8"):
        Folder(tmp_path).read_file("a.txt")
    assert Folder(tmp_path).search_files(text).endswith("saved as UTF-8: a.txt]")


def test_utf_8_with_one_stray_byte_is_not_garbled():
    with pytest.raises(ValueError, match="mix of two"):
        decode_text("café\n".encode() + b"caf\xe9\n")


WESTERN = """créée l\u2019été Œuvre Größe São informações Ñandú blåbærsyltetøy Jyväskylä Þórður Müller-Lefèvre
5m³ µm nº1 1ª ¡¡¡Olé! «déjà» „Tür“ Acme®s ©Acme £5k £bn £££ ½cup kWh/m²a col·legi naïve Škoda Ærø ÄÖÜäöüß æøå
jäääär it\xb4s a…b é—é 3\xd74 Crème/Müsli"""


def test_western_words_are_read():
    for word in WESTERN.split():
        assert decode_text(word.encode("cp1252")) == word
