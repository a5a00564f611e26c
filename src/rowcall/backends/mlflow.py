"""An MLflow model folder, run through its `python_function` flavour."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rowcall.backends import function
from rowcall.backends.unseen import UnseenCategories
from rowcall.errors import InvalidInput, ModelError, Option, needs_extra
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model, try_example
from rowcall.models.model_files import ModelFiles
from rowcall.models.names import MLMODEL
from rowcall.tensors import Signature, TensorSpec
from rowcall.tensors.column import Column

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
with needs_extra("mlflow", "An MLflow model"):
    import pandas
    from mlflow import pyfunc

_UNNAMED = "prediction"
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


def load(folder: Path, config: ModelConfig) -> Model:
    files = ModelFiles(folder / MLMODEL)
    paths = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    names = [path.as_posix() for path in paths if "__pycache__" not in path.parts]
    size = sum(len(files.read(name)) for name in names)
    predict = _Predict(files, names, folder)
    inputs, outputs = predict.schemas()
    example = config.example
    if inputs is None:
        example = predict.model.input_example if example is None else example
        if example is None:
            raise InvalidInput(
                f"{folder} declares no signature: load it with ", Option("example"), ", a few real rows"
            )
        model = function.load(predict, ModelConfig(example=example))
    else:
        model = _by_signature(predict, inputs, outputs, example)
    model.traits = replace(
        model.traits,
        platform="mlflow",
        size_bytes=size,
        files=files.paths(),
        counters=predict.unseen.counters,
    )
    return model


def _by_signature(predict: "_Predict", inputs: Any, outputs: Any, example: Any) -> Model:
    specs, takes_frame = _specs(inputs, "X", predict), not inputs.is_tensor_spec()
    loader = predict.model.metadata.flavors["python_function"]["loader_module"]
    if takes_frame and loader == "mlflow.sklearn":
        specs = _as_encoded(specs, predict)
    predict.takes_array = not takes_frame and not inputs.has_input_names()
    if outputs is None:
        if (example := predict.model.input_example if example is None else example) is None:
            raise InvalidInput(
                f"{predict.__qualname__} declares no outputs: load it with ",
                Option("example"),
                ", a few real rows",
            )
        rows = Signature(specs, specs).check(example)
        return function.FunctionModel(predict, None, rows, specs, takes_frame=takes_frame)
    results = [TensorSpec(s.name, s.dtype, s.shape) for s in _specs(outputs, _UNNAMED, predict)]
    predict.outputs = results
    model = function.FunctionModel(predict, Signature(specs, results), None, takes_frame=takes_frame)
    return try_example(model, example)


def _as_encoded(specs: list[TensorSpec], predict: "_Predict") -> list[TensorSpec]:
    """A signature does not tell a column's categories, nor whether its gaps were None or NaN in training."""
    from rowcall.backends.sklearn.columns import columns_of, trained_on

    names = trained_on(estimator := predict.model.get_raw_model())[0] or []
    learned = dict(zip(names, columns_of(estimator, len(names)) if names else (), strict=True))
    result, known = [], {}
    for spec in specs:
        if (found := learned.get(spec.column.name)) and found.kind == "category" and spec.dtype.kind == "U":
            found = found.settled()
            column = replace(
                spec.column,
                kind="category",
                categories=found.categories,
                takes_missing=True,
                is_category=True,
                missing_values=found.missing_values,
            )
            spec = spec.with_column(column)
            if found.known:
                known[spec.name] = found.known
        result.append(spec)
    predict.unseen = UnseenCategories(predict.__qualname__, known)
    return result


def _specs(schema: Any, unnamed: str, predict: "_Predict") -> list[TensorSpec]:
    specs = []
    for place, column in enumerate(schema.inputs):
        name = column.name
        if name is None:
            name = unnamed if len(schema.inputs) == 1 else f"{unnamed.lower()}{place}"
        if schema.is_tensor_spec():
            specs.append(TensorSpec(str(name), str if column.type.hasobject else column.type, column.shape))
            continue
        kind, shape = column.type, [None]
        while type(kind).__name__ == "Array":
            kind, shape = kind.dtype, [*shape, None]
        if getattr(kind, "name", None) not in _TYPES:
            raise ModelError(
                f"{predict.__qualname__}: {name!r} is of the type {column.type}, which a tensor cannot hold. "
                "Call the model from a function, and load that"
            )
        spec = TensorSpec(str(name), _TYPES[kind.name], shape)
        missing = spec.dtype.kind == "f" or (spec.dtype.kind == "U" and not column.required)
        described = Column(
            place if column.name is None else column.name,
            "text" if kind.name == "string" else "unknown",
            by_name=column.name is not None,
            takes_missing=missing,
            time=spec.column.time,
        )
        specs.append(spec.with_column(described))
    return specs


class _Predict:
    """Its pickle carries the folder's files, which another process loads from a folder of its own."""

    takes_array = False
    outputs: list[TensorSpec] | None = None

    def __init__(self, files: ModelFiles, names: list[str], folder: Path) -> None:
        self._files, self._names, self.__qualname__ = files, names, str(folder)
        self.unseen = UnseenCategories(self.__qualname__, {})
        self._load(folder)

    def schemas(self) -> list[Any]:
        """Those of the inputs and the outputs. MLflow writes "Any" where it could not infer one."""
        both = self.model.metadata.get_input_schema(), self.model.metadata.get_output_schema()
        return [None if s is None or type(s.inputs[0].type).__name__ == "AnyType" else s for s in both]

    def __call__(self, rows: Any, /) -> Any:
        result = self.model.predict(next(iter(rows.values())) if self.takes_array else rows)
        self.unseen.count(rows)
        if isinstance(result, list) and result and isinstance(result[0], Mapping):
            result = pandas.DataFrame(result)
        if not isinstance(result, Mapping | pandas.DataFrame):
            if self.outputs is None:
                return {_UNNAMED: result}
            if len(self.outputs) > 1:
                return tuple(np.asarray(result).T)
        elif isinstance(result, pandas.DataFrame) and self.outputs and result.shape[1] == len(self.outputs):
            names = [spec.name for spec in self.outputs]
            if self.outputs[0].shape == (None,) and not set(names) & set(map(str, result.columns)):
                return result.set_axis(names, axis=1)  # they are declared without names
        return result

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("model", "_copy")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._copy = tempfile.TemporaryDirectory(prefix="rowcall-")
        for name in self._names:
            (path := Path(self._copy.name, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self._files.read(name))
        self._load(Path(self._copy.name))

    def _load(self, folder: Path) -> None:
        try:
            self.model = pyfunc.load_model(str(folder.absolute()))
        except Exception as error:
            remedy = ". Install what its requirements.txt lists" * isinstance(error, ImportError)
            raise ModelError(
                f"cannot load {self.__qualname__}: {type(error).__name__}: {error}{remedy}"
            ) from error
