"""The one comparer of answers, and the tolerances that it is given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from rowcall.models.traits import Traits
from rowcall.tensors.json_values import split_floats
from rowcall.tensors.spec import Array, Tensors

NOT_FINITE = "differs where it is not finite"
_TINY = np.finfo(float).eps
_COLUMN_SLACK = 10  # a tiny probability is rounded more coarsely, for its size, than the largest one


@dataclass(frozen=True)
class Tolerance:
    """How far a float of each width may move, as a share of its `scale`."""

    half: float
    single: float
    double: float
    scale: Literal["output", "row", "value"] = "output"
    """The largest value of the output; that of each row and each column, so that a huge one hides nothing;
    or each value itself, but at least 1."""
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
OTHER_BATCH = Tolerance(1e-2, 1e-4, 1e-5, scale="row", verb="moved")
# The most that another batch size can do where large terms cancel.
CANCELLATION = Tolerance(1e-1, 1e-2, 1e-3, scale="row")
# The same request again, perhaps on another machine.
SAME_BATCH = Tolerance(1e-2, 1e-4, 1e-10)
IDENTICAL = Tolerance(0, 0, 0)
# A cut changes which nodes the runtime fuses, and so how it rounds.
OTHER_FUSION = Tolerance(1e-2, 1e-4, 1e-9)
# The same network in another runtime.
OTHER_RUNTIME = Tolerance(1e-2, 1e-4, 1e-9, scale="row")
# Another batch size, for a network that computes in 16 bits. Each layer rounds to two or three digits.
LOW_PRECISION = Tolerance(1e-1, 1e-1, 1e-1, scale="row", verb="moved", floats_only=True)
# The same estimator, given the same values in another container.
OTHER_CONTAINER = Tolerance(1e-2, 1e-4, 1e-6)
# A tabular model's kernel, which computes as its library does.
KERNEL = Tolerance(0, 1e-6, 1e-9, scale="value")


class Gaps(NamedTuple):
    """How two outputs differ, value by value, as matrices with a row for each of their rows."""

    sizes: Array  # absolute differences, infinite where a text, a label or a NaN differs
    beyond: Array  # whether each is more than the tolerance

    @property
    def close_rows(self) -> Array:
        return np.asarray(~self.beyond.any(axis=1))

    @property
    def largest(self) -> Array:
        """For each row."""
        return np.asarray(self.sizes.max(axis=1, initial=0))


def users_tolerance(share: float) -> Tolerance:
    """The option `tolerance` of `compare` and of a shadow."""
    return Tolerance(share, share, share, scale="value")


def batch_tolerance(traits: Traits) -> Tolerance:
    """How far rounding may move a row's answer from this model in another batch."""
    return LOW_PRECISION if traits.low_precision else OTHER_BATCH


def compare(expected: Array, got: Array, tolerance: Tolerance) -> Gaps:
    """For two arrays of one shape. NaN equals NaN."""
    rows = len(expected) if expected.ndim else 1
    a, b = (array.reshape(rows, array.size // max(rows, 1)) for array in (expected, got))
    unequal = np.asarray(a != b)
    if not unequal.any():
        return Gaps(np.zeros(a.shape), unequal)
    kinds = {a.dtype.kind, b.dtype.kind}
    if kinds == {"O"} and not all(isinstance(value, str | bytes) for value in a[unequal]):
        return _compare_json(a, b, unequal, tolerance)
    if kinds == {"f"} or (tolerance.scale == "value" and kinds <= set("biuf")):
        return _compare_numbers(a, b, tolerance)
    return Gaps(np.where(unequal, np.inf, 0), unequal & (not tolerance.floats_only))


def difference(expected: Array, got: Array, tolerance: Tolerance) -> str | None:
    """How `got` differs by more than the tolerance, in words."""
    if expected.shape != got.shape:
        return "has another shape"
    gaps = compare(expected, got, tolerance)
    if not gaps.beyond.any():
        return None
    if expected.dtype.kind != "f" or got.dtype.kind != "f":
        return "differs"
    return NOT_FINITE if np.isinf(gaps.sizes).any() else f"{tolerance.verb} by {gaps.sizes.max():.3g}"


def first_difference(expected: Tensors, got: Tensors, tolerance: Tolerance) -> str | None:
    """The first output that differs, and how."""
    for name, array in expected.items():
        if how := difference(array, got[name], tolerance):
            return f"output {name!r} {how}"
    return None


def differing_rows(expected: Tensors, got: Tensors, tolerance: Tolerance) -> Array:
    """For outputs of the same shapes: whether each row differs in any of them."""
    close = [compare(array, got[name], tolerance).close_rows for name, array in expected.items()]
    return np.asarray(~np.all(close, axis=0))


def largest_share(expected: Tensors, got: Tensors) -> float:
    """The largest gap between two finite floats, as a share of their output's largest value."""
    shares = [0.0]
    for name, array in expected.items():
        if array.shape == got[name].shape and not np.array_equal(array, got[name]):
            for a, b in floats_of([array, got[name]]):
                gaps, sizes = _gaps_and_sizes(a, b)
                shares.append(gaps.max(initial=0, where=gaps < np.inf) / sizes.max(initial=_TINY))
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


def _compare_json(a: Array, b: Array, unequal: Array, tolerance: Tolerance) -> Gaps:
    unlike, fields = _by_field([a, b])
    sizes, beyond = np.where(unlike, np.inf, 0), unlike & (not tolerance.floats_only)
    for gaps in (compare(x, y, tolerance) for x, y in fields):
        sizes, beyond = np.maximum(sizes, gaps.largest), beyond | ~gaps.close_rows
    return Gaps(np.where(unequal, sizes.reshape(a.shape), 0), unequal & beyond.reshape(a.shape))


def _compare_numbers(a: Array, b: Array, tolerance: Tolerance) -> Gaps:
    (gap, size), limit = _gaps_and_sizes(a, b), tolerance.of(min(a.itemsize, b.itemsize))
    if tolerance.scale != "row":
        return Gaps(gap, gap > limit * (np.maximum(size, 1) if tolerance.scale == "value" else size.max()))
    scale = size.max(axis=1, keepdims=True)
    if not len(usual := np.sort(scale[scale > 0])):
        return Gaps(gap, gap > 0)
    # The median is a floor for a row whose output is small only because its terms cancel.
    scale = np.maximum(scale, usual[(len(usual) - 1) // 2])
    beyond = gap > limit * scale
    # A column may be small for the same reason. Its gaps are then like those of the other columns.
    in_column, share = gap > _COLUMN_SLACK * limit * size.max(axis=0), gap / scale
    rounding = share[~in_column & ~beyond].max(initial=0)
    return Gaps(gap, beyond | (in_column & (share > max(16 * rounding, 1e-15))))


def _gaps_and_sizes(a: Array, b: Array) -> tuple[Array, Array]:
    """The absolute differences of numbers, and the sizes of `a` that they are relative to."""
    if a.dtype.kind in "iu" and a.dtype == b.dtype:
        # Doubles cannot tell large identifiers apart, and a tolerance must not grow with them.
        gaps = np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
        return gaps.astype(np.float64), np.zeros(())
    a, b = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.abs(a - b)
    if (finite := np.isfinite(gaps)).all():
        return gaps, np.abs(a)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(finite, gaps, np.where(same, 0, np.inf)), np.where(finite, np.abs(a), 0)
