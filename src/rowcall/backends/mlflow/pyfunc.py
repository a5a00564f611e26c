"""An MLflow model folder, run through its `python_function` flavour."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from mlflow import models, pyfunc

from rowcall.backends import function
from rowcall.backends.frames import spec_like
from rowcall.backends.own_modules import OwnModules
from rowcall.backends.unseen import UnseenCategories
from rowcall.checks.made_up_rows import made_up_rows
from rowcall.errors import InvalidInput, ModelError, Option, RowcallError
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model, call, try_example
from rowcall.models.model_files import ModelFiles
from rowcall.models.names import MLMODEL
from rowcall.models.traits import uncounted
from rowcall.tensors import Signature, Tensors, TensorSpec, cast
from rowcall.tensors.column import Column

_UNNAMED = "prediction"
# These flavours only compute, so they may be tried on made-up rows.
_LIBRARIES = ("mlflow.sklearn", "mlflow.xgboost", "mlflow.lightgbm", "mlflow.catboost")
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
    _check_categories(predict, inputs, example)
    if inputs is None:
        example = predict.model.input_example if example is None else example
        if example is None:
            raise InvalidInput(
                f"{folder} declares no signature: load it with ", Option("example"), ", a few real rows"
            )
        model = _by_example(predict, example)
    else:
        model = _by_signature(predict, inputs, outputs, example)
    predict.unseen.check_spelling = config.check_spelling
    model.traits = replace(
        model.traits,
        platform="mlflow",
        size_bytes=size,
        files=files.paths(),
        counters=predict.unseen.counters,
    )
    return model


def _check_categories(predict: "_Predict", inputs: Any, example: Any) -> None:
    """MLflow stores no category columns, and a booster would take their plain values for codes."""
    if predict.loader not in _LIBRARIES or (inputs is not None and inputs.is_tensor_spec()):
        return
    raw = predict.model.get_raw_model()
    booster = raw.get_booster() if hasattr(raw, "get_booster") else getattr(raw, "booster_", raw)
    types = getattr(booster, "feature_names", None) and getattr(booster, "feature_types", None)
    if not (count := len(getattr(booster, "pandas_categorical", None) or ()) or list(types or ()).count("c")):
        return
    cause = f"{predict.__qualname__} was trained on category columns, which MLflow does not store"
    if inputs is not None:
        raise ModelError(f"{cause}. Save the booster with its own save_model, and load that file")
    if sum(hasattr(kind, "categories") for kind in getattr(example, "dtypes", ())) != count:
        raise InvalidInput(
            f"{cause}: load it in Python with ", Option("example"), ", a few rows of the training frame"
        )


def _by_example(predict: "_Predict", example: Any) -> Model:
    """A frame's named columns are found by name, even if the model would take them as a matrix."""
    if not isinstance(example, pandas.DataFrame) or not all(isinstance(name, str) for name in example):
        return function.load(predict, ModelConfig(example=example))
    specs = [spec_like(label, values) for label, values in example.items()]
    return _as_learned(predict, specs, Signature(specs, specs).check(example), takes_frame=True)


def _by_signature(predict: "_Predict", inputs: Any, outputs: Any, example: Any) -> Model:
    specs, takes_frame = _specs(inputs, "X", predict), not inputs.is_tensor_spec()
    if takes_frame and predict.loader == "mlflow.sklearn":
        specs = _as_encoded(specs, predict)
    predict.takes_array = not takes_frame and not inputs.has_input_names()
    if outputs is None:
        if (example := predict.model.input_example if example is None else example) is None:
            raise InvalidInput(
                f"{predict.__qualname__} declares no outputs: load it with ",
                Option("example"),
                ", a few real rows",
            )
        return _as_learned(predict, specs, Signature(specs, specs).check(example), takes_frame=takes_frame)
    declared, learned = _specs(outputs, _UNNAMED, predict), None
    predict.unnamed = declared[0].name if len(declared) == 1 else _UNNAMED
    with uncounted(), suppress(RowcallError):
        if (rows := _trial_rows(predict, specs, example, takes_frame)) is not None:
            learned = _as_learned(predict, specs, rows, takes_frame=takes_frame)
    in_frame = predict.gave_frame if learned else declared[0].column.by_name
    predict.outputs = [_output(spec, in_frame) for spec in declared]
    model = _AsDeclared(predict, Signature(specs, predict.outputs), None, takes_frame=takes_frame)
    if learned and rows is not None and not _describes(model, learned, rows):
        predict.outputs = None
        return try_example(learned, example)
    return try_example(model, example)


def _trial_rows(
    predict: "_Predict", specs: list[TensorSpec], example: Any, takes_frame: bool
) -> Tensors | None:
    """Rows that show what the model returns. MLflow never holds it to its declared outputs."""
    signature = Signature(specs, specs)
    if example is not None:
        return signature.check(example)
    with suppress(Exception):  # the stored example may be missing, or in any form
        return signature.check(predict.model.input_example)
    if predict.loader not in _LIBRARIES:
        return None
    known = {spec.name: [spec.column.categories] for spec in specs if spec.column.categories}
    rows = made_up_rows(
        lambda rows: _as_learned(predict, specs, rows, takes_frame=takes_frame).answers, signature, known
    )
    return rows[0] if rows else None


