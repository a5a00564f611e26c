"""The contributions of a plan's columns: TreeSHAP for trees, and the terms of a linear model."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse

from rowcall.errors import InvalidInput
from rowcall.kernels.shap import TreeShap
from rowcall.kernels.tree_loops import MAX_CODE
from rowcall.optimizers.tabular import links
from rowcall.optimizers.tabular.columns import Columns, MatrixColumns
from rowcall.optimizers.tabular.plan import Ensemble, Features, Layers, Plan, columns_in
from rowcall.optimizers.tabular.scorers import OneHots, forest_of
from rowcall.optimizers.tabular.signals import require
from rowcall.tensors import Array, Tensors, take_rows

_BLOCK_CELLS = 1 << 15  # features times rows. Every tree reads a block, so it must stay in the cache


class PlanExplainer:
    """The kernel makes the features. The library does for doubtful rows, and if a step is not converted."""

    def __init__(self, plan: Plan, model: Any) -> None:
        features, predictor, scorer = plan.features, plan.predictor, plan.predictor.scorer
        require(isinstance(scorer, Ensemble) or len(scorer.weights) == 1, "it is a network")
        self._plan, self._width = plan, len(columns_in(model.signature.inputs))
        self._library_columns = MatrixColumns(predictor, wanted := predictor.features_read())
        self._columns: Columns | None = None
        if isinstance(features, Features) and not features.library:
            self._means, self._sources = features.means, np.zeros(predictor.width, int)
            for feature in features.numbers.keys() & range(predictor.width):
                self._sources[feature] = features.numbers[feature].source
            for lookup in features.lookups:
                self._sources[[*lookup.tables, *lookup.one_hot.features]] = lookup.source
            self._columns = Columns(features, predictor, wanted)
            self._terms = self._terms_of(self._columns.slots, self._columns.one_hots)
        else:
            from rowcall.optimizers.explain.sources import traces_of  # it imports scikit-learn

            traces = traces_of(model, plan.steps)
            require(len(traces) == predictor.width, "its steps do not give the features that it takes")
            self._means = np.array([trace.mean for trace in traces])
            self._sources = np.array([trace.source for trace in traces])
            self._terms = self._library_terms
        is_typed = any(spec.column.keeps_small_types for spec in model.signature.inputs)
        self._small_types = model.table.small_types if is_typed else None
        slots = (self._columns or self._library_columns).width
        self._rows = 256 * max(1, _BLOCK_CELLS // 256 // (slots + self._width))

        factors = {link.func: link.args[0] for link in predictor.links if isinstance(link, partial)}
        self._divisor = factors.get(links.over, 1)
        if isinstance(scorer, Ensemble):
            self._base = scorer.base.astype(float)
            self._base[: len(self._terms.mean)] += self._terms.mean
        else:
            self._base = scorer.biases[0] + self._terms.mean
        self._base = self._base / self._divisor
        #: How many raw scores it has, and the name of their scale.
        self.scores, self.scale = len(self._base), "score" if links.times in factors else predictor.scale

    def __call__(self, inputs: Tensors, scores: Array) -> tuple[Array, Array]:
        """Each row's base value and contributions, for its raw score among `scores`."""
        if not self._columns or (self._small_types and self._small_types(inputs)):
            found, doubtful = np.empty((len(scores), self._width)), np.ones(len(scores), bool)
        else:
            found, doubtful = self._explain(self._terms, self._columns.blocks(inputs, self._rows), scores)
        if np.count_nonzero(doubtful):
            rows = np.flatnonzero(doubtful)
            blocks = self._library_blocks(take_rows(inputs, rows))
            found[rows], doubtful = self._explain(self._library_terms, blocks, scores[rows])
            if doubtful.any():
                raise InvalidInput("a category's code between -1 and 0 cannot be explained exactly")
        return self._base.take(scores), found if self._divisor == 1 else found / self._divisor

    def _explain(
        self, terms: "TreeShap | _LinearTerms", blocks: Iterator[tuple[Array, Array]], scores: Array
    ) -> tuple[Array, Array]:
        if len(scores) == 1:
            ((slots, doubtful),) = blocks
            return terms(slots, doubtful, scores.item()).T, doubtful
        found, doubts, stop = np.empty((len(scores), self._width)), np.empty(len(scores), bool), 0
        for slots, doubtful in blocks:
            rows = slice(stop, stop := stop + len(doubtful))
            if self.scores <= 2:
                found[rows] = terms(slots, doubtful, int(scores[rows.start])).T
            else:
                for score in np.unique(scores[rows]).tolist():
                    own = np.flatnonzero(scores[rows] == score)
                    found[rows][own] = terms(slots.take(own, axis=1), marks := doubtful[own], score).T
                    doubtful[own] = marks
            doubts[rows] = doubtful
        return found, doubts

    def _terms_of(self, slots: Mapping[int, int], one_hots: OneHots) -> "TreeShap | _LinearTerms":
        if isinstance(scorer := self._plan.predictor.scorer, Layers):
            return _LinearTerms(scorer.weights[0], self._means, self._sources, self._width, slots, one_hots)
        forest = forest_of(scorer, self._plan.predictor.width, slots, one_hots)
        return TreeShap(scorer.trees, forest, self._sources, self._width)

    @cached_property
    def _library_terms(self) -> "TreeShap | _LinearTerms":
        return self._terms_of(self._library_columns.slots, ())

    def _library_blocks(self, inputs: Tensors) -> Iterator[tuple[Array, Array]]:
        scorer, columns = self._plan.predictor.scorer, self._library_columns
        for slots, _ in columns.blocks(self._plan.steps.matrix(inputs), self._rows):
            if isinstance(scorer, Ensemble):
                # A booster rounds a code to the type of its scores, and then drops the fraction.
                # A code that is out of range is in no set.
                is_code = np.isin([*columns.slots], scorer.trees.feature[scorer.trees.member_set >= 0])
                codes = slots[is_code].clip(-1, MAX_CODE - 1).astype(scorer.base.dtype)
                slots[is_code] = np.where(codes == -1, MAX_CODE - 1, np.floor(codes))
            yield slots, np.zeros(slots.shape[1], bool)


class _LinearTerms:
    """Stands in for `TreeShap`. A term is a coefficient times its feature's distance from its mean."""

    def __init__(
        self, weights: Array, means: Array, sources: Array, width: int, slots: Mapping[int, int], hot: OneHots
    ) -> None:
        weights, features = np.array(weights, float), [feature for feature in slots if feature >= 0]
        self._slots = [slots[feature] for feature in features]
        self.mean, self._means = means @ weights, means[features, None]
        places = sources[features], np.arange(len(features))
        self._sums = [sparse.csr_array((own, places), (width, len(features))) for own in weights[features].T]
        self._tables = []
        for slot, count, one_hot in hot:
            if len(own := one_hot.features):
                table = one_hot.sums(weights[own], count) - means[own] @ weights[own]
                self._tables.append((slot, sources[own[0]], table))

    def __call__(self, slots: Array, doubtful: Array, score: int) -> Array:
        terms: Array = self._sums[score] @ (slots[self._slots] - self._means)
        for slot, source, table in self._tables:
            terms[source] += table[slots[slot].astype(np.intp), score]
        return terms
