"""The keywords that a function's `**options` stand for, as people and type checkers see them."""

import inspect
from collections.abc import Callable, Collection, Iterable
from difflib import get_close_matches
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, get_args, overload

from rowcall.models.config import LoadOptions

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
            _check(function, keywords, signature.parameters)
            return function(*arguments, **keywords)

        checked.__signature__ = signature  # type: ignore[attr-defined]
        return checked


def checks_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Decorates a function whose `**options`, if it has them, are annotated as `Unpack[a TypedDict]`."""
    known: list[str] = []
    for name, parameter in inspect.signature(function).parameters.items():
        is_rest = parameter.kind == parameter.VAR_KEYWORD
        known += get_args(parameter.annotation)[0].__annotations__ if is_rest else [name]

    @wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> R:
        _check(function, keywords, known)
        return function(*arguments, **keywords)

    return checked


def _check(function: Callable[..., object], keywords: Iterable[str], known: Collection[str]) -> None:
    for name in keywords:
        if name not in known:
            hint = "".join(f". Did you mean {near!r}?" for near in get_close_matches(name, known, n=1))
            if name in inspect.signature(LoadOptions).parameters:
                hint = f". Give it to load, as in rowcall.load(model, {name}=...), and pass that model"
            raise TypeError(f"{function.__qualname__}() got an unexpected keyword argument {name!r}{hint}")
