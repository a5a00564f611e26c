"""A function's `**options` shown as the fields of a class of options, to people and to type checkers."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

P = ParamSpec("P")
R = TypeVar("R")


class takes_keywords(Generic[P]):
    """Decorates a function or a method that takes a model and `**options`."""

    def __init__(self, options: Callable[P, object]) -> None:
        self._keywords = inspect.signature(options).parameters.values()

    @overload
    def __call__(self, function: Callable[[object], R]) -> Callable[Concatenate[object, P], R]: ...

    @overload
    def __call__(self, function: Callable[[Any, object], R]) -> Callable[Concatenate[Any, object, P], R]: ...

    def __call__(self, function: Any) -> Any:
        own = inspect.signature(function)
        signature = own.replace(parameters=[*[*own.parameters.values()][:-1], *self._keywords])

        @wraps(function)
        def checked(*arguments: object, **keywords: object) -> object:
            if unknown := [name for name in keywords if name not in signature.parameters]:
                raise TypeError(
                    f"{function.__qualname__}() got an unexpected keyword argument {unknown[0]!r}"
                )
            return function(*arguments, **keywords)

        checked.__signature__ = signature  # type: ignore[attr-defined]
        return checked
