"""Finding the places in a function where a value is only peeked at, as in `state["items"][-1]`.

C code reads a list without calling its methods, so a list that a node gets hold of must be all its own,
and that costs time for each item. Many nodes want one item or the length, and a thousand `Send`s must not
each pay for the whole list. Such a node can be given a stand-in, provided that its code can do nothing
else with it. That is what is proved here, from the function's bytecode.

A dataclass or a model cannot copy a field when it is first read, as a dict of our own can. So the same proof
is made before the call, for a function that uses its parameter only as `state.field`.

An instruction that is not known here counts as getting hold of the value, which is always safe.
"""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType

_PLAIN_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "PUSH_NULL")
"""They leave alone what is on the stack."""
_OPERATIONS = ("BINARY_", "UNARY_", "BUILD_", "LOAD_ATTR", "LOAD_METHOD")
"""Each takes its operands from the top of the stack. So does a call."""
_TESTS = ("POP_JUMP_", "TO_BOOL", "UNARY_NOT")
_SEES_VARIABLES = frozenset({"locals", "vars", "eval", "exec", "f_locals", "breakpoint"})
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def only_peeks(frame: FrameType) -> bool:
    """Whether the frame can only index, measure or test the result of its present `[...]` or `.get(...)`."""
    return frame.f_lasti in _places(frame.f_code)[0] and "len" not in frame.f_globals


def only_asks_class(frame: FrameType) -> bool:
    """Whether the frame is calling `isinstance`."""
    if frame.f_code.co_name == "__instancecheck__" and frame.f_back:
        frame = frame.f_back
    return frame.f_lasti in _places(frame.f_code)[1]


def field_uses(code: CodeType, parameter: int, fields: frozenset[str]) -> dict[str, bool] | None:
    """The fields that a function reads of one of its parameters, each with whether it only peeks at it.

    It is None if other code, such as a method or a helper, may get to see that object.
    """
    if parameter >= code.co_argcount:
        return None
    uses: dict[str, bool] = {}
    for name, is_peek in _attributes_read(code, code.co_varnames[parameter]):
        if name is None or name not in fields:
            return None
        uses[name] = uses.get(name, True) and is_peek
    return uses


def _attributes_read(code: CodeType, variable: str) -> Iterator[tuple[str | None, bool]]:
    """For each use of a variable, the attribute that it reads, or None, and whether that is only a peek."""
    function, is_cell = _Function(code), variable in (*code.co_cellvars, *code.co_freevars)
    if function.may_look_up(variable):
        yield None, False
    for place, step, depth in function.uses(variable):
        if is_cell and step.opname.startswith(("MAKE_CELL", "LOAD_CLOSURE", "LOAD_FAST")):
            continue  # It is passed to an inner function, which is looked at below.
        following = function.steps[place + 1]
        is_load = depth == 1 and ("LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF")
        if is_load and following.opname in _ATTRIBUTE_LOADS:
            yield following.argval, _effect(following) == 0 and function.is_peek(place + 1)
        else:
            yield None, False
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and variable in inner.co_freevars:
            yield from _attributes_read(inner, variable)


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
        self.gets = self._calls("get", *_ATTRIBUTE_LOADS)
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

    def uses(self, variable: str) -> Iterator[tuple[int, dis.Instruction, int]]:
        """The instructions that name a variable, with their places and how far down a load leaves it."""
        for place, step in enumerate(self.steps):
            if step.opcode in dis.haslocal or step.opcode in dis.hasfree:
                # From Python 3.13, one instruction may load or store two variables.
                names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
                yield from ((place, step, depth) for depth, n in enumerate(names[::-1], 1) if n == variable)

    def may_look_up(self, variable: str) -> bool:
        """Whether a variable may be found by name, as by `locals()` or pandas' `query("id in @ids")`."""
        is_quoted = any(type(text) is str and f"@{variable}" in text for text in self.code.co_consts)
        return is_quoted or not _SEES_VARIABLES.isdisjoint(self.code.co_names)

    def is_peek(self, place: int) -> bool:
        """Whether an instruction's result is only looked at, either at once or through a variable."""
        following = self.steps[place + 1]
        if following.opname != "STORE_FAST":
            return self._is_only_looked_at(place, 1)
        return not self.may_look_up(following.argval) and all(
            step.opname == "STORE_FAST"
            or (step.opname.startswith("LOAD_FAST") and self._is_only_looked_at(use, depth))
            for use, step, depth in self.uses(following.argval)
        )

    def _is_only_looked_at(self, place: int, depth: int) -> bool:
        user, depth = self._user(place, depth)
        step = self.steps[user]
        if depth == 1:
            is_get = step.opname in _ATTRIBUTE_LOADS and step.argval == "get"
            return is_get or step.opname.startswith(_TESTS) or (user in self.lens and step.argval == 1)
        return (depth == 2 and _is_subscript(step)) or (depth == 3 and step.opname == "BINARY_SLICE")


def _is_subscript(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_SUBSCR" or (step.opname == "BINARY_OP" and step.argrepr == "[]")


def _effect(step: dis.Instruction) -> int:
    return -1 - step.argval if step.opname == "CALL" else dis.stack_effect(step.opcode, step.arg)
