"""Which of a model's two signatures a request is for."""

from collections.abc import Callable
from typing import TypeVar

from rowcall.errors import InvalidInput, WrongInputs

T = TypeVar("T")
Fit = TypeVar("Fit")


def first_that_fits(attempt: Callable[[T], Fit], default: T, raw: T) -> tuple[T, Fit]:
    """The first that `attempt` does not refuse. The error is that of the one whose inputs were named."""
    try:
        return default, attempt(default)
    except InvalidInput as first:
        try:
            return raw, attempt(raw)
        except InvalidInput as second:
            if isinstance(first, WrongInputs) != isinstance(second, WrongInputs):
                raise (second if isinstance(first, WrongInputs) else first) from None
            if str(first) == str(second):
                raise second from None
            raise type(first)(first, ". For the model's raw signature: ", second) from None
