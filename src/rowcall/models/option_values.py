"""Checks of an option's value, and readers of its text. Each raises `ValueError` with what it expected."""

import math
import re
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any

from rowcall.device import Device

Check = Callable[[Any], Any]  # returns the value in its standard form


def expect(accepts: Callable[[Any], object], expected: str) -> Check:
    def check(value: object) -> object:
        if not accepts(value):
            raise ValueError(f"expected {expected}, got {value!r:.200}")
        return value

    return check


def one_of(words: tuple[str, ...]) -> Check:
    check = expect(words.__contains__, f"one of {', '.join(map(repr, words))}")
    return lambda word: str(check(word))


boolean = expect(lambda value: isinstance(value, bool), "True or False")
count = expect(lambda value: isinstance(value, Integral) and int(value) >= 1, "a whole number from 1 up")
seconds = expect(lambda value: isinstance(value, Real) and float(value) > 0, "seconds above 0")
wait = expect(
    lambda value: isinstance(value, Real) and 0 <= float(value) < 86_400, "seconds, from 0 to less than a day"
)


def _number(accepts: Callable[[float], bool], expected: str) -> Check:
    check = expect(lambda v: isinstance(v, Real) and not isinstance(v, bool) and accepts(float(v)), expected)
    return lambda value: float(check(value))


share = _number(lambda value: 0 <= value <= 1, "a number from 0 to 1")
amount = _number(lambda value: value >= 0, "a number from 0 up")


def _numbers(value: object, separator: str, kind: Callable[[Any], Any]) -> tuple[Any, ...]:
    """From one number, several, or text. Empty if any is not a number of that kind."""
    several = value.lower().split(separator) if isinstance(value, str) else value
    try:
        return tuple(kind(str(n)) for n in (several if isinstance(several, Iterable) else [several]))
    except ValueError:
        return ()


def image_size(value: object) -> int | tuple[int, ...]:
    sides = _numbers(value, "x", int)
    if len(sides) not in (1, 2) or not all(0 < side <= 4096 for side in sides):
        raise ValueError(f"expected pixels up to 4096, as in 224 or 480x640 (height first), got {value!r}")
    return int(sides[0]) if len(sides) == 1 else sides


def by_channel(value: object, *, above: float = -math.inf) -> tuple[float, ...]:
    numbers = _numbers(value, ",", float)
    if len(numbers) not in (1, 3) or not all(above < number < math.inf for number in numbers):
        limit = f" above {above:g}" * (above > -math.inf)
        raise ValueError(f"expected one number{limit} or three, as in 0.485,0.456,0.406, got {value!r}")
    return numbers


def names(value: Iterable[str] | str) -> list[str] | None:
    return list(dict.fromkeys([value] if isinstance(value, str) else value)) or None


def devices(value: object) -> tuple[Device, ...]:
    several = value if isinstance(value, list | tuple) else [value]
    if not several:
        raise ValueError("expected at least one, got none")
    return tuple(map(Device.parse, several))


def signature(value: object) -> object:
    from rowcall.tensors import Signature  # it imports NumPy

    if not isinstance(value, Signature):
        raise ValueError(f"expected a rowcall.Signature, got a {type(value).__name__}")
    return value


def pairs(arguments: list[str], form: str) -> dict[str, str]:
    """From arguments such as KEY=VALUE."""
    found = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    if len(found) < len(arguments):
        raise ValueError(f"expected {form}, got {' '.join(arguments)}")
    return found


def size_in_bytes(text: str) -> int:
    """Reads 2GB as 2,000,000,000 and 2GiB, or 2G, as a power of two."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?b)?|b)?\s*", text.lower())
    if match is None:
        raise ValueError(f"expected a size such as 500MB or 2GiB, got {text!r}")
    base = 1000 if match[3] == "b" else 1024
    return int(float(match[1]) * base ** " kmgt".index(match[2] or " "))
