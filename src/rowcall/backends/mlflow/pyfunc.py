"""An MLflow model of any flavour, run through its `python_function`."""

import io
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import pandas
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.scoring_server import predictions_to_json
from mlflow.types.schema import ParamSpec

from rowcall.backends import function
from rowcall.backends.frames import spec_like
from rowcall.backends.mlflow.saved import PREDICTION, Saved
from rowcall.checks.made_up_rows import made_up_rows
from rowcall.errors import InvalidInput, ModelError, Option, RowcallError
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model, call, try_example
from rowcall.models.names import MLMODEL
from rowcall.models.wrapper import Wrapper
from rowcall.tensors import Signature, Tensors, TensorSpec, cast, listed
from rowcall.tensors.methods import PARAMS
from rowcall.tensors.spec import json_spec


def load(saved: Saved, config: ModelConfig, *, not_native_because: str = "") -> Model:
    """That reason is for a library's flavour. Such a model only computes, so it may get made-up rows."""
    predict, (inputs, outputs) = _Predict(saved, bool(not_native_because)), saved.schemas()
    if inputs is None:
        if (example := saved.model.input_example if config.example is None else config.example) is None:
            raise InvalidInput(
                f"{saved.name} declares no signature: load it with ", Option("example"), ", a few real rows"
            )
        model = _by_example(predict, example)
    else:
        model = _by_signature(predict, inputs, outputs, config.example)
    if predict.series_name is not None:
        (spec,) = model.signature.outputs
        named = spec.with_column(replace(spec.column, name=predict.series_name))
        model.signature = Signature(model.signature.inputs, [named])
    model.traits = replace(
        model.traits,
        platform="mlflow",
        size_bytes=saved.size,
        files=saved.files.paths() if saved.files else (),
        mlflow_parameters=tuple(saved.parameters),
        mlflow_reply=predict.reply,
        form=f"MLflow's pyfunc, since {not_native_because}" if not_native_because else None,
    )
    return _WithParams(model, predict) if saved.parameters else model


def _by_example(predict: "_Predict", example: Any) -> Model:
    """A frame's named columns are found by name, even if the model would take them as a matrix."""
    if not isinstance(example, pandas.DataFrame) or not all(isinstance(name, str) for name in example):
        return function.load(predict, ModelConfig(example=example))
    specs = [spec_like(label, values) for label, values in example.items()]
    return _as_learned(predict, specs, Signature(specs, specs).check(example), takes_frame=True)


def _by_signature(predict: "_Predict", inputs: Any, outputs: Any, example: Any) -> Model:
    saved = predict.saved
    specs, takes_frame = saved.specs(inputs, "X"), not inputs.is_tensor_spec()
    predict.takes_array = not takes_frame and not inputs.has_input_names()
    if not takes_frame:
        types = zip(specs, inputs.numpy_types(), strict=True)
        predict.numpy_strings = {spec.name: kind for spec, kind in types if kind.kind in "US"}
    if outputs is None:
        if (rows := _trial_rows(predict, specs, example, takes_frame)) is None:
            raise InvalidInput(
                f"{saved.name} declares no outputs: load it with ", Option("example"), ", a few real rows"
            )
        return _as_learned(predict, specs, rows, takes_frame=takes_frame)
    declared, learned = saved.specs(outputs, PREDICTION), None
    predict.unnamed = declared[0].name if len(declared) == 1 else PREDICTION
    if outputs.has_input_names():  # until a trial shows otherwise
        predict.reply = "columns" if outputs.is_tensor_spec() else "records"
    with suppress(RowcallError):
        if (rows := _trial_rows(predict, specs, example, takes_frame)) is not None:
            learned = _as_learned(predict, specs, rows, takes_frame=takes_frame)
    predict.outputs = [TensorSpec(spec.name, spec.dtype, spec.shape) for spec in declared]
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
        return signature.check(predict.saved.model.input_example)
    if not predict.only_computes:
        return None
    rows = made_up_rows(
        lambda rows: _as_learned(predict, specs, rows, takes_frame=takes_frame).answers, signature, {}
    )
    return rows[0] if rows else None


