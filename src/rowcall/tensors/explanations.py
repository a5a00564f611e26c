"""The outputs of the method `explain` as callers get them: by column, and as reasons."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rowcall.errors import InvalidInput, Option
from rowcall.tensors.categorical import Categorical
from rowcall.tensors.json_values import object_array
from rowcall.tensors.signature import Signature
from rowcall.tensors.spec import Array, Tensors, TensorSpec, json_spec
from rowcall.tensors.top_k import best_columns

BASE, CONTRIBUTIONS, REASONS, SCALE = "base_value", "contributions", "reasons", "scale"


def asks_why(explain: object, reasons: object) -> bool:
    """Checks the two options."""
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
    """The name of the one that best tells a classifier's answer, or ""."""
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


class Explanations:
    """`signature` has the model's own outputs, and `classes` are what its label calls them.

    `positive` is the place of the class to explain, of two. `names` replace those of the input columns, and
    `booleans` are those of them that came as booleans.
    """

    def __init__(
        self,
        signature: Signature,
        classes: Sequence[Any] | None,
        scale: str,
        positive: int = 1,
        names: Sequence[str] | None = None,
        booleans: Collection[str] = (),
    ) -> None:
        self.signature, self._classes, self._positive = signature, classes, positive
        self.names, self.scale = list(names or column_names(signature.inputs)), scale
        self._columns = [f"contribution_{name}" for name in self.names]
        self._booleans = {n for n, spec in enumerate(signature.inputs) if spec.column.kind == "boolean"}
        self._booleans |= {n for n, name in enumerate(self.names) if name in booleans}
        self._are_numbers = all(spec.dtype.kind == "f" for spec in signature.inputs) and not self._booleans
        self._answer = answer_output(signature.outputs)

    def specs(self, explain: bool, reasons: int | None, *, typed: bool) -> list[TensorSpec]:
        """Of what `as_columns` adds."""
        sample = [[{"column": "", "value": 0.5 if self._are_numbers else "", "contribution": 0.5}]]
        specs = [TensorSpec(name, float, (None,)) for name in (BASE, *self._columns)] if explain else []
        listed = json_spec(REASONS, sample)
        return specs + [listed.with_column(replace(listed.column, fits_sample=typed))] * bool(reasons)

    def as_columns(
        self, inputs: Tensors, outputs: Tensors, explain: bool, reasons: int | None, *, typed: bool = False
    ) -> Tensors:
        """`typed` is for a column that has one type: the reasons' values are text, unless all are numbers."""
        own, base, contributions = self.split(outputs)
        if explain:
            own |= {BASE: base, **dict(zip(self._columns, contributions.T.copy(), strict=True))}
        if reasons:
            own[REASONS] = self.reasons(inputs, outputs, reasons, typed and not self._are_numbers)
        return own

    def as_records(
        self, inputs: Tensors, outputs: Tensors, explain: bool, reasons: int | None
    ) -> tuple[Tensors, Tensors]:
        """The other outputs, and the fields that are added to them."""
        own, base, contributions = self.split(outputs)
        why = {}
        if explain:
            keyed = object_array([dict(zip(self.names, row, strict=True)) for row in contributions.tolist()])
            why = {BASE: base, CONTRIBUTIONS: keyed, SCALE: np.full(len(base), self.scale, object)}
        return own, why | ({REASONS: self.reasons(inputs, outputs, reasons)} if reasons else {})

    def split(self, outputs: Tensors) -> tuple[Tensors, Array, Array]:
        """The other outputs, the base values and the contributions."""
        own = dict(outputs)
        base, contributions = own.pop(BASE), own.pop(CONTRIBUTIONS)
        if self._positive:
            return own, base, contributions
        return own, (self.scale == "probability") - base, 0 - contributions

    def reasons(self, inputs: Tensors, outputs: Tensors, most: int, as_text: bool = False) -> Array:
        """A column that pushes away from the answer, or not at all, is no reason for it."""
        push, specs, names = outputs[CONTRIBUTIONS], self.signature.inputs, self.names
        if not self._classes:
            push = np.abs(push)
        elif len(self._classes) == 2 and len(push):
            push = np.where(answers_in(outputs, self._answer, self._classes)[:, None], push, -push)
        best = best_columns(push, most)
        places = np.arange(len(best))[:, None], best
        counts, sizes = (push[places] > 0).sum(axis=1).tolist(), self.split(outputs)[2][places].tolist()
        cells: Any = [np.asarray(inputs[spec.name]) for spec in specs]
        cells = cells[0].T if cells[0].ndim > 1 else cells

        def sent(row: int, column: int) -> object:
            """The check of the inputs has made floats of integers and booleans, and NaN of a gap."""
            if type(value := cells[column].item(row)) is float:
                if value != value:
                    return None
                if value.is_integer() and abs(value) < 2**53:
                    value = bool(value) if column in self._booleans and value in (0, 1) else int(value)
            return str(value) if as_text and value is not None else value

        return object_array(
            [
                [
                    {"column": names[column], "value": sent(row, column), "contribution": size}
                    for column, size in zip(columns[:count], own, strict=False)
                ]
                for row, (columns, count, own) in enumerate(zip(best.tolist(), counts, sizes, strict=True))
            ]
        )
