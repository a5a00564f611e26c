"""Whether two answers are the same apart from float rounding."""

from dataclasses import dataclass, replace

import numpy as np

from rowcall.tensors.signature import Array, Tensors


@dataclass(frozen=True)
class Tolerance:
    """How far a float of each width may move, as a share of the largest value of its output."""

    half: float
    single: float
    double: float
    by_row: bool = False  # judge each row on its own scale, so that a huge row hides no change in a small one
    verb: str = "differs"  # for messages

    def of(self, itemsize: int) -> float:
        return {2: self.half, 4: self.single}.get(itemsize, self.double)

    def no_finer_than(self, itemsize: int) -> "Tolerance":
        """For a computation that passes through floats of this width, whatever its outputs' type."""
        least = self.of(itemsize)
        return replace(self, single=max(least, self.single), double=max(least, self.double))


# Kernels sum in another order at another batch size. These bounds lie well above that noise, and well below
# what batch statistics or quantisation do.
OTHER_BATCH = Tolerance(1e-2, 1e-4, 1e-5, by_row=True, verb="moved")
# A cut changes which nodes the runtime fuses, and so how it rounds.
OTHER_FUSION = Tolerance(1e-2, 1e-4, 1e-9)
# The same estimator, given the same values in another container.
OTHER_CONTAINER = Tolerance(1e-2, 1e-4, 1e-6)


def difference(expected: Array, got: Array, tolerance: Tolerance) -> str | None:
    """How `got` differs by more than the tolerance, in words. NaN equals NaN."""
    if expected.shape != got.shape:
        return "has another shape"
    if expected.dtype.kind != "f" or got.dtype.kind != "f" or not expected.size:
        return None if np.array_equal(expected, got) else "differs"
    finite = np.isfinite(expected) & np.isfinite(got)
    if not np.array_equal(expected[~finite], got[~finite], equal_nan=True):
        return "differs where it is not finite"
    rows = len(expected) if tolerance.by_row and expected.ndim else 1
    a, b = (np.where(finite, array, 0).astype(np.float64).reshape(rows, -1) for array in (expected, got))
    scale, gap = np.abs(a).max(axis=1), np.abs(a - b).max(axis=1)
    # The median is a floor for a row whose output is small only because its terms cancel.
    scale = np.maximum(scale, np.sort(scale)[(rows - 1) // 2])
    if (gap > tolerance.of(min(expected.itemsize, got.itemsize)) * scale).any():
        return f"{tolerance.verb} by {gap.max():.3g}"
    return None


def first_difference(expected: Tensors, got: Tensors, tolerance: Tolerance) -> str | None:
    """The first output that differs, and how."""
    for name, array in expected.items():
        if how := difference(array, got[name], tolerance):
            return f"output {name!r} {how}"
    return None
