"""Conditions on the shapes of a graph's inputs.

An export follows one path through a module's code, and PyTorch notes the shapes that take that path. An ONNX
graph has no place for them, so they are kept beside it, as data.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rowcall.errors import ModelError

#: A number, ["size", input, axis], or [function, *arguments] with SymPy's name for the function.
Expression = Any
Shapes = Sequence[Sequence[int]]

ONE_ROW = ["Equality", ["size", 0, 0], 1]
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "And": lambda *conditions: all(conditions),
    "Or": lambda *conditions: any(conditions),
    "Not": operator.not_,
    "Max": max,
    "Min": min,
    **dict.fromkeys(("Pow", "PowByNatural"), operator.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    "ToFloat": float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
}


def hold(conditions: Sequence[Expression], shapes: Shapes) -> bool:
    """A shape with no elements is never taken."""
    return all(map(all, shapes)) and all(_value(condition, shapes) for condition in conditions)


def from_sympy(expression: Any, symbols: Mapping[Any, Expression]) -> Expression:
    name = type(expression).__name__
    if expression in symbols:
        return symbols[expression]
    if name in ("BooleanTrue", "BooleanFalse"):
        return bool(expression)
    if getattr(expression, "is_Number", False):
        return int(expression) if expression.is_Integer else float(expression)
    if name not in _FUNCTIONS:
        raise ModelError(f"its path depends on {expression}, which rowcall cannot check")
    return [name, *(from_sympy(argument, symbols) for argument in expression.args)]


def _value(expression: Expression, shapes: Shapes) -> Any:
    if not isinstance(expression, list):
        return expression
    name, *arguments = expression
    if name == "size":
        return shapes[arguments[0]][arguments[1]]
    return _FUNCTIONS[name](*(_value(argument, shapes) for argument in arguments))