def _as_learned(
    predict: "_Predict", specs: list[TensorSpec], rows: Tensors, *, takes_frame: bool
) -> function.FunctionModel:
    model = function.FunctionModel(predict, None, rows, specs, takes_frame=takes_frame)
    model.signature = Signature(
        specs, [_output(spec, predict.gave_frame) for spec in model.signature.outputs]
    )
    return model


def _output(spec: TensorSpec, in_frame: bool) -> TensorSpec:
    """MLflow's server gives a frame as records, even if it has only one column."""
    return (
        spec
        if spec.is_json
        else TensorSpec(spec.name, spec.dtype, spec.shape).with_column(Column(by_name=in_frame))
    )


def _describes(declared: Model, learned: Model, rows: Tensors) -> bool:
    """Floats do not fit another declared type, even if those of these rows happen to be whole."""
    real = {spec.name: spec for spec in learned.signature.outputs}
    if {spec.name for spec in declared.signature.outputs} < real.keys():
        return False
    for spec, in_its_place in zip(declared.signature.outputs, cycle(real.values())):
        if real.get(spec.name, in_its_place).dtype.kind == "f" and spec.dtype.kind != "f":
            return False
    with uncounted(), suppress(RowcallError):
        return bool(call(declared, rows))
    return False


class _AsDeclared(function.FunctionModel):
    def run(self, inputs: Tensors, config: str = "") -> Tensors:
        outputs = super().run(inputs, config)
        try:
            for spec in self.signature.outputs:
                if spec.name in outputs:
                    what = f"output {spec.name!r}"
                    outputs[spec.name] = cast(outputs[spec.name], spec.dtype, what, takes_none=True)
        except InvalidInput as error:
            raise ModelError(
                f"{error}. The signature in {MLMODEL} does not fit the model's answers: load it with ",
                Option("example"),
                ", rows like these",
            ) from None
        return outputs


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
            is_quantity=spec.dtype.kind in "if",  # MLflow refuses booleans there too
            time=spec.column.time,
        )
        specs.append(spec.with_column(described))
    return specs


class _Predict:
    """Its pickle carries the folder's files, which another process loads from a folder of its own."""

    takes_array = gave_frame = False
    unnamed = _UNNAMED  # the name of a result that has none
    outputs: list[TensorSpec] | None = None

    def __init__(self, files: ModelFiles, names: list[str], folder: Path) -> None:
        self._files, self._names, self.__qualname__ = files, names, str(folder)
        self.unseen = UnseenCategories(self.__qualname__, {})
        self._load(folder)
        self.loader = self.model.metadata.flavors["python_function"]["loader_module"]

    def schemas(self) -> list[Any]:
        """Those of the inputs and the outputs. MLflow writes "Any" where it could not infer one."""
        both = self.model.metadata.get_input_schema(), self.model.metadata.get_output_schema()
        return [None if s is None or type(s.inputs[0].type).__name__ == "AnyType" else s for s in both]

    def __call__(self, rows: Any, /) -> Any:
        with self._modules.in_place():
            result = self.model.predict(next(iter(rows.values())) if self.takes_array else rows)
        self.unseen.count(rows)
        if isinstance(result, list) and result and isinstance(result[0], Mapping):
            result = pandas.DataFrame(result)
        self.gave_frame = isinstance(result, pandas.DataFrame)
        if not isinstance(result, Mapping | pandas.DataFrame):
            if self.outputs is None:
                return {self.unnamed: result}
            if len(self.outputs) > 1:
                return tuple(np.asarray(result).T)
        elif isinstance(result, pandas.DataFrame) and self.outputs and result.shape[1] == len(self.outputs):
            names = [spec.name for spec in self.outputs]
            if self.outputs[0].shape == (None,) and not set(names) & set(map(str, result.columns)):
                return result.set_axis(names, axis=1)  # they are declared without names
        return result

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("model", "_copy", "_modules")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._copy = tempfile.TemporaryDirectory(prefix="rowcall-")
        for name in self._names:
            (path := Path(self._copy.name, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self._files.read(name))
        self._load(Path(self._copy.name))

    def _load(self, folder: Path) -> None:
        try:
            flavors = models.Model.load(str(folder.absolute())).flavors.values()
            self._modules = OwnModules(
                [folder / code for code in {each.get("code") for each in flavors} if code]
            )
            with self._modules.in_place():
                self.model = pyfunc.load_model(os.path.abspath(folder))
        except Exception as error:
            remedy = ". Install what its requirements.txt lists" * isinstance(error, ImportError)
            raise ModelError(
                f"cannot load {self.__qualname__}: {type(error).__name__}: {error}{remedy}"
            ) from error
