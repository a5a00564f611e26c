"""A model as MLflow's own `pyfunc.load_model` gives it, with its files and its signature."""

import glob
import os
import tempfile
from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from mlflow import models, pyfunc

from rowcall.backends.own_modules import OwnModules
from rowcall.errors import ModelError
from rowcall.models.model_files import ModelFiles
from rowcall.models.names import MLMODEL
from rowcall.tensors import TensorSpec
from rowcall.tensors.column import Column

T = TypeVar("T")

PREDICTION = "prediction"  # the name of a result that has none
from_uri = ContextVar("from_uri", default="")  # while its copy loads, which is then called by that name
_TYPES = {
    "boolean": "bool",
    "integer": "int32",
    "long": "int64",
    "float": "float32",
    "double": "float64",
    "string": "str",
    "binary": "bytes",
    "datetime": "datetime64[ns]",
}


class Saved:
    """A `PyFuncModel` that the user has loaded. Its code is wherever MLflow has put it."""

    files: ModelFiles | None = None
    size: int | None = None
    has_code = False

    def __init__(self, model: Any) -> None:
        self.model, self.name = model, "PyFuncModel"

    def run(self, function: Callable[[], T]) -> T:
        """Call the model's code."""
        return function()

    @property
    def flavor(self) -> dict[str, Any]:
        return dict(self.model.metadata.flavors["python_function"])

    @property
    def parameters(self) -> dict[str, Any]:
        return {each.name: each for each in self.model.metadata.get_params_schema() or ()}

    def schemas(self) -> list[Any]:
        """Those of the inputs and the outputs. MLflow writes "Any" where it could not infer one."""
        both = self.model.metadata.get_input_schema(), self.model.metadata.get_output_schema()
        return [None if s is None or type(s.inputs[0].type).__name__ == "AnyType" else s for s in both]

    def specs(self, schema: Any, unnamed: str) -> list[TensorSpec]:
        specs = []
        for place, column in enumerate(schema.inputs):
            name = column.name
            if name is None:
                name = unnamed if len(schema.inputs) == 1 else f"{unnamed.lower()}{place}"
            if schema.is_tensor_spec():
                specs.append(
                    TensorSpec(str(name), str if column.type.hasobject else column.type, column.shape)
                )
                continue
            kind, shape = column.type, [None]
            while type(kind).__name__ == "Array":
                kind, shape = kind.dtype, [*shape, None]
            if getattr(kind, "name", None) not in _TYPES:
                raise ModelError(
                    f"{self.name}: {name!r} is of the type {column.type}, which a tensor cannot hold. "
                    "Call the model from a function, and load that"
                )
            spec = TensorSpec(str(name), _TYPES[kind.name], shape)
            missing = spec.dtype.kind == "f" or (spec.dtype.kind == "U" and not column.required)
            described = Column(
                place if column.name is None else column.name,
                "text" if kind.name == "string" else "unknown",
                by_name=column.name is not None,
                takes_missing=missing,
                is_quantity=spec.dtype.kind in "if",  # MLflow refuses booleans there too
                time=spec.column.time,
            )
            specs.append(spec.with_column(described))
        return specs


class SavedFolder(Saved):
    """Its pickle carries the folder's files, which another process loads from a folder of its own."""

    files: ModelFiles

    def __init__(self, folder: Path) -> None:
        self.name, self.files = from_uri.get() or str(folder), ModelFiles(folder / MLMODEL)
        self._root = folder.resolve()  # MLflow does not follow a link
        found = sorted(map(Path, glob.glob("**", root_dir=folder, recursive=True, include_hidden=True)))
        self._names = [p.as_posix() for p in found if "__pycache__" not in p.parts and (folder / p).is_file()]
        self.size = sum(len(self.files.read(name)) for name in self._names)
        flavors = self._loaded(lambda: models.Model.load(str(self._root))).flavors.values()
        self._modules = OwnModules(self._root, {each["code"] for each in flavors if each.get("code")})

    @cached_property
    def model(self) -> Any:
        return self._loaded(lambda: self.run(lambda: pyfunc.load_model(str(self._root))))

    @property
    def has_code(self) -> bool:  # type: ignore[override]
        return bool(self._modules.folders)

    def run(self, function: Callable[[], T]) -> T:
        return self._modules.run(function)

    def __getstate__(self) -> tuple[Any, ...]:
        code = [os.path.relpath(folder, self._root) for folder in self._modules.folders]
        return self.name, self.files, self._names, code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.name, self.files, self._names, code = state
        self._copy = tempfile.TemporaryDirectory(prefix="rowcall-")
        self._root = Path(self._copy.name).resolve()
        for name in self._names:
            (path := self._root / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.files.read(name))
        self._modules = OwnModules(self._root, code)

    def _loaded(self, load: Callable[[], T]) -> T:
        try:
            return load()
        except Exception as error:
            remedy = ". Install what its requirements.txt lists" * isinstance(error, ImportError)
            raise ModelError(f"cannot load {self.name}: {type(error).__name__}: {error}{remedy}") from error
