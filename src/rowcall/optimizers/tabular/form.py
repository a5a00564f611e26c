"""A plan as it runs."""

from typing import Any

import numpy as np

from rowcall.kernels.links import best_classes
from rowcall.optimizers.tabular.columns import Columns
from rowcall.optimizers.tabular.plan import Ensemble, Features, Plan
from rowcall.optimizers.tabular.scorers import LayerScorer, forest_of
from rowcall.tensors import Array, Tensors, join_rows

_BLOCK_CELLS = 1 << 19  # features and scores times rows: a block stays in the cache, and reuses its memory
_CLEAR = {4: 1e-5, 8: 1e-8}  # by the bytes of a float: two closer scores leave the label to the library


class KernelForm:
    """It keeps the layout of the plan's trees, and not the plan. It can be pickled."""

    columns: Any
    scorer: Any

    def __init__(self, plan: Plan) -> None:
        features, predictor, scorer = plan.features, plan.predictor, plan.predictor.scorer
        self.has_several_labels = predictor.has_several_labels
        self.output, self._links = predictor.output, predictor.links
        wanted = scorer.trees.features() if isinstance(scorer, Ensemble) else range(predictor.width)
        if isinstance(features, Features):
            self.columns = columns = Columns(features, predictor, wanted)
        else:
            from rowcall.optimizers.tabular.library_steps import LibraryColumns  # it imports scikit-learn

            self.columns = columns = LibraryColumns(features, predictor, wanted)  # type: ignore[assignment]
        if isinstance(scorer, Ensemble):
            self.scorer = forest_of(scorer, predictor.width, columns.slots, columns.one_hots)
            self.dtype, cells = scorer.base.dtype, len(scorer.base)
        else:
            is_relative = predictor.output == "prediction"
            self.scorer = LayerScorer(scorer, columns.width, columns.slots, columns.one_hots, is_relative)
            self.dtype, cells = np.dtype(float), sum(weights.shape[1] for weights in scorer.weights)
        self._lead = 0.0 if predictor.exact_ties else _CLEAR[self.dtype.itemsize]
        self._most_rows = max(256, _BLOCK_CELLS // (columns.width + cells))

    def run(self, inputs: Tensors, loop: int | None = None) -> Tensors:
        """The predictor's output for one row or more, and "doubtful": the rows that it leaves to the library.

        Unless that output is "prediction", "label" has each row's class, as its place among the classes.
        """
        blocks = [
            self.from_slots(*block, loop=loop) for block in self.columns.blocks(inputs, self._most_rows)
        ]
        return blocks[0] if len(blocks) == 1 else join_rows(blocks)

    def from_slots(self, slots: Array, doubtful: Array, *, loop: int | None = None) -> Tensors:
        values = self.scorer(slots, doubtful, loop)
        for link in self._links:
            values = link(values)
        found = {self.output: values, "doubtful": doubtful}
        if self.has_several_labels:
            found["label"] = (values > 0.5).astype(np.int32)
            doubtful |= (np.abs(values - 0.5) < self._lead).any(axis=1)
        elif self.output != "prediction":
            found["label"] = best_classes(values, doubtful, self._lead)
        return found
