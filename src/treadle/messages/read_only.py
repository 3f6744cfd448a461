"""JSON data from a message, which refuses to be changed.

A message keeps such data as text, so a change to the dict that it hands out would be lost without a word.
Any copy of these is plain again, all the way down.
"""

from typing import Any, NoReturn

from treadle.errors import InvalidUpdateError
from treadle.storage.codec.standard_types import STAND_INS


def read_only(data: Any) -> Any:
    if type(data) is dict:
        return ReadOnlyDict(zip(data, map(read_only, data.values()), strict=True))
    return ReadOnlyList(map(read_only, data)) if type(data) is list else data


def _plain(data: Any, memo: object = None) -> Any:
    if isinstance(data, dict):
        return dict(zip(data, map(_plain, data.values()), strict=True))
    return list(map(_plain, data)) if isinstance(data, list) else data


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise InvalidUpdateError(
        "A message cannot be changed in place. Change a copy, as in `args = call.args.copy()`, and make a "
        "new message, as in `message.replace(tool_calls=[{**call, 'args': args}])`."
    )


def _reduced(data: Any, protocol: object) -> Any:
    return type(plain := _plain(data)), (plain,)


class ReadOnlyDict(dict[str, Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse
    __copy__ = __deepcopy__ = copy = _plain
    __reduce_ex__ = _reduced


class ReadOnlyList(list[Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse
    __copy__ = __deepcopy__ = copy = _plain
    __reduce_ex__ = _reduced


STAND_INS.update({ReadOnlyDict: _plain, ReadOnlyList: _plain})
