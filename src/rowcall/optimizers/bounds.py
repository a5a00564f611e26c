"""How far a candidate's answers are from the original's, and whether that is within the bounds."""

import re
from dataclasses import dataclass

import numpy as np

from rowcall.checks.closeness import IDENTICAL, NOT_FINITE, OTHER_RUNTIME, compare, first_difference
from rowcall.models.model import Model
from rowcall.models.optimization_record import Difference
from rowcall.tensors import Array, Tensors, TensorSpec

MIN_COSINE = 0.999
MIN_AGREEMENT = 0.995
SHARE_OF_RANGE = 0.01  # the default `max_difference`, as a share of the range of a column's values
_EMBEDDING = re.compile("embed|hidden|pooler", re.IGNORECASE)
_SCORES = re.compile("logit|score|prob", re.IGNORECASE)


@dataclass(frozen=True)
class Bounds:
    """What the user asked of `fast`. None is the default."""

    min_cosine: float | None = None
    min_agreement: float | None = None
    max_difference: float | None = None


class Agreement:
    """Gathers batches of both models' outputs. Without `bounds`, only float rounding is allowed."""

    def __init__(self, model: Model, bounds: Bounds | None) -> None:
        self._bounds = bounds
        self._problem: str | None = None
        vectors = [spec for spec in model.signature.outputs if spec.dtype.kind == "f" and _width(spec) > 1]
        classes = 0 if model.classes is None else len(model.classes)
        embeddings = [spec for spec in vectors if _EMBEDDING.search(spec.name)]
        rest = [spec for spec in vectors if spec not in embeddings]
        scores = [spec for spec in rest if _SCORES.search(spec.name) or _width(spec) == classes]
        # A name such as "output" does not say what it holds. The bound that the user gave does.
        if bounds and not embeddings and not scores:
            embeddings = rest if bounds.min_cosine is not None else []
            scores = rest if bounds.min_agreement is not None else []
        self._outputs = [_Output(s, s in embeddings, s in scores) for s in model.signature.outputs]

    def add(self, expected: Tensors, got: Tensors) -> None:
        for output in self._outputs:
            problem = output.add(expected[output.spec.name], got[output.spec.name])
            self._problem = self._problem or problem
        if self._bounds is None and (change := first_difference(expected, got, OTHER_RUNTIME)):
            self._problem = self._problem or f"{change}, which is more than float rounding"

    def differences(self) -> tuple[Difference, ...]:
        return tuple(output.difference() for output in self._outputs if output.count)

    def problem(self) -> str | None:
        if self._problem or self._bounds is None:
            return self._problem
        return next(filter(None, (output.beyond(self._bounds) for output in self._outputs)), None)


class _Output:
    def __init__(self, spec: TensorSpec, is_embedding: bool, is_scores: bool) -> None:
        self.spec, self.count = spec, 0
        self._is_float, self._is_embedding = spec.dtype.kind == "f", is_embedding
        self._has_labels = is_scores or not self._is_float
        self._agreeing, self._cosine = 0, 1.0
        self._gaps = np.zeros(_width(spec))  # by column, like the next two
        self._low, self._high = np.full(_width(spec), np.inf), np.full(_width(spec), -np.inf)

    def add(self, expected: Array, got: Array) -> str | None:
        """Returns a difference that no bound allows."""
        if expected.shape != got.shape:
            return f"output {self.spec.name!r} has another shape"
        if not expected.size:
            return None
        gaps = compare(expected, got, IDENTICAL)
        if not self._is_float:
            self.count += len(expected)
            self._agreeing += int(gaps.close_rows.sum())
            return None
        if np.isinf(gaps.sizes).any():
            return f"output {self.spec.name!r} {NOT_FINITE}"
        shape = -1, len(self._gaps)
        a, b = (np.where(np.isfinite(x), x, 0).astype(np.float64).reshape(shape) for x in (expected, got))
        self.count += len(a)
        self._agreeing += int((a.argmax(axis=1) == b.argmax(axis=1)).sum())
        self._gaps = np.maximum(self._gaps, gaps.sizes.reshape(shape).max(axis=0))
        self._low, self._high = np.minimum(self._low, a.min(axis=0)), np.maximum(self._high, a.max(axis=0))
        lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
        cosines = np.divide((a * b).sum(axis=1), lengths, out=1.0 * (a == b).all(axis=1), where=lengths > 0)
        self._cosine = min(self._cosine, float(cosines.min()))
        return None

    def difference(self) -> Difference:
        return Difference(
            self.spec.name,
            cosine=self._cosine if self._is_embedding else None,
            agreement=self._agreeing / self.count if self._has_labels else None,
            largest=float(self._gaps.max()) if self._is_float else None,
        )

    def beyond(self, bounds: Bounds) -> str | None:
        if not self.count:
            return None
        name, found = f"output {self.spec.name!r}", self.difference()
        least = MIN_COSINE if bounds.min_cosine is None else bounds.min_cosine
        if found.cosine is not None and found.cosine < least:
            return f"{name} has a cosine of {found.cosine:.7g}, and min_cosine is {least}"
        least = MIN_AGREEMENT if bounds.min_agreement is None else bounds.min_agreement
        if found.agreement is not None and found.agreement < least:
            return f"{name} keeps {self._agreeing:,} of {self.count:,} labels, and min_agreement is {least}"
        if found.largest is None:
            return None
        if bounds.max_difference is not None:
            if found.largest > bounds.max_difference:
                return f"{name} differs by {found.largest:.3g}, and max_difference is {bounds.max_difference}"
        elif not self._is_embedding and not self._has_labels:
            limits = SHARE_OF_RANGE * (self._high - self._low)
            if (over := self._gaps > limits).any():
                return (
                    f"{name} differs by {self._gaps[over].max():.3g}, which is over {SHARE_OF_RANGE:.0%} of "
                    "its range, and no max_difference allows that"
                )
        return None


def _width(spec: TensorSpec) -> int:
    """The length of the output's last axis, or 1 if that is free or counts rows."""
    return (spec.shape[-1] or 1) if spec.shape and len(spec.shape) > 1 else 1
