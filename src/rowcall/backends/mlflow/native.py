"""A scikit-learn, XGBoost, LightGBM or CatBoost flavour as that library's model, with MLflow's answer."""

import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
import pandas

from rowcall.backends.boosters import model as boosters
from rowcall.backends.fingerprint_texts import signature_text
from rowcall.backends.frames import spec_like
from rowcall.backends.kinds import TabularWrapper
from rowcall.backends.mlflow.saved import PREDICTION, Saved
from rowcall.errors import ModelError, RowcallError
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model, fingerprint_of, verdict_state
from rowcall.models.registry import instance, is_booster
from rowcall.tensors import Signature, Tensors, TensorSpec, listed
from rowcall.tensors.column import Column
from rowcall.tensors.spec import names_for

LOADERS = ("mlflow.sklearn", "mlflow.xgboost", "mlflow.lightgbm", "mlflow.catboost")


@dataclass(frozen=True)
class Answer:
    """How what MLflow gives follows from one of the model's outputs."""

    output: str
    index: Any = ...
    dtype: Any = None


def load(saved: Saved, raw: Any, config: ModelConfig) -> Model:
    """`raw` is the library's object."""
    if saved.parameters and saved.flavor["loader_module"] == "mlflow.xgboost":  # the others ignore theirs
        raise ModelError(f"{saved.name} has parameters for XGBoost's predict")
    inputs, outputs = saved.schemas()
    declared = inputs and [_with_gaps(*pair) for pair in zip(saved.specs(inputs, "X"), inputs, strict=True)]
    example, name = saved.model.input_example, outputs and len(outputs) == 1 and outputs.inputs[0].name
    if is_booster(raw):
        model = _booster(saved, raw, config)
        if declared is None and isinstance(example, pandas.DataFrame) and not model.booster.named:
            declared = [spec_like(label, values) for label, values in example.items()]
    else:
        model = saved.run(partial(_estimator, saved, raw, declared, example, config))
    files = saved.files.paths() if saved.files else ()
    model.traits = replace(model.traits, files=files, size_bytes=saved.size)
    answer = _answer(raw, saved.flavor.get("predict_fn", "predict"), model)
    wrapped = WithOwnCode(model, saved) if saved.has_code else model
    return NativeModel(wrapped, saved.name, declared, str(name or PREDICTION), answer)


def _with_gaps(spec: TensorSpec, column: Any) -> TensorSpec:
    """MLflow lets an optional column of integers be floats, to hold its missing values."""
    is_optional = spec.dtype.kind == "i" and not getattr(column, "required", True)
    return TensorSpec(spec.name, float, spec.shape).with_column(spec.column) if is_optional else spec


def _booster(saved: Saved, raw: Any, config: ModelConfig) -> Any:
    if instance("xgboost", "Booster")(raw):  # its own `predict`, which MLflow calls, does not stop early
        (raw := raw.copy()).set_attr(best_iteration=None)
    return boosters.load(raw, replace(config, outputs=None), saved.files)


def _estimator(saved: Saved, raw: Any, declared: Any, stored: Any, config: ModelConfig) -> Any:
    from rowcall.backends.sklearn.model import SklearnModel

    make = partial(SklearnModel, raw, file=saved.files, inputs=declared)
    if config.example is None and stored is not None:
        with suppress(RowcallError):  # the stored example may be in any form, and has lost its categories
            return make(replace(config, outputs=None, example=stored))
    return make(replace(config, outputs=None))


def _answer(raw: Any, method: str, model: Any) -> Answer:
    names = [spec.name for spec in model.signature.outputs]
    if method == "predict_proba" and "probabilities" in names:
        return Answer("probabilities")
    gives_raw_scores = instance("catboost", "CatBoost")(raw) and not hasattr(raw, "score")  # its base class
    if method != "predict" or gives_raw_scores:
        raise ModelError(f"no output of the model is what {type(raw).__name__}.{method} gives")
    if not hasattr(raw, "fit"):  # a `Booster` gives what its objective does
        if model.booster.objective in ("multi:softmax", "binary:hinge"):
            return Answer(names[0], dtype="float32")
        is_binary = model.classes and model.booster.objective.startswith("binary") and len(names) > 1
        return Answer(names[-1], np.s_[:, 1] if is_binary else ...)
    # CatBoost gives the labels of several classes as a column, and some estimators pass that on.
    is_column = (
        model.booster.objective.startswith("MultiClass") if is_booster(raw) else model.outputs.gave_column
    )
    return Answer(names[0], np.s_[:, None] if is_column else ...)


