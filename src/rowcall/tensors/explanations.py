"""The outputs of the method `explain` as callers get them: by column, and as reasons."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rowcall.errors import InvalidInput, Option
from rowcall.tensors.categorical import Categorical, plain
from rowcall.tensors.json_values import object_array
from rowcall.tensors.signature import Signature
from rowcall.tensors.signature import column_names as frame_columns
from rowcall.tensors.spec import Array, Tensors, TensorSpec
from rowcall.tensors.top_k import best_columns

BASE, CONTRIBUTIONS, REASONS, SCALE = "base_value", "contributions", "reasons", "scale"
_BOOLEANS = {bool, np.bool_}


def asks_why(explain: object, reasons: object) -> bool:
    """Whether either option asks for an explanation. A bad value of either is refused."""
    if not isinstance(explain, bool | np.bool_):
        raise InvalidInput(Option("explain"), f": expected True or False, got {explain!r}")
    if reasons is not None and (
        type(reasons) is bool or not isinstance(reasons, int | np.integer) or reasons < 1
    ):
        raise InvalidInput(Option("reasons"), f": expected a whole number from 1 up, got {reasons!r}")
    return bool(explain or reasons)


def column_names(inputs: Sequence[TensorSpec]) -> list[str]:
    """A matrix has a name for each of its columns."""
    return [
        f"{spec.name}_{place}" if spec.shape and spec.shape[1:] else spec.name
        for spec in inputs
        for place in range((*(spec.shape or ())[1:], 1)[0] or 1)
    ]


def unexplained(signature: Signature) -> Signature:
    """The signature of the method `explain`, without the two outputs that it adds."""
    return Signature(signature.inputs, signature.outputs[:-2])


def answer_output(specs: Sequence[TensorSpec]) -> str:
    """The name of the output that best tells a classifier's answer, or ""."""
    names = {spec.name for spec in specs}
    return next((name for name in ("label", "probabilities", "scores") if name in names), "")


def answers_in(outputs: Tensors, name: str, classes: Sequence[Any]) -> Array:
    """The place of each row's class."""
    labels: Any = outputs[name]
    if name != "label":
        scores = labels[:, None] if labels.ndim == 1 else labels
        return np.asarray(scores.argmax(axis=1) if scores.shape[1] > 1 else scores[:, 0] > 0, int)
    place_of = {label: place for place, label in enumerate(classes)}.__getitem__
    if type(labels) is Categorical:
        return np.array([*map(place_of, labels.dictionary.tolist())]).take(labels.codes)
    return np.fromiter(map(place_of, labels.ravel().tolist()), int, len(labels))


def boolean_fields(sent: Any) -> set[str]:
    """The fields of records, or the columns, that came as booleans. Checked inputs hold them as numbers."""
    if isinstance(sent, list | tuple):
        fields = (field for record in sent if isinstance(record, Mapping) for field in record.items())
        return {name for name, value in fields if type(value) in _BOOLEANS}
    names = sent if isinstance(sent, Mapping) else frame_columns(sent) or ()
    return {name for name in names if _has_boolean(sent[name])}


def _has_boolean(cells: Any) -> bool:
    if not isinstance(cells, list | tuple) and not (cells := np.ravel(cells)).dtype.hasobject:
        return bool(cells.dtype == bool)
    return not _BOOLEANS.isdisjoint(map(type, cells))


class Explanations:
    """`signature` has the model's own outputs, and `classes` are what its label calls them.

    `positive` is the place of the class to explain, of two. `names` replace those of the input columns.
    The methods take the names of the columns that came as `booleans`.
    """

    def __init__(
        self,
        signature: Signature,
        classes: Sequence[Any] | None,
        scale: str,
        positive: int = 1,
        names: Sequence[str] | None = None,
    ) -> None:
        self.signature, self._classes, self._positive = signature, classes, positive
        self.names, self.scale = list(names or column_names(signature.inputs)), scale
        #: The outputs that `explain` adds to a table.
        self.added = [BASE, *(f"contribution_{name}" for name in self.names)]
        self._answer = answer_output(signature.outputs)

    def as_columns(
        self, inputs: Tensors, outputs: Tensors, explain: bool, reasons: int | None, booleans: Collection[str]
    ) -> Tensors:
        own, base, contributions = self.split(outputs)
        if explain:
            own.update(zip(self.added, (base, *contributions.T.copy()), strict=True))
        if reasons:
            own[REASONS] = self.reasons(inputs, outputs, reasons, booleans)
        return own

    def as_records(
        self, inputs: Tensors, outputs: Tensors, explain: bool, reasons: int | None, booleans: Collection[str]
    ) -> tuple[Tensors, Tensors]:
        """The other outputs, and the fields that are added to them."""
        own, base, contributions = self.split(outputs)
        why = {}
        if explain:
            keyed = object_array([dict(zip(self.names, row, strict=True)) for row in contributions.tolist()])
            why = {BASE: base, CONTRIBUTIONS: keyed, SCALE: np.full(len(base), self.scale, object)}
        return own, why | ({REASONS: self.reasons(inputs, outputs, reasons, booleans)} if reasons else {})

    def split(self, outputs: Tensors) -> tuple[Tensors, Array, Array]:
        """The other outputs, the base values and the contributions."""
        own = dict(outputs)
        base, contributions = own.pop(BASE), own.pop(CONTRIBUTIONS)
        if self._positive:
            return own, base, contributions
        return own, (self.scale == "probability") - base, 0 - contributions

    def ranked(self, outputs: Tensors, most: int) -> tuple[Array, Array, Array]:
        """The row, the column and the contribution of each reason, row after row.

        A column that pushes away from the answer, or not at all, is no reason for it.
        """
        push = outputs[CONTRIBUTIONS]
        if not self._classes:
            push = np.abs(push)
        elif len(self._classes) == 2 and len(push):
            push = np.where(answers_in(outputs, self._answer, self._classes)[:, None], push, -push)
        best = best_columns(push, most)
        rows, ranks = (push[np.arange(len(best))[:, None], best] > 0).nonzero()
        columns = best[rows, ranks]
        return rows, columns, self.split(outputs)[2][rows, columns]

    def cells(self, inputs: Tensors) -> Any:
        """The values of each column."""
        cells = [inputs[spec.name] for spec in self.signature.inputs]
        return cells[0].T if cells[0].ndim > 1 else cells

    def reasons(self, inputs: Tensors, outputs: Tensors, most: int, booleans: Collection[str] = ()) -> Array:
        cells, lists = self.cells(plain(inputs)), object_array([[] for _ in outputs[BASE]])
        for row, column, size in zip(*(each.tolist() for each in self.ranked(outputs, most)), strict=True):
            name, value = self.names[column], cells[column].item(row)
            # The check of the inputs has made floats of integers and booleans, and NaN of a gap.
            if value != value:
                value = None
            elif type(value) is float and value.is_integer() and abs(value) < 2**53:
                value = bool(value) if name in booleans and value in (0, 1) else int(value)
            lists[row].append({"column": name, "value": value, "contribution": size})
        return lists
