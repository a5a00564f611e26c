"""A row of scores as its k best classes."""

from collections.abc import Sequence

import numpy as np

from rowcall.errors import InvalidInput, ModelError
from rowcall.metrics.labels import abridged, unboxed
from rowcall.metrics.task import width_of
from rowcall.tensors import Tensors, TensorSpec


class TopK:
    """Replaces the scores with `top_class` and `top_score`, best first. Ties keep the model's order."""

    def __init__(
        self, k: int, specs: Sequence[TensorSpec], classes: Sequence[object] | None, output: str | None
    ) -> None:
        if not isinstance(k, int | np.integer) or k < 1:
            raise InvalidInput(f"--top-k: expected a whole number from 1 up, got {k!r}")
        found = [spec for spec in specs if output in (None, spec.name) and _may_score(spec)]
        if len(found) != 1:
            raise InvalidInput(
                f"--top-k: expected one output with a score for each class, got {'; '.join(map(str, specs))}"
                + ". Choose one with --output NAME" * bool(found or output)
            )
        self._k, self._scores = k, found[0]
        self._classes = None if classes is None else np.array([unboxed(name) for name in classes])
        width = width_of(self._scores) or (0 if classes is None else len(classes))
        if classes is not None and width != len(classes):
            raise InvalidInput(
                f"--top-k: the output {self._scores} scores {width} classes, but {len(classes)} are named "
                f"({abridged(list(classes))}); see --classes and --output"
            )
        shape = (None, min(k, width) or None)
        others = [spec for spec in specs if spec is not self._scores]
        prefix = "top"
        while any(spec.name in (f"{prefix}_class", f"{prefix}_score") for spec in others):
            prefix = f"predicted_{prefix}"
        self._names = f"{prefix}_class", f"{prefix}_score"
        #: The outputs that `apply` gives.
        self.outputs = [
            *others,
            TensorSpec(self._names[0], np.int64 if self._classes is None else self._classes.dtype, shape),
            TensorSpec(self._names[1], self._scores.dtype, shape),
        ]

    def apply(self, outputs: Tensors) -> Tensors:
        scores = outputs[self._scores.name]
        scores = scores.reshape(len(scores), -1)
        if self._classes is not None and scores.shape[1] != len(self._classes):
            raise ModelError(
                f"output {self._scores.name!r}: expected {len(self._classes)} scores, got {scores.shape[1]}"
            )
        best = np.argsort(-scores, axis=1, kind="stable")[:, : self._k]
        ranked = best if self._classes is None else self._classes[best], np.take_along_axis(scores, best, 1)
        return outputs | dict(zip(self._names, ranked, strict=True))


def _may_score(spec: TensorSpec) -> bool:
    return spec.dtype.kind == "f" and (spec.shape is None or sum(n != 1 for n in spec.shape[1:]) == 1)