class NativeModel(TabularWrapper):
    """Its inputs have the signature's names and types, and its first output is MLflow's answer."""

    def __init__(
        self, model: Model, title: str, declared: Sequence[TensorSpec] | None, name: str, answer: Answer
    ) -> None:
        super().__init__(model, title, declared, name, answer)
        self._title, self._answer = title, answer
        self.inputs_of_wrapped = inputs = _Inputs(model, declared or model.signature.inputs)
        outputs = {spec.name: spec for spec in model.signature.outputs}
        source, kept = outputs[answer.output], {} if list(outputs) == [PREDICTION] else outputs
        self._name, self._keeps_outputs = PREDICTION if name in kept else name, bool(kept)
        shape = np.empty([length or 0 for length in source.shape or ()])[answer.index].shape
        first = TensorSpec(self._name, answer.dtype or source.dtype, (None, *shape[1:]))
        first = first.with_column(Column(repeats=source.name if kept else None))
        self.signature = Signature(inputs.specs, [first, *kept.values()])
        check = partial(inputs.given_to, model.traits.check_hits)
        self.traits = replace(self.traits, example=inputs.example, check_hits=check, mlflow_reply="first")
        if model.fingerprint:
            self.fingerprint = fingerprint_of(
                b"", model.fingerprint, signature_text(self.signature), repr(answer)
            )

    def run(self, inputs: Tensors) -> Tensors:  # type: ignore[override]
        outputs, answer = self.wrapped.run(self.inputs_of_wrapped(inputs)), self._answer
        if not self._keeps_outputs:
            return {self._name: outputs[answer.output]}
        return {self._name: np.array(outputs[answer.output][answer.index], answer.dtype), **outputs}

    def __reduce__(self) -> tuple[object, ...]:
        return NativeModel, (self.wrapped, *self._recipe), verdict_state(self)

    def __repr__(self) -> str:
        return f"<MLflow model {self._title}>"


class _Inputs:
    """From the declared inputs to the model's own. `specs` are the declared ones, in the model's order."""

    def __init__(self, model: Model, declared: Sequence[TensorSpec]) -> None:
        own, example = model.signature.inputs, list((model.traits.example or {}).values())
        self._matrix = own[0].name if own[0].shape != (None,) == declared[0].shape else None
        if self._matrix:
            example = list(example[0].T)
            own = (TensorSpec(self._matrix, float, (None,)).with_column(own[0].column),) * len(example)
        self.specs, self._own = list(map(_as_declared, own, _in_order_of(own, declared))), own
        self.example = {
            spec.name: spec.check(values) for spec, values in zip(self.specs, example, strict=True)
        }
        self._are_same = not self._matrix and self.specs == list(own)

    def __call__(self, inputs: Tensors) -> Tensors:
        if self._are_same:
            return inputs
        if self._matrix:
            return {self._matrix: np.stack([inputs[spec.name] for spec in self.specs], axis=1, dtype=float)}
        return {
            own.name: inputs[spec.name] if spec.dtype == own.dtype else own.check(inputs[spec.name])
            for spec, own in zip(self.specs, self._own, strict=True)
        }

    def given_to(self, function: Any, inputs: Tensors) -> None:
        function(self(inputs))


def _in_order_of(own: Sequence[TensorSpec], declared: Sequence[TensorSpec]) -> Sequence[TensorSpec]:
    """By name if the model was trained with names, and else by position."""
    found = declared
    if own[0].column.by_name:
        by_name = {spec.name: spec for spec in declared}
        found = [by_name[name] for name in names_for(own, by_name) if name is not None]
    if [len(spec.shape or ()) for spec in found] != [len(spec.shape or ()) for spec in own]:
        raise ModelError(
            f"its signature has {listed(map(str, declared))}, but it takes {listed(map(str, own))}"
        )
    return found


def _as_declared(own: TensorSpec, declared: TensorSpec) -> TensorSpec:
    dtype = own.dtype if own.is_string or declared.is_string else declared.dtype
    takes_missing = own.column.takes_missing and dtype.kind in "fU"
    by_name = own.column.by_name or declared.column.by_name
    is_quantity = declared.column.is_quantity and not own.is_string
    column = replace(own.column, by_name=by_name, takes_missing=takes_missing, is_quantity=is_quantity)
    return TensorSpec(declared.name, dtype, own.shape).with_column(column)


class WithOwnCode(TabularWrapper):
    """The modules in the model's folder are in place while it runs, is converted, or is pickled."""

    def __init__(self, model: Model, saved: Saved) -> None:
        super().__init__(model, saved)
        self._saved, self.thread_safe, self.concurrency = saved, False, 1

    def run(self, inputs: Tensors) -> Tensors:  # type: ignore[override]
        return self._saved.run(partial(self.wrapped.run, inputs))

    def around(self, make: Callable[[Model], Model]) -> Model:
        return self._saved.run(partial(super().around, make))

    def __reduce__(self) -> tuple[object, ...]:
        pickled = self._saved.run(partial(cloudpickle.dumps, self.wrapped))
        return _unpickled, (pickled, self._saved), verdict_state(self)


def _unpickled(pickled: bytes, saved: Saved) -> Model:
    return WithOwnCode(saved.run(partial(pickle.loads, pickled)), saved)
