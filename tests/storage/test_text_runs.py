from random import Random

from treadle.storage.log.delta import Packer, Unpacker
from treadle.storage.log.text_runs import text_runs


def test_any_change_of_a_text_comes_back_whole():
    chance, spliced = Random(2), 0
    for _ in range(300):
        pieces = [
            "\n",
            "\r\n",
            "é😀",
            "same line\n",
            *(f"word {n} " * 3 for n in range(chance.choice([1, 99]))),
        ]
        old = new = "".join(chance.choices(pieces, k=400))
        for _ in range(chance.randint(1, 5)):
            at, source = chance.randrange(len(new)), chance.randrange(len(old))
            new = (
                new[:at]
                + chance.choice(["", "new", old[source : source + 200]])
                + new[at + chance.randrange(99) :]
            )
        packed = Packer({}, False).pack(new, old)
        spliced += isinstance(packed, dict) and packed["$"] == "splice"
        assert Unpacker({}, None, anywhere=False).unpack(packed, old) == new
    assert spliced > 200


def test_an_unrelated_text_is_stored_whole():
    assert text_runs("a line\n" * 500, "another\n" * 500) is None
