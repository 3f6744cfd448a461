"""Arithmetic without `eval`, and with no way to ask for a number too large to work out."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

MAX_CHARACTERS = 1000
MAX_DIGITS = 1000

_TOO_LARGE = f"That needs a number of over {MAX_DIGITS} digits, which is the limit."
_LIMIT = 10**MAX_DIGITS
_SIGNS = str.maketrans({"\u00d7": "*", "\u00f7": "/", "\u2212": "-", "^": "**", "\u03c0": "pi"})


def _power(base: float, exponent: float) -> Any:
    if base and exponent * math.log10(abs(base)) > MAX_DIGITS:
        raise ValueError(_TOO_LARGE)
    return base**exponent


def _factorial(number: int) -> int:
    if number > MAX_DIGITS:
        raise ValueError(_TOO_LARGE)
    return math.factorial(number)


def _round(number: float, places: int | None = None) -> float:
    if places is not None and abs(places) > MAX_DIGITS:
        raise ValueError(_TOO_LARGE)
    return round(number, places)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_MATH = ("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan", "floor", "ceil")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in (*_MATH, "radians", "degrees", "gcd")},
    "abs": abs,
    "min": min,
    "max": max,
    "round": _round,
    "pow": _power,
    "factorial": _factorial,
}
_CONSTANTS = {"pi": math.pi, "e": math.e}


def calculate(expression: str) -> str:
    """Work out an arithmetic expression exactly.

    Args:
        expression: Numbers with + - * / // % ** and functions such as sqrt, log and round.
    """
    if len(expression) > MAX_CHARACTERS:
        raise ValueError(f"An expression may have {MAX_CHARACTERS} characters. Work it out in parts.")
    try:
        result = _evaluate(ast.parse(expression.translate(_SIGNS).strip(), mode="eval").body)
    except SyntaxError:
        raise ValueError(f"{expression!r} is not arithmetic. Write it like (2 + 3) * 4.5.") from None
    except (RecursionError, MemoryError):
        raise ValueError("The expression is nested too deeply. Work it out in parts.") from None
    except ZeroDivisionError:
        raise ValueError("The expression divides by zero.") from None
    except OverflowError:
        raise ValueError("The result is too large for a number with decimals.") from None
    except TypeError as error:
        raise ValueError(f"A function got the wrong arguments: {error}.") from None
    # Fifteen digits hide binary rounding, so that 0.1 + 0.2 is 0.3.
    return str(result) if isinstance(result, int) else f"{result:.15g}"


def _evaluate(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=value) if type(value) in (int, float):
            result: Any = value
        case ast.Name(id=name) if name in _CONSTANTS:
            result = _CONSTANTS[name]
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_evaluate(operand))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_evaluate(left), _evaluate(right))
        case ast.Call(
            func=ast.Name(id=name) | ast.Attribute(value=ast.Name(id="math"), attr=name),
            args=args,
            keywords=[],
        ) if name in _FUNCTIONS:
            result = _FUNCTIONS[name](*map(_evaluate, args))
        case ast.Tuple():
            raise ValueError("Write numbers without commas: 1234.5, not 1,234.5.")
        case _:
            raise ValueError(
                f"{ast.unparse(node)!r} is not allowed. Use numbers, + - * / // % **, "
                f"{', '.join([*_CONSTANTS, *_FUNCTIONS])}."
            )
    if isinstance(result, complex):
        raise ValueError("The result is not a real number.")
    if isinstance(result, float) and not math.isfinite(result):
        raise OverflowError
    if abs(result) >= _LIMIT:
        raise ValueError(_TOO_LARGE)
    return result
