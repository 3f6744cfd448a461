"""Finding the places in a function where a value is only peeked at, as in `state["items"][-1]`.

C code reads a list without calling its methods, so a list that a node gets hold of must be all its own,
and that costs time for each item. Many nodes want one item or the length, and a thousand `Send`s must not
each pay for the whole list. Such a node can be given a stand-in, provided that its code can do nothing
else with it. That is what is proved here, from the function's bytecode.

An instruction that is not known here counts as getting hold of the value, which is always safe.
"""

import dis
from functools import lru_cache
from types import CodeType, FrameType

_PLAIN_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "PUSH_NULL")
"""They leave alone what is on the stack."""
_OPERATIONS = ("BINARY_", "UNARY_", "BUILD_", "LOAD_ATTR", "LOAD_METHOD")
"""Each takes its operands from the top of the stack. So does a call."""
_TESTS = ("POP_JUMP_", "TO_BOOL", "UNARY_NOT")
_SEES_VARIABLES = frozenset({"locals", "vars", "eval", "exec", "f_locals", "breakpoint"})


def only_peeks(frame: FrameType) -> bool:
    """Whether the frame can only index, measure or test the result of its present `[...]` or `.get(...)`."""
    return frame.f_lasti in _places(frame.f_code)[0] and "len" not in frame.f_globals


def only_asks_class(frame: FrameType) -> bool:
    """Whether the frame is calling `isinstance`."""
    if frame.f_code.co_name == "__instancecheck__" and frame.f_back:
        frame = frame.f_back
    return frame.f_lasti in _places(frame.f_code)[1]


@lru_cache(maxsize=1024)
def _places(code: CodeType) -> tuple[frozenset[int], frozenset[int]]:
    """The offsets of the reads that are only peeked at, and of the calls of `isinstance`."""
    function = _Function(code)
    reads = {place for place, step in enumerate(function.steps) if _is_subscript(step)} | function.gets
    return function.offsets({*filter(function.is_peek, reads)}), function.offsets(function.class_tests)


class _Function:
    def __init__(self, code: CodeType) -> None:
        self.code = code
        # Python 3.11 splits a call in two, and may do the work in either half.
        self.steps = [s for s in dis.get_instructions(code) if s.opname not in ("EXTENDED_ARG", "PRECALL")]
        self.gets = self._calls("get", "LOAD_ATTR", "LOAD_METHOD")
        self.lens = self._calls("len", "LOAD_GLOBAL")
        self.class_tests = self._calls("isinstance", "LOAD_GLOBAL")

    def offsets(self, places: set[int]) -> frozenset[int]:
        """Each offset that a frame may show while it is at one of these instructions."""
        found: set[int] = set()
        for place in places:
            step = self.steps[place]
            found.update(range(step.offset, self.steps[place + 1].offset))
            is_split = step.opname == "CALL" and "PRECALL" in dis.opmap
            found.update(range(step.offset - 4, step.offset) if is_split else ())
        return frozenset(found)

    def _calls(self, name: str, *loads: str) -> set[int]:
        """The calls of the function or method of this name."""
        found = set()
        for place, step in enumerate(self.steps):
            if step.opname in loads and step.argval == name:
                # It takes two slots, and the call leaves its result in the lower.
                slots = _effect(step) + (step.opname != "LOAD_GLOBAL")
                user, depth = self._user(place, slots)
                if slots == 2 and self.steps[user].opname == "CALL" and depth == self.steps[user].argval + 2:
                    found.add(user)
        return found

    def _user(self, place: int, depth: int) -> tuple[int, int]:
        """The first instruction after `place` that may use the value which is `depth` slots down the stack.

        With it comes how far down the value is by then.
        """
        for later in range(place + 1, len(self.steps)):
            step = self.steps[later]
            is_above = depth > 1 and depth + _effect(step) > 1
            is_known = step.opname.startswith(_OPERATIONS) or step.opname == "CALL"
            if not (step.opname.startswith(_PLAIN_LOADS) or (is_known and is_above)):
                return later, depth
            depth += _effect(step)
        return place, 0

    def is_peek(self, place: int) -> bool:
        following = self.steps[place + 1]
        if following.opname != "STORE_FAST":
            return self._is_only_looked_at(place, 1)
        return _SEES_VARIABLES.isdisjoint(self.code.co_names) and all(
            step.opname == "STORE_FAST"
            or (step.opname.startswith("LOAD_FAST") and self._is_only_looked_at(use, depth))
            for use, step in enumerate(self.steps)
            if step.opcode in dis.haslocal
            for depth, name in enumerate(_names(step)[::-1], 1)
            if name == following.argval
        )

    def _is_only_looked_at(self, place: int, depth: int) -> bool:
        user, depth = self._user(place, depth)
        step = self.steps[user]
        if depth == 1:
            is_get = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval == "get"
            return is_get or step.opname.startswith(_TESTS) or (user in self.lens and step.argval == 1)
        return (depth == 2 and _is_subscript(step)) or (depth == 3 and step.opname == "BINARY_SLICE")


def _names(step: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13, one instruction may load or store two variables."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _is_subscript(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_SUBSCR" or (step.opname == "BINARY_OP" and step.argrepr == "[]")


def _effect(step: dis.Instruction) -> int:
    return -1 - step.argval if step.opname == "CALL" else dis.stack_effect(step.opcode, step.arg)