def _as_learned(
    predict: "_Predict", specs: list[TensorSpec], rows: Tensors, *, takes_frame: bool
) -> function.FunctionModel:
    return function.FunctionModel(predict, None, rows, specs, takes_frame=takes_frame)


def _describes(declared: Model, learned: Model, rows: Tensors) -> bool:
    """Floats do not fit another declared type, even if those of these rows happen to be whole."""
    real = {spec.name: spec for spec in learned.signature.outputs}
    if {spec.name for spec in declared.signature.outputs} < real.keys():
        return False
    for spec, in_its_place in zip(declared.signature.outputs, cycle(real.values())):
        if real.get(spec.name, in_its_place).dtype.kind == "f" and spec.dtype.kind != "f":
            return False
    with suppress(RowcallError):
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


class _Predict:
    takes_array = False
    unnamed = PREDICTION
    outputs: list[TensorSpec] | None = None
    reply = "lists"  # the form of the last result, for `Traits.mlflow_reply`
    series_name: str | None = None  # of that result, which MLflow's server gives as records

    def __init__(self, saved: Saved, only_computes: bool) -> None:
        self.saved, self.only_computes, self.__qualname__ = saved, only_computes, saved.name
        self.numpy_strings: dict[str, Any] = {}  # tensors for which MLflow refuses an array of objects

    def result(self, rows: Any, params: dict[str, Any] | None = None) -> Any:
        if self.numpy_strings:
            rows = rows | {name: rows[name].astype(kind) for name, kind in self.numpy_strings.items()}
        rows = next(iter(rows.values())) if self.takes_array else rows
        return self.saved.run(partial(self.saved.model.predict, rows, params))

    def __call__(self, rows: Any, /) -> Any:
        if isinstance(result := self.result(rows), list) and result and isinstance(result[0], Mapping):
            result = pandas.DataFrame(result)
        is_table = isinstance(result, pandas.DataFrame | pandas.Series)
        self.reply = "records" if is_table else "columns" if isinstance(result, Mapping) else "lists"
        self.series_name = str(result.name or 0) if isinstance(result, pandas.Series) else None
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.saved.model  # noqa: B018 (no request should wait for it to load)


class _WithParams(Wrapper):
    """Parameters may change the type and shape of a result, so a method of its own takes them."""

    def __init__(self, model: Model, predict: _Predict) -> None:
        super().__init__(model, predict)
        self._method = _ParamsMethod(model, predict)

    @property
    def methods(self) -> Mapping[str, Model]:
        return {**super().methods, PARAMS: self._method}


class _ParamsMethod(Wrapper):
    """Its config is the parameters as a JSON object, and its outputs are the JSON of MLflow's server."""

    wrapped: function.FunctionModel

    def __init__(self, model: Model, predict: _Predict) -> None:
        super().__init__(model, predict)
        self._predict, self.takes_config = predict, True
        by_column = model.traits.mlflow_reply == "columns"
        names = [spec.name for spec in model.signature.outputs] if by_column else [PREDICTION]
        self.signature = Signature(model.signature.inputs, [json_spec(name, []) for name in names])
        self.traits = replace(self.traits, mlflow_reply="columns" if by_column else "lists")

    def run(self, inputs: Tensors, config: str = "") -> Tensors:  # type: ignore[override]
        params, known = json.loads(config or "{}"), self._predict.saved.parameters
        for name, value in params.items():
            if name not in known:
                raise InvalidInput(f"params: expected any of {listed(known)}, got {name!r:.40}")
            try:
                ParamSpec.validate_param_spec(value, known[name])
            except MlflowException as error:
                raise InvalidInput(f"params: {name!r}: {error.message:.200}") from None
        result = self.wrapped.pass_to(partial(self._predict.result, params=params), inputs)
        predictions_to_json(result, text := io.StringIO())  # type: ignore[no-untyped-call]
        values = json.loads(text.getvalue())["predictions"]
        return values if isinstance(values, dict) else {PREDICTION: values}
