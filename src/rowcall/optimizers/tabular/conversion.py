"""A model as two functions: from its inputs to a matrix of features, and from that to its outputs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from rowcall.backends.boosters.model import BoosterModel
from rowcall.models.model import Model
from rowcall.models.traits import uncounted
from rowcall.optimizers.tabular import boosters
from rowcall.optimizers.tabular.checks import check_rows
from rowcall.optimizers.tabular.features import Features, Trace, columns_in
from rowcall.optimizers.tabular.predictor import Predictor
from rowcall.optimizers.tabular.signals import require
from rowcall.optimizers.tabular.trees import MAX_CELLS
from rowcall.tensors import Array, Tensors

CHECKED_ROWS = 192


class Conversion:
    """`run` raises `Deferred` for a batch that it leaves to the library."""

    def __init__(self, model: Any, features: Callable[[Tensors], Array], predictor: Predictor) -> None:
        self.features, self.predictor = features, predictor
        self.whole = isinstance(features, Features)  # or else the library runs the steps
        self.max_rows = MAX_CELLS // predictor.raw.row_cells
        require(self.max_rows >= CHECKED_ROWS, "it has too many features or classes")
        self._model = model
        self._outputs = [(spec.name, len(spec.shape) == 1) for spec in model.signature.outputs]
        for spec in model.signature.outputs:
            labels = spec.name == "label" and predictor.output != "prediction"
            require(labels or spec.name == predictor.output, f"it has the output {spec.name!r}")
            if labels:
                require(len(model.classes or ()) > 1, "it does not choose one of several classes")
                self._labels = np.array(model.classes, object if spec.is_string else spec.dtype)
            else:
                require(spec.dtype == predictor.raw.dtype, f"it gives {spec.name!r} as {spec.dtype}")
        self.counts_unseen = bool(model.unseen.counters())

    def library(self, inputs: Tensors) -> Tensors:
        """The original, for rows that nobody sent or that are counted elsewhere."""
        with uncounted():
            outputs: Tensors = self._model.run(inputs)
        return outputs

    def run(self, inputs: Tensors) -> Tensors:
        return self.outputs(self.features(inputs))

    def outputs(self, matrix: Array) -> Tensors:
        found = self.predictor(matrix)
        outputs = {}
        for name, flat in self._outputs:
            values = found[name]
            outputs[name] = (
                self._labels.take(values) if name == "label" else values.ravel() if flat else values
            )
        return outputs

    def count_unseen(self, inputs: Tensors) -> None:
        model = self._model
        model.unseen.count(inputs if isinstance(model, BoosterModel) else model.table.columns(inputs))

    def check(self) -> Tensors:
        """Compare it with the library, and return inputs that both answer."""
        assert isinstance(self.features, Features)
        random = np.random.default_rng(0)
        rows = self.features.inputs_near(self.hard_rows(random), random)
        return check_rows(self.run, self.library, rows)

    def hard_rows(self, random: np.random.Generator) -> Array:
        """Features on and beside thresholds. One row in four has gaps."""
        matrix = self.predictor.raw.hard_rows(CHECKED_ROWS, random)
        gaps = random.random(matrix.shape) < random.random((len(matrix), 1)) ** 2
        gaps[len(matrix) // 4 :] = False
        return np.where(gaps, np.nan, matrix)


def convert(model: Model) -> Conversion:
    """Raises `Unsupported`."""
    if not isinstance(model, BoosterModel):
        require(type(model).__name__ == "SklearnModel", "it is not a scikit-learn estimator or a booster")
        from rowcall.optimizers.tabular.pipelines import convert_estimator  # it imports scikit-learn

        return convert_estimator(model)
    classifies = any(spec.name != "prediction" for spec in model.signature.outputs)
    predictor = boosters.predictor_of(model.booster, classifies)
    traces = [Trace(n, spec.is_string) for n, spec in enumerate(columns_in(model.signature.inputs))]
    traces = with_categories(traces, model.booster.features)
    features = Features(model.signature.inputs, traces, model.matrix, model.traits.example or {})
    return Conversion(model, features, predictor)


def with_categories(traces: list[Trace], features: list[Any]) -> list[Trace]:
    """A booster encodes the categories of a data frame itself."""
    return [
        replace(trace, encoded=True, keys=feature.categories) if feature.kind == "category" else trace
        for trace, feature in zip(traces, features, strict=True)
    ]
