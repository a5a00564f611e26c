"""Options that travel together: a command has one parameter for them, and its user sees a flag for each."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import partial, wraps
from typing import Annotated, Any, get_args

import typer

from rowcall.models.config import Flag, ModelConfig, checked, declarations

# The members of a group, and what is made of their values.
_Group = tuple[list[inspect.Parameter], Callable[..., object]]


class ConfigFlags:
    """In `Annotated[ModelConfig, ConfigFlags(...)]`: the command's options, by class or by name.

    A keyword sets an option's value, and leaves its flag out.
    """

    def __init__(self, *options: type | str, **fixed: object) -> None:
        names = [n for each in options for n in ([each] if isinstance(each, str) else declarations(each))]
        names = [name for name in names if name not in fixed]
        self._fixed = fixed
        self._flags = {name: flag for name in names if (flag := declarations(ModelConfig)[name].flag)}

    def group(self) -> _Group:
        members = [_parameter(name, flag) for name, flag in self._flags.items()]
        return members, partial(_config, self._flags, **self._fixed)


def flattened(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer must see it, with one parameter for each option."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, _Group] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if group := _group_of(parameter.annotation):
            groups[name] = group
        parameters += [each.replace(kind=each.KEYWORD_ONLY) for each in (group[0] if group else [parameter])]

    @wraps(command)
    def run(**values: Any) -> None:
        made = {
            name: make(**{member.name: values.pop(member.name) for member in members})
            for name, (members, make) in groups.items()
        }
        command(**values, **made)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _group_of(annotation: object) -> _Group | None:
    if isinstance(annotation, type) and is_dataclass(annotation):
        return list(inspect.signature(annotation).parameters.values()), annotation
    return next((each.group() for each in get_args(annotation) if isinstance(each, ConfigFlags)), None)


def _parameter(name: str, flag: Flag) -> inspect.Parameter:
    default, spelled = getattr(ModelConfig, name), name.replace("_", "-")
    names = f"--{spelled}/--no-{spelled}" if flag.type is bool and default is not False else f"--{spelled}"
    annotation = Annotated[flag.type, typer.Option(names, help=flag.help, metavar=flag.metavar)]  # type: ignore[name-defined]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _config(flags: dict[str, Flag], **values: Any) -> ModelConfig:
    for name, flag in flags.items():
        if flag.parse and values[name] is not None:
            values[name] = checked(name, flag.parse, values[name])
    return ModelConfig(**values)
