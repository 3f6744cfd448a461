import difflib
from random import Random

from treadle import diff_texts, replace_text


def test_an_edit_leaves_mixed_line_ends_around_it_alone():
    assert replace_text("a\r\nb\nc\r\nd\re\r\n", "c\nd", "x\ny") == "a\r\nb\nx\r\ny\re\r\n"
    assert replace_text("a\r\nb\r\na\r\n", "a\n", "", everywhere=True) == "b\r\n"


def test_a_diff_is_the_standard_one():
    before = [f"line {n}\n" for n in range(60)]
    chance = Random(1)
    for _ in range(50):
        after = list(before)
        for number in range(chance.randint(1, 3)):
            at = chance.randrange(len(after))
            after[at : at + chance.randint(0, 2)] = [f"new {number}\n"] * chance.randint(1, 2)
        expected = "".join(difflib.unified_diff(before, after, "a/f", "b/f"))
        assert diff_texts("f", "".join(before), "".join(after)) + "\n" == expected


def test_a_diff_shows_a_missing_last_line_end_and_all_of_a_huge_change():
    assert diff_texts("f", "a\n", "a").endswith("-a\n+a\n\\ No newline at end of file")
    before = "".join(f"{n}\n" for n in range(5000))
    assert diff_texts("f", before, before.replace("\n", "!\n")).count("!") == 5000
