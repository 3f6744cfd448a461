"""Storing a message or a long text once in a run, however many of its records hold it.

The first record that holds such an item puts it in its "shared" list. Wherever the item stands, in that
record or a later one, a reference `{"$": [seq, i]}` is written in its place.
"""

from treadle.storage.codec import jsonlib
from treadle.storage.codec.trees import FrozenTree, Tree
from treadle.storage.log.delta import LongText, SharedList, too_deep
from treadle.storage.log.entries import Body

_SHARED_KINDS = (FrozenTree, LongText, SharedList)
_MOST_ITEMS = 4096
_MOST_BYTES = 2 * 2**20


class References(dict[Tree, Tree]):
    """The reference for each item that was stored lately. orjson asks for them, as items are subclasses."""

    __slots__ = ("_bytes", "_new", "_seq")

    def __init__(self) -> None:
        self._new: list[Tree] = []
        self._seq = self._bytes = 0

    def __missing__(self, item: Tree) -> Tree:
        if type(item) not in _SHARED_KINDS:  # A node's or a tool's name, given as some subclass of str.
            return str.__str__(item)
        reference = self[item] = {"$": (self._seq, len(self._new))}
        self._new.append(item)
        return reference

    def dump(self, entry: Body, seq: int) -> tuple[bytes, int]:
        """The body of the entry with this seq, and its size without its shared items."""
        self._seq = seq
        try:
            body = jsonlib.dumps(entry, self.__getitem__, jsonlib.OPT_PASSTHROUGH_SUBCLASS)
            size = len(body)
            if not self._new:
                return b"%b" % body, size  # orjson's result keeps a buffer of 4 kB.
            body = body[:-1]  # This frees orjson's buffer before it takes another.
            body = b'%b,"shared":%b}' % (body, jsonlib.dumps(self._new))
            self._bytes += len(body)
            if self._bytes > _MOST_BYTES or len(self) > _MOST_ITEMS:
                self._keep_newest(len(body))
            return body, size
        except BaseException as error:
            self.clear()  # Some point into the record that was not made.
            if isinstance(error, jsonlib.JSONEncodeError):
                raise error.__cause__ or too_deep() from None
            raise
        finally:
            self._new.clear()

    def _keep_newest(self, size: int) -> None:
        """Forget all but the last record's items, so that old values can be freed."""
        newest = {item: self[item] for item in self._new}
        self.clear()
        self.update(newest)
        self._bytes = size
