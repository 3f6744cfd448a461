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


def test_a_few_changes_far_apart_make_a_short_diff():
    before = "".join(f"line {n}\n\n" for n in range(10_000))
    after = before.replace("line 7\n", "seven\n").replace("line 9990\n", "")
    assert diff_texts("f", before, after).count("\n") == 18


def test_any_diff_turns_the_old_text_into_the_new():
    chance = Random(3)
    for _ in range(300):
        old, new = (chance.choices("abcdefghijklmnop", k=chance.randrange(30)) for _ in range(2))
        made, at = [], 0
        for line in diff_texts("f", *("".join(f"{x}\n" for x in each) for each in (old, new))).split("\n")[
            2:
        ]:
            if line[0] == "@":
                first, size = map(int, line.split()[1][1:].split(","))
                made, at = made + old[at : first - bool(size)], first - bool(size)
            if line[0] in " -":
                assert old[at] == line[1:]
                at += 1
            if line[0] in " +":
                made.append(line[1:])
        assert made + old[at:] == new
