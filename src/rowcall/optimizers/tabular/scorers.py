"""A plan's trees or layers, rewritten to read slots in the place of features."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rowcall.kernels.forest import Forest
from rowcall.optimizers.tabular.plan import Ensemble, Layers, OneHot
from rowcall.optimizers.tabular.signals import require
from rowcall.tensors import Array

OneHots = Sequence[tuple[int, int, OneHot]]  # with the slot that holds their key, and the number of keys

_FEW_ROWS, _FEW_SCORES = 64, 4
_MAX_TERMS = 1e5  # in a sum of larger terms, another order may move the result by 1e-9
_MAX_FLOAT32_TERMS = 200  # and in float32 by 1e-4


def forest_of(ensemble: Ensemble, width: int, slots: Mapping[int, int], one_hots: OneHots) -> Forest:
    """A split on a one-hot feature becomes a test for the keys that turn it on."""
    trees, sets = ensemble.trees, [*ensemble.trees.sets, np.empty(0, int)]
    slot_of, set_of, values = np.zeros(width, int), np.full(width, -1), np.zeros((2, width))
    used, nothing = trees.features(), len(sets) - 1
    slot_of[used] = [slots.get(feature, 0) for feature in used]
    for slot, _, one_hot in one_hots:
        slot_of[one_hot.features], values[:, one_hot.features] = slot, (one_hot.on, one_hot.off)
        set_of[one_hot.features] = len(sets) + np.arange(len(one_hot.keys))
        sets += one_hot.keys
    nodes = np.flatnonzero((trees.child >= 0) & (set_of[trees.feature] >= 0))
    require((trees.member_set[nodes] < 0).all(), "it takes a one-hot feature for a category")
    own = values[:, trees.feature[nodes]]
    on_is_left, off_is_left = np.where(
        np.isnan(own), trees.missing_left[nodes], own <= trees.threshold[nodes]
    )
    member_set, inverted = trees.member_set.copy(), trees.inverted.copy()
    member_set[nodes] = np.where(on_is_left == off_is_left, nothing, set_of[trees.feature[nodes]])
    inverted[nodes] = off_is_left
    feature = np.where(trees.child >= 0, slot_of[trees.feature], 0)
    return Forest(
        replace(trees, feature=feature, member_set=member_set, inverted=inverted, sets=sets), ensemble.base
    )


class LayerScorer:
    """What a one-hot column adds to the first layer is looked up by its key."""

    loops = (None,)

    def __init__(
        self, layers: Layers, slot_count: int, slots: Mapping[int, int], one_hots: OneHots, relative: bool
    ) -> None:
        """With `relative`, a result is only needed to that share of its own size."""
        first, *weights = (np.array(each, float) for each in layers.weights)
        self._bias, *biases = (np.array(each, float) for each in layers.biases)
        self._later = list(zip(weights, biases, strict=True))
        self._activation, self._relative = layers.activation, relative
        self._most = _MAX_FLOAT32_TERMS if layers.is_float32 else _MAX_TERMS
        gains = gains_of(layers)
        slots = {feature: slot for feature, slot in slots.items() if feature >= 0}
        self._unused = [*{*range(slot_count)} - {*slots.values()} - {slot for slot, _, _ in one_hots}]
        self._weights, self._gains = np.zeros((slot_count, first.shape[1])), np.zeros(slot_count)
        self._weights[[*slots.values()]], self._gains[[*slots.values()]] = first[[*slots]], gains[[*slots]]
        self._tables, self._looked_up_terms = [], 0.0
        for slot, count, one_hot in one_hots:
            if len(features := one_hot.features):
                self._tables.append((slot, one_hot.sums(first[features], count)))
                # No key's terms are larger than those of all features off, plus its own changes.
                changes = replace(one_hot, on=np.abs(one_hot.on - one_hot.off), off=np.zeros(len(features)))
                largest = changes.sums(gains[features, None], count).max()
                self._looked_up_terms += np.abs(one_hot.off) @ gains[features] + largest

    def __call__(self, slots: Array, doubtful: Array, loop: int | None = None) -> Array:
        """The scores, of shape [rows, scores]. A row whose large terms may cancel is marked in `doubtful`.

        The slots are overwritten.
        """
        for slot in self._unused:  # which may hold gaps
            slots[slot] = 0
        if np.count_nonzero(doubtful):
            slots[:, doubtful] = 0
        values: Array = _product(slots, self._weights) + self._bias
        for slot, table in self._tables:
            values += table.take(slots[slot].astype(np.intp), 0)
        for weights, bias in self._later:
            values = (self._activation(values) if self._activation else values) @ weights + bias
        terms = _product(np.abs(slots, out=slots), self._gains[:, None])[:, 0]
        if np.count_nonzero(large := terms > self._most - self._looked_up_terms):
            if self._relative:
                large &= terms + self._looked_up_terms > self._most * np.abs(values).min(axis=1)
            doubtful |= large
        return values


def _product(slots: Array, weights: Array) -> Array:
    """For a few scores of many rows, the threads that BLAS would start cost more than the sums."""
    if slots.shape[1] > _FEW_ROWS and weights.shape[1] <= _FEW_SCORES:
        return np.asarray(np.einsum("fr,fs->sr", slots, weights).T)
    return np.asarray(slots.T @ weights)


def gains_of(layers: Layers) -> Array:
    """The most that a change of 1 in each feature moves the scores."""
    gains = np.ones(layers.weights[-1].shape[1])
    for weights in reversed(layers.weights):
        gains = np.abs(weights) @ gains
    return gains
