"""Whether two answers are the same apart from float rounding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rowcall.models.traits import Traits
from rowcall.tensors.json_values import split_floats
from rowcall.tensors.signature import Array, Tensors

_COLUMN_SLACK = 10  # a tiny probability is rounded more coarsely, for its size, than the largest one


@dataclass(frozen=True)
class Tolerance:
    """How far a float of each width may move, as a share of the largest value of its output."""

    half: float
    single: float
    double: float
    by_row: bool = False  # judge each row and each column on its own scale, so that a huge one hides nothing
    verb: str = "differs"  # for messages
    floats_only: bool = False  # rounding is so coarse that it decides many labels

    def of(self, itemsize: int) -> float:
        return {2: self.half, 4: self.single}.get(itemsize, self.double)

    def no_finer_than(self, itemsize: int) -> "Tolerance":
        """For a computation that passes through floats of this width, whatever its outputs' type."""
        least = self.of(itemsize)
        return replace(self, single=max(least, self.single), double=max(least, self.double))


# Kernels sum in another order at another batch size. These bounds lie well above that noise, and well below
# what batch statistics or quantisation do.
OTHER_BATCH = Tolerance(1e-2, 1e-4, 1e-5, by_row=True, verb="moved")
# The most that another batch size can do where large terms cancel.
CANCELLATION = Tolerance(1e-1, 1e-2, 1e-3, by_row=True)
# The same request again, perhaps on another machine.
SAME_BATCH = Tolerance(1e-2, 1e-4, 1e-10)
IDENTICAL = Tolerance(0, 0, 0)
# A cut changes which nodes the runtime fuses, and so how it rounds.
OTHER_FUSION = Tolerance(1e-2, 1e-4, 1e-9)
# The same network in another runtime.
OTHER_RUNTIME = Tolerance(1e-2, 1e-4, 1e-9, by_row=True)
# Another batch size, for a network that computes in 16 bits. Each layer rounds to two or three digits.
LOW_PRECISION = Tolerance(1e-1, 1e-1, 1e-1, by_row=True, verb="moved", floats_only=True)
# The same estimator, given the same values in another container.
OTHER_CONTAINER = Tolerance(1e-2, 1e-4, 1e-6)


def batch_tolerance(traits: Traits) -> Tolerance:
    """How far rounding may move a row's answer from this model in another batch."""
    return LOW_PRECISION if traits.low_precision else OTHER_BATCH


def difference(expected: Array, got: Array, tolerance: Tolerance) -> str | None:
    """How `got` differs by more than the tolerance, in words. NaN equals NaN."""
    if expected.shape != got.shape:
        return "has another shape"
    if not _differing(expected, got, tolerance).any():
        return None
    if expected.dtype.kind != "f" or got.dtype.kind != "f":
        return "differs"
    finite = np.isfinite(expected) & np.isfinite(got)
    if not np.array_equal(expected[~finite], got[~finite], equal_nan=True):
        return "differs where it is not finite"
    return f"{tolerance.verb} by {np.abs(expected[finite].astype(np.float64) - got[finite]).max():.3g}"


def largest_share(expected: Tensors, got: Tensors) -> float:
    """The largest gap between two floats, as a share of their output's largest value."""
    shares = [0.0]
    for name, array in expected.items():
        if array.shape == got[name].shape and not np.array_equal(array, got[name]):
            for pair in floats_of([array, got[name]]):
                a, b = (np.nan_to_num(each.astype(float), nan=0, posinf=0, neginf=0) for each in pair)
                shares.append(np.abs(a - b).max() / max(np.abs(a).max(), np.finfo(float).eps))
    return max(shares)


def floats_of(arrays: Sequence[Array]) -> list[Sequence[Array]]:
    """For answers of one shape: the floats to compare. JSON values have a set for each of their fields."""
    if arrays[0].dtype.hasobject:
        return _by_field(arrays)[1]
    return [arrays] if arrays[0].dtype.kind == "f" else []


def _by_field(arrays: Sequence[Array]) -> tuple[Array, list[Sequence[Array]]]:
    """Which values differ in more than their floats. For the others, each field's floats, a row a value."""
    values = list(zip(*(map(split_floats, array.flat) for array in arrays), strict=True))
    unlike = np.array([any(outline != value[0][0] for outline, _ in value) for value in values], bool)
    widths: dict[object, int] = {}
    for row in np.flatnonzero(~unlike):
        for path, floats in values[row][0][1].items():
            widths[path] = max(widths.get(path, 0), len(floats))
    fields = {path: np.zeros((len(arrays), len(values), width)) for path, width in widths.items()}
    for row in np.flatnonzero(~unlike):
        for side, (_, by_path) in enumerate(values[row]):
            for path, floats in by_path.items():
                fields[path][side, row, : len(floats)] = floats
    # Python holds every float in 64 bits. Those that fit in 32 were computed in 32, and round as such.
    with np.errstate(over="ignore"):
        pairs = [(field, field.astype(np.float32)) for field in fields.values()]
    return unlike, [list(narrow if np.array_equal(wide, narrow) else wide) for wide, narrow in pairs]


def differing_rows(expected: Tensors, got: Tensors, tolerance: Tolerance) -> Array:
    """For outputs of the same shapes, and a tolerance `by_row`: whether each row differs in any of them."""
    differing = [_differing(array, got[name], tolerance).any(axis=1) for name, array in expected.items()]
    return np.asarray(np.any(differing, axis=0))


def first_difference(expected: Tensors, got: Tensors, tolerance: Tolerance) -> str | None:
    """The first output that differs, and how."""
    for name, array in expected.items():
        if how := difference(array, got[name], tolerance):
            return f"output {name!r} {how}"
    return None


def _differing(expected: Array, got: Array, tolerance: Tolerance) -> Array:
    """Which elements differ, as a matrix with a row for each row that is judged by itself."""
    rows = len(expected) if tolerance.by_row and expected.ndim else 1
    a, b = (array.reshape(rows, array.size // max(rows, 1)) for array in (expected, got))
    unequal = np.asarray(a != b)
    if a.dtype.hasobject and b.dtype.hasobject and unequal.any():
        unlike, fields = _by_field([a, b])
        moved = [_differing(x, y, tolerance).reshape(a.size, -1).any(axis=1) for x, y in fields]
        unequal &= np.any([unlike & (not tolerance.floats_only), *moved], axis=0).reshape(a.shape)
        return unequal
    if a.dtype.kind != "f" or b.dtype.kind != "f" or not unequal.any():
        return np.zeros_like(unequal) if tolerance.floats_only else unequal
    finite = np.isfinite(a) & np.isfinite(b)
    beyond: Array = unequal & ~finite & ~(np.isnan(a) & np.isnan(b))
    limit = tolerance.of(min(a.itemsize, b.itemsize))
    a, b = (np.where(finite, array, 0).astype(np.float64) for array in (a, b))
    size, gap = np.abs(a), np.abs(a - b)
    scale = size.max(axis=1, keepdims=True)
    # The median is a floor for a row whose output is small only because its terms cancel.
    usual = np.sort(scale[scale > 0])
    scale = np.maximum(scale, usual[(len(usual) - 1) // 2] if len(usual) else 0)
    beyond |= gap > limit * scale
    if tolerance.by_row and len(usual):
        # A column may be small for the same reason. Its gaps are then like those of the other columns.
        in_column, share = gap > _COLUMN_SLACK * limit * size.max(axis=0), gap / scale
        rounding = share[~in_column & ~beyond].max(initial=0)
        beyond |= in_column & (share > max(16 * rounding, 1e-15))
    return beyond
