"""rowcall.toml: models by name, each with its source and its options."""

import difflib
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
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
    allow_code: bool
    steering: dict[str, Any] = field(compare=False)  # the rollout's keys, whose edit loads no model again

    @property
    def aliases(self) -> dict[str, str]:
        """Those that it names, by key."""
        named = {key: v.get("version") if isinstance(v, dict) else v for key, v in self.steering.items()}
        return {key: value for key, value in named.items() if isinstance(value, str) and key != "promote"}

    def rollout(self, versions: Mapping[str, int]) -> RolloutSettings:
        """`versions` are by alias. A key whose alias is not among them is left out."""
        keys = dict(self.steering)
        for key, alias in self.aliases.items():
            number, value = versions.get(alias), keys.pop(key)
            if number is not None:
                keys[key] = value | {"version": number} if isinstance(value, dict) else number
        return msgspec.convert(keys, RolloutSettings)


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
    refuse_unknown(table, ["source", "allow_code", *KEYS, *declarations(ModelConfig)], f"{place}unknown key ")
    allow_code = table.pop("allow_code", False)
    if not isinstance(allow_code, bool) or (allow_code and "source" not in table):
        raise InvalidInput(f"{place}allow_code: expected true or false, beside the source that it is for")
    model = ModelTable(None, {}, allow_code, {key: table.pop(key) for key in KEYS if key in table})
    try:
        model.rollout(dict.fromkeys(model.aliases.values(), 0))
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        raise InvalidInput(f"{place}{key.rstrip('`') + ': ' if key else ''}{problem}") from None
    for key, value in table.items():
        try:
            values[key] = _source(value, folder) if key == "source" else _option(key, value, folder)
        except (ValueError, TypeError, RuntimeError, SyntaxError) as error:  # the last two: ~name, a dtype
            raise InvalidInput(f"{place}{key}: {error}") from None
    return replace(model, source=values.pop("source", None), options=values)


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
