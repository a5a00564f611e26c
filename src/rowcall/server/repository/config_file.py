"""rowcall.toml: models by name, each with its source and its options."""

import difflib
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import msgspec

from rowcall.errors import InvalidInput
from rowcall.models.config import ModelConfig, declarations
from rowcall.models.names import URL, python_name
from rowcall.server.rollout.settings import KEYS, RolloutSettings
from rowcall.tensors import Signature, TensorSpec


@dataclass(frozen=True)
class ModelTable:
    source: str | None  # without one, the options are for a model that the command line gives
    options: dict[str, Any]
    rollout: RolloutSettings = field(compare=False)  # an edit of these loads no model again


class _Tensor(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    dtype: str
    shape: list[int] | None = None


class _Signature(msgspec.Struct, forbid_unknown_fields=True):
    inputs: list[_Tensor]
    outputs: list[_Tensor]


def read_config_file(path: Path) -> dict[str, ModelTable]:
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InvalidInput(f"cannot read {path}: {error}") from None
    refuse_unknown(document, ["models"], f"{path}: unknown key ")
    models = document.get("models")
    if not isinstance(models, dict) or not models or not all(isinstance(t, dict) for t in models.values()):
        raise InvalidInput(f"{path}: expected a table for each model, such as [models.fraud]")
    return {name: _model(path, name, table) for name, table in models.items()}


def refuse_unknown(names: Collection[str], known: Collection[str], message: str) -> None:
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)
            raise InvalidInput(f"{message}{name!r}", *(f": the nearest is {each!r}" for each in nearest))


def _model(path: Path, name: str, table: dict[str, Any]) -> ModelTable:
    place, folder, values = f"{path}, [models.{name}]: ", path.absolute().parent, {}
    if not name or "/" in name:
        raise InvalidInput(f"{place}expected a name that is not empty and has no slash")
    refuse_unknown(table, ["source", *KEYS, *declarations(ModelConfig)], f"{place}unknown key ")
    try:
        rollout = msgspec.convert({key: table.pop(key) for key in KEYS if key in table}, RolloutSettings)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        raise InvalidInput(f"{place}{key.rstrip('`') + ': ' if key else ''}{problem}") from None
    for key, value in table.items():
        try:
            values[key] = _source(value, folder) if key == "source" else _option(key, value, folder)
        except (ValueError, TypeError, RuntimeError, SyntaxError) as error:  # the last two: ~name, a dtype
            raise InvalidInput(f"{place}{key}: {error}") from None
    return ModelTable(values.pop("source", None), values, rollout)


def _source(value: object, folder: Path) -> str:
    source = msgspec.convert(value, str)
    if not source:
        raise ValueError("expected a model or a folder of versions, got an empty text")
    python = python_name(source)
    if URL.match(source) or (python and not python["module"].endswith(".py")):
        return source
    return str(folder / Path(source).expanduser())


def _option(key: str, value: Any, folder: Path) -> Any:
    """A value as its flag takes it, or as Python does where that is more natural in TOML."""
    flag = declarations(ModelConfig)[key].flag
    kind: Any = flag.type if flag else next(each.type for each in fields(ModelConfig) if each.name == key)
    if key == "signature":
        sides = msgspec.structs.astuple(msgspec.convert(value, _Signature))
        return Signature(*([TensorSpec(t.name, t.dtype, t.shape) for t in side] for side in sides))
    if kind is Path:
        return folder / Path(msgspec.convert(value, str)).expanduser()
    if flag and flag.parse and type(value) in (int, dict):  # what parsing would give: bytes, or pairs
        return value
    value = msgspec.convert([value] if kind == list[str] and isinstance(value, str) else value, kind)
    return flag.parse(value) if flag and flag.parse else value
