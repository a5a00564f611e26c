"""A row of scores as its k best classes, for the jobs and for every protocol."""

from collections.abc import Sequence

import numpy as np

from rowcall.errors import InvalidInput, ModelError, Option
from rowcall.tensors.spec import Array, Tensors, TensorSpec


def best_columns(table: Array, k: int | None) -> Array:
    """The places of each row's `k` largest values, largest first. Ties keep their order, and NaN is last."""
    # Negating an integer may overflow.
    return np.argsort(-table if table.dtype.kind == "f" else ~table, axis=1, kind="stable")[:, :k]


def without_repeats(outputs: Sequence[TensorSpec]) -> list[TensorSpec]:
    return [spec for spec in outputs if all(spec.column.repeats != other.name for other in outputs)]


def score_outputs(outputs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """The outputs that may hold one score for each class."""
    floats = [spec for spec in without_repeats(outputs) if spec.dtype.kind == "f"]
    return [spec for spec in floats if spec.shape is None or sum(n != 1 for n in spec.shape[1:]) == 1]


def label_output(outputs: Sequence[TensorSpec]) -> TensorSpec | None:
    """The only output that may hold one class for each row."""
    single = [spec for spec in outputs if spec.shape is not None and all(n == 1 for n in spec.shape[1:])]
    found = [spec for spec in without_repeats(single) if spec.dtype.kind != "f"]
    return found[0] if len(found) == 1 else None


def gives_label(outputs: Sequence[TensorSpec], classes: Sequence[object] | None) -> bool:
    """Whether an output is a class. Beside NaN scores, that class means nothing."""
    label = label_output(outputs)
    return label is not None and (classes is not None or "label" in label.name.lower())


class TopK:
    """Gives `top_class` and `top_score`, best first, from the one output among `specs` that has scores.

    Without `classes`, a class is its column's number. `option` is how the caller spells top_k.
    """

    def __init__(
        self,
        k: int,
        specs: Sequence[TensorSpec],
        classes: Array | None = None,
        output: str | None = None,
        option: Option | str = "top_k",
    ) -> None:
        found = [spec for spec in score_outputs(specs) if output in (None, spec.name)]
        if len(found) != 1:
            got = f": expected one output with a score for each class, got {'; '.join(map(str, specs))}"
            can_choose = isinstance(option, Option) and (found or output)
            hint = (". Choose one with ", Option("output", "NAME")) if can_choose else ()
            raise InvalidInput(option, got, *hint)
        self.k, self.classes, (self.scores,) = k, classes, found
        self._option, self._label = option, label_output(specs)
        #: What the label output calls each column of the scores, if not its number.
        self.labels: Sequence[object] | None = None if classes is None else classes.tolist()
        prefix, taken = "top", {spec.name for spec in specs} - {self.scores.name}
        while taken & {f"{prefix}_class", f"{prefix}_score"}:  # a model's own outputs keep their names
            prefix = f"predicted_{prefix}"
        self.names = f"{prefix}_class", f"{prefix}_score"

    def table(self, outputs: Tensors) -> Array:
        scores = outputs[self.scores.name]
        return scores.reshape(len(scores), -1)

    def nan_rows(self, outputs: Tensors) -> Array:
        """The rows that have a NaN among their scores."""
        return np.asarray(np.isnan(self.table(outputs)).any(axis=1))

    def apply(self, outputs: Tensors) -> Tensors:
        scores, classes = self.table(outputs), self.classes
        if classes is not None and scores.shape[1] != len(classes):
            raise ModelError(
                f"output {self.scores.name!r}: expected {len(classes)} scores, got {scores.shape[1]}"
            )
        best = best_columns(scores, self.k)
        self._check_label(outputs, scores)
        ranked = best if classes is None else classes[best], np.take_along_axis(scores, best, 1)
        others = {name: array for name, array in outputs.items() if name != self.scores.name}
        return others | dict(zip(self.names, ranked, strict=True))

    def _check_label(self, outputs: Tensors, scores: Array) -> None:
        """Probabilities may differ from the label by a threshold. Other scores that do are no ranking."""
        if self._label is None or self._label.name not in outputs:
            return
        if self.labels is None and "label" not in self._label.name.lower():  # it may be a count or an id
            return
        rows = np.flatnonzero((scores.min(axis=1) < 0) | ~np.isclose(scores.sum(axis=1), 1, atol=0.01))
        if not len(rows):
            return
        names = range(scores.shape[1]) if self.labels is None else self.labels
        places = dict(zip(names, range(scores.shape[1]), strict=False))
        labels = np.asarray(outputs[self._label.name]).reshape(-1)[rows].tolist()
        own = np.array([places.get(label, -1) for label in labels], int)
        if ((own >= 0) & (scores[rows, own] < scores[rows].max(axis=1))).any():
            raise InvalidInput(
                self._option,
                f": the scores in {self.scores.name!r} contradict the model's own {self._label.name!r}, so "
                "they do not rank the classes. Leave the option out, or use a model that gives probabilities",
            )
