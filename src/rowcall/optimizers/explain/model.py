"""A tabular model that gives each column's contribution beside its own outputs."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from rowcall.backends.boosters.model import BoosterModel, default_workers
from rowcall.errors import ModelError
from rowcall.kernels.shap import FEW_ROWS
from rowcall.models.model import Model, fingerprint_of
from rowcall.models.traits import uncounted
from rowcall.models.wrapper import Wrapper, layers_of
from rowcall.optimizers.explain.catboost import catboost_explainers
from rowcall.optimizers.explain.plans import PlanExplainer
from rowcall.optimizers.tabular import faster_model, plan_of
from rowcall.optimizers.tabular.model import OptimizedModel
from rowcall.optimizers.tabular.signals import Unsupported, require
from rowcall.tensors import Signature, Tensors, TensorSpec, take_rows
from rowcall.tensors.explanations import BASE, CONTRIBUTIONS, answer_output, answers_in, column_names
from rowcall.tensors.methods import DEFAULT, EXPLAIN


class Explaining(Wrapper):
    """The outputs and the errors are those of the wrapped model. Making it raises `Unsupported`."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        layers: list[Any] = layers_of(model)
        tabular, self._converters = layers[-1], []
        for outer, inner in pairwise(layers):
            if convert := getattr(outer, "inputs_of_wrapped", None):
                self._converters.append(convert)
            require(convert or outer.signature.inputs == inner.signature.inputs, "its inputs are reshaped")
        if not isinstance(tabular, BoosterModel):
            _require_rising_calibration(tabular.estimator)
        self._explainers: list[Any]
        if catboost := catboost_explainers(tabular):
            self._explainers, self.traits = catboost, replace(self.traits, predictable_time=False)
        else:
            # A plan is trusted only once its kernel has given the library's answers.
            is_checked = any(isinstance(layer, OptimizedModel) for layer in layers)
            if not is_checked and isinstance(reason := faster_model(tabular), str):
                raise Unsupported(reason)
            self._explainers = [PlanExplainer(plan, tabular) for plan in plan_of(tabular).beneath()]
        self._scores, self._answer = self._explainers[0].scores, answer_output(model.signature.outputs)
        require(self._scores in (1, len(self.classes or ())), "it gives several answers for a row")
        require(self._answer or not self.classes, "its outputs leave out both the label and the scores")

        width = len(column_names(model.signature.inputs))
        added = TensorSpec(BASE, float, (None,)), TensorSpec(CONTRIBUTIONS, float, (None, width))
        self.signature = Signature(model.signature.inputs, [*model.signature.outputs, *added])
        self.fingerprint = model.fingerprint and fingerprint_of(b"", model.fingerprint, EXPLAIN)
        self.concurrency = default_workers() if self.thread_safe else 1
        # Before a softmax, a class's own score is not its log-odds.
        scale = self._explainers[0].scale
        self.traits = replace(
            self.traits, scale="score" if scale == "log-odds" and self._scores > 1 else scale
        )
        self._compile()

    @property
    def methods(self) -> dict[str, Model]:
        return {DEFAULT: self}

    def run(self, inputs: Tensors) -> Tensors:  # type: ignore[override]
        outputs = self.wrapped.run(inputs)
        if self.traits.counters and self.traits.counters().get("optimizer_mismatches"):
            raise ModelError("it cannot be explained exactly, since its kernel and its library disagree")
        for convert in self._converters:
            inputs = convert(inputs)
        if self._scores > 2:
            scores = answers_in(outputs, self._answer, self.classes or ())
        else:
            scores = np.array([self._scores - 1]).repeat(len(next(iter(outputs.values()))))
        base, contributions = self._explainers[0](inputs, scores)
        if (count := len(self._explainers)) > 1:
            others = [explain(inputs, scores) for explain in self._explainers[1:]]
            base = sum((each for each, _ in others), base) / count
            contributions = sum((each for _, each in others), contributions) / count
        return outputs | {BASE: base, CONTRIBUTIONS: contributions}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._compile()

    def _compile(self) -> None:
        """The loops for few rows and for many, so that no run on an event loop has to."""
        with uncounted():
            for rows in (1, FEW_ROWS + 1) if self.traits.example else ():
                self.run(take_rows(self.traits.example or {}, [0] * rows))


def _require_rising_calibration(estimator: Any) -> None:
    """Reasons follow the score beneath a calibration. Of scikit-learn's curves, only the sigmoid can fall."""
    from rowcall.backends.sklearn.files import parts_of  # it imports scikit-learn

    slopes = (-part.a_ for part in parts_of(estimator) if type(part).__name__ == "_SigmoidCalibration")
    require(min(slopes, default=0) >= 0, "its calibration turns a higher score into a lower probability")
