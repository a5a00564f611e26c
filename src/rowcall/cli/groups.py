"""Options that travel together: a command names a dataclass, and its user sees that one's fields."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from typing import Any


def flattened(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer must see it, with one parameter for each option."""
    parameters: list[inspect.Parameter] = []
    groups = {}
    for name, parameter in inspect.signature(command).parameters.items():
        members = [parameter]
        if isinstance(group := parameter.annotation, type) and is_dataclass(group):
            members = list(inspect.signature(group).parameters.values())
            groups[name] = group, [member.name for member in members]
        parameters += [member.replace(kind=member.KEYWORD_ONLY) for member in members]

    @wraps(command)
    def run(**values: Any) -> None:
        made = {name: group(**{f: values.pop(f) for f in fields}) for name, (group, fields) in groups.items()}
        command(**values, **made)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
