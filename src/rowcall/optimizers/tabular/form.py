"""A plan as it runs. A form keeps the layout of the plan's trees, and not the plan. It can be pickled."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from rowcall.kernels.forest import Forest
from rowcall.kernels.links import best_classes
from rowcall.optimizers.tabular.columns import Columns, MatrixColumns
from rowcall.optimizers.tabular.plan import Combined, Done, Ensemble, Features, Plan
from rowcall.optimizers.tabular.scorers import LayerScorer, forest_of
from rowcall.optimizers.tabular.signals import require
from rowcall.tensors import Array, Tensors

Values = tuple[Array, Array]  # of shape [rows, values], and which rows are doubtful

_BLOCK_CELLS = 1 << 19  # features and scores times rows: a block stays in the cache, and reuses its memory
_CLEAR = {4: 1e-5, 8: 1e-8}  # by the bytes of a float: two closer scores leave the label to the library
_FLOAT64_ERROR, FLOAT32_ERROR = 1e-11, 1e-4  # of a sum in another order, as a share of its size or of 1
STEEP_ERROR = 1e-7  # what a steep head may make of that


class Form(ABC):
    output: str
    error: float  # how far its values may be from the library's. Trees have the library's bits
    lead: float  # by which the best score must be ahead
    loops: Sequence[int | None]  # the loops that a check has to run
    has_several_labels = False
    threshold: tuple[int, float] | None = None

    def run(self, inputs: Tensors, loop: int | None = None) -> Tensors | None:
        """The plan's output for one row or more, and "doubtful": the rows that it leaves to the library.

        Unless that output is "prediction", "label" has each row's class, as its place among the classes.
        None if a step in the library failed, or gave what it does not usually give.
        """
        if (found := self.values(inputs, loop, {})) is None:
            return None
        outputs = {self.output: found[0], "doubtful": found[1]}
        if self.output != "prediction":
            outputs["label"] = self.labels(*found)
        return outputs

    @abstractmethod
    def values(self, inputs: Tensors, loop: int | None, done: Done) -> Values | None: ...

    def labels(self, values: Array, doubtful: Array) -> Array:
        if self.has_several_labels:
            doubtful |= (np.abs(values - 0.5) < self.lead).any(axis=1)
            return (values > 0.5).astype(np.int32)
        if self.threshold is None:
            return best_classes(values, doubtful, self.lead)
        place, threshold = self.threshold
        scores = values[:, place] if values.shape[1] == 2 else values[:, 0] * (2 * place - 1)
        doubtful |= ~(np.abs(scores - threshold) >= self.lead)
        return np.asarray((scores >= threshold) == place, np.int32)


def form_of(plan: Plan | Combined) -> Form:
    return KernelForm(plan) if isinstance(plan, Plan) else CombinedForm(plan)


class KernelForm(Form):
    columns: Columns | MatrixColumns
    scorer: Forest | LayerScorer

    def __init__(self, plan: Plan) -> None:
        features, predictor, scorer = plan.features, plan.predictor, plan.predictor.scorer
        self.has_several_labels = predictor.has_several_labels
        self.output, self._links, self._library = predictor.output, predictor.links, features.library
        self.columns = columns = (
            Columns(features, predictor, predictor.features_read())
            if isinstance(features, Features)
            else MatrixColumns(predictor, predictor.features_read())
        )
        if isinstance(scorer, Ensemble):
            self.scorer = forest_of(scorer, predictor.width, columns.slots, columns.one_hots)
            self.error, clear, cells = 0.0, _CLEAR[scorer.base.itemsize], len(scorer.base)
        else:
            is_relative = predictor.output == "prediction" and not predictor.links
            self.scorer = LayerScorer(scorer, columns.width, columns.slots, columns.one_hots, is_relative)
            self.error = (FLOAT32_ERROR if scorer.is_float32 else _FLOAT64_ERROR) * (not predictor.exact_ties)
            clear, cells = _CLEAR[8], sum(weights.shape[1] for weights in scorer.weights)
        self.lead = 0.0 if predictor.exact_ties else max(clear, 2 * self.error)
        self.loops, self._most_rows = self.scorer.loops, max(256, _BLOCK_CELLS // (columns.width + cells))

    def values(self, inputs: Tensors, loop: int | None, done: Done) -> Values | None:
        try:
            table = self._library(inputs, done) if self._library else inputs
        except Exception:  # the library gives the answer, or the error
            return None
        loop, blocks = loop if loop in self.loops else None, []
        for slots, doubtful in self.columns.blocks(table, self._most_rows):
            values = self.scorer(slots, doubtful, loop)
            for link in self._links:
                values = link(values)
            blocks.append((values, doubtful))
        if len(blocks) == 1:
            return blocks[0]
        return np.concatenate([values for values, _ in blocks]), np.concatenate([rows for _, rows in blocks])


class CombinedForm(Form):
    def __init__(self, plan: Combined) -> None:
        self.parts, self._then = [*map(form_of, plan.parts)], plan.then and form_of(plan.then)
        self.output, self._head, self._takes_labels = plan.output, plan.head, plan.takes_labels
        self.threshold = self._then.threshold if self._then else plan.threshold
        forms = [*self.parts, self._then] if self._then else self.parts
        self.loops = list(dict.fromkeys(loop for form in forms for loop in form.loops))
        self.error = 0.0 if plan.takes_labels else max(form.error for form in forms)
        #: Where a part's rounding may show, its values are also tried that much higher and lower.
        self._shifts = [part.error for part in self.parts] if plan.is_steep else []
        if any(self._shifts):
            require(self.error < FLOAT32_ERROR, f"{plan.name} may magnify the rounding of float32")
            self.error = max(self.error, STEEP_ERROR)
        self.lead = max(
            2 * self.error, _CLEAR[8] if self.error else 0.0, self._then.lead if self._then else 0.0
        )

    def values(self, inputs: Tensors, loop: int | None, done: Done) -> Values | None:
        given, doubtful = [], None
        for part in self.parts:
            if (found := part.values(inputs, loop, done)) is None:
                return None
            given.append(part.labels(*found) if self._takes_labels else found[0])
            doubtful = found[1] if doubtful is None else doubtful | found[1]
        assert doubtful is not None
        if np.count_nonzero(doubtful):  # their values may be anything, which a head may refuse
            given = [
                np.where(doubtful.reshape(-1, *[1] * (each.ndim - 1)), each[doubtful.argmin()], each)
                for each in given
            ]
            if doubtful.all():
                return None
        if is_shifted := any(self._shifts):
            given = [_shifted(each, shift) for each, shift in zip(given, self._shifts, strict=True)]
        values = self._head(*given)
        refused = (
            ~np.isfinite(values).all(axis=1) if self.output == "prediction" else np.zeros(len(values), bool)
        )
        if self._then:
            if (found := self._then.values({"X": values}, loop, {})) is None:
                return None
            values, refused = found
        if not is_shifted:
            return values, doubtful | refused
        values, *others = np.split(values, 3)
        moved = np.abs(others - values) > STEEP_ERROR * np.maximum(1, np.abs(values))
        return values, doubtful | refused.reshape(3, -1).any(axis=0) | moved.any(axis=(0, 2))


def _shifted(values: Array, share: float) -> Array:
    """The rows as they are, then all higher, then all lower."""
    shift = share * np.maximum(1, np.abs(values))
    return np.concatenate([values, values + shift, values - shift])
