"""Path-dependent TreeSHAP for several rows abreast, in one walk down and up each tree.

A row's Shapley values are integrals of polynomials over t in [0, 1]. Gauss-Legendre quadrature gives them
exactly, with half as many points as a path has features. At each point, a split sends this part of its weight
to its left child, and the rest to its right:

    share + pull * t / f,  where f = z * (1 - t) + t

`share` is the left child's part of the split's training weight, and `z` is the part that passed the earlier
splits on the same feature. `pull` is `1 - share` for a row that goes left, `-share` for one that goes right,
and 0 for one that failed such an earlier split. The walk takes weights down, and brings each subtree's
weighted mean up. The split's feature gains the integral of

    pull * z / f^2 * weight * (left mean - right mean)

So the time grows with the nodes times the points. No term is large, so float32 is enough at any depth.
"""

import operator
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int64, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from rowcall.kernels.compiler import kernel
from rowcall.tensors import Array

ROWS, POINTS = 32, 4  # in a vector, which the CPU holds in a few registers
DOWN, LEFT_IS_LEAF, RIGHT_IS_LEAF = 1, 2, 4

#: One visit to a split, whose test is that of `tree_loops`. It adds to the contribution `group`. A node's
#: `place` is twice its depth, plus 1 for a right child. `earlier` is that of the child by which the path left
#: the last split on the same feature, or 0.
STEP = np.dtype(
    [
        *((name, "u4") for name in ("column", "mask", "bound", "group", "place", "earlier", "flags")),
        *((name, "f4") for name in ("share", "z")),
    ],
    align=True,
)
#: Its steps, and how many points it needs. It adds to the score `target` and to those after it.
TREE = np.dtype([(name, "i8") for name in ("start", "stop", "points", "target")], align=True)
_ONE = np.float32(1)
_TINY = np.float32(1e-20)  # keeps a deep node's weight from being subnormal, which some CPUs are slow with


@kernel
def add_for_many(
    columns: Array,
    trees: Array,
    steps: Array,
    leaves: Array,
    rules: Array,
    score: int,
    room: Array,
    totals: Array,
) -> None:
    """Add to `totals`, of shape [groups, rows]. It has the rows of `columns`: a multiple of `ROWS`.

    `leaves` has the shape [scores, steps, 2], and `rules[n]` holds n points, then their weights. For each
    place, `room` holds whether the rows passed, then for each point the weight, which the mean replaces.
    """
    rows = totals.shape[1]
    room = room[(-int64(room.ctypes.data) & 63) // 4 :]  # a vector that spans two cache lines is read twice
    for tree in trees:
        if not 0 <= score - tree.target < len(leaves):
            continue
        values, rule, size = leaves[score - tree.target], rules[tree.points], (tree.points + 1) * ROWS
        for row in range(0, rows, ROWS):
            for at in range(0, size, ROWS):
                _store(room, at, _each(_ONE, ROWS))
            for number in range(np.uint64(tree.start), np.uint64(tree.stop)):
                step = steps[number]
                flags, share, z = step.flags, step.share, step.z
                own, left = step.place * size, ((step.place | 1) + 1) * size
                passed = _load(room, step.earlier * size, ROWS)
                went_right = _if_passes(columns, step.column * rows + row, step.mask, step.bound, passed)
                pull, gain = passed * (_ONE - share) - went_right, _each(0, ROWS)
                if flags == DOWN:
                    _store(room, left, passed - went_right)
                    _store(room, left + size, went_right)
                    for point in range(np.uint64(tree.points)):
                        t, at = rule[0, point], (int64(point) + 1) * ROWS
                        weight = _load(room, own + at, ROWS) + _TINY
                        part = weight * (pull * (t / ((_ONE - t) * z + t)) + share)
                        _store(room, left + at, part)
                        _store(room, left + size + at, weight - part)
                    continue
                low, high = values[number, 0], values[number, 1]
                for point in range(np.uint64(tree.points)):
                    t, at = rule[0, point], (int64(point) + 1) * ROWS
                    inverse = _ONE / ((_ONE - t) * z + t)
                    mean = _each(high, ROWS) if flags & RIGHT_IS_LEAF else _load(room, left + size + at, ROWS)
                    gap = (_each(low, ROWS) if flags & LEFT_IS_LEAF else _load(room, left + at, ROWS)) - mean
                    gain = gain + _load(room, own + at, ROWS) * gap * (rule[1, point] * z * inverse * inverse)
                    _store(room, own + at, mean + gap * (pull * (t * inverse) + share))
                _add_to(totals, step.group * rows + row, gain * pull)


@kernel
def add_for_one(
    columns: Array,
    trees: Array,
    steps: Array,
    leaves: Array,
    rules: Array,
    score: int,
    room: Array,
    totals: Array,
) -> None:
    """The same bits for any number of rows, one after another. A vector holds points, and not rows."""
    one = _each(_ONE, POINTS)
    for tree in trees:
        if not 0 <= score - tree.target < len(leaves):
            continue
        values, rule = leaves[score - tree.target], rules[tree.points]
        size = (tree.points + 2 * POINTS - 1) // POINTS * POINTS
        for row in range(np.uint64(totals.shape[1])):
            for at in range(0, size, POINTS):
                _store(room, at, one)
            for number in range(np.uint64(tree.start), np.uint64(tree.stop)):
                step = steps[number]
                flags, share, z = step.flags, step.share, step.z
                own, left = step.place * size, ((step.place | 1) + 1) * size
                passed = room[np.uint64(step.earlier * size)]
                went_right = passed * float32((columns[step.column, row] & step.mask) > step.bound)
                pull, gain = passed * (_ONE - share) - went_right, float32(0)
                if flags == DOWN:
                    room[np.uint64(left)], room[np.uint64(left + size)] = passed - went_right, went_right
                    for at in range(POINTS, size, POINTS):
                        t, weight = _load(rule, at - POINTS, POINTS), _load(room, own + at, POINTS) + _TINY
                        part = weight * (t / ((one - t) * z + t) * pull + share)
                        _store(room, left + at, part)
                        _store(room, left + size + at, weight - part)
                    continue
                low, high = _each(values[number, 0], POINTS), _each(values[number, 1], POINTS)
                for at in range(POINTS, size, POINTS):
                    t, w = _load(rule, at - POINTS, POINTS), _load(rule[1], at - POINTS, POINTS)
                    inverse = one / ((one - t) * z + t)
                    mean = high if flags & RIGHT_IS_LEAF else _load(room, left + size + at, POINTS)
                    gap = (low if flags & LEFT_IS_LEAF else _load(room, left + at, POINTS)) - mean
                    gain = _sum(gain, _load(room, own + at, POINTS) * gap * (w * z * inverse * inverse))
                    _store(room, own + at, mean + gap * (t * inverse * pull + share))
                totals[step.group, row] += gain * pull


class _Lanes(types.Type):  # type: ignore[misc]
    """A vector of float32, which stays in registers. Numba's own loops would keep it in memory."""

    def __init__(self, count: int) -> None:
        super().__init__(f"lanes({count})")
        self.count = count


register_model(_Lanes)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, ir.VectorType(ir.FloatType(), kind.count))
)


def _spread(code: Any, value: Any, count: int) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    lone = code.insert_element(ir.VectorType(value.type, count)(None), value, ir.IntType(32)(0))
    return code.shuffle_vector(lone, lone, ir.VectorType(ir.IntType(32), count)(None))


def _arithmetic(name: str, _: Any, code: Any, signature: Any, operands: Any) -> Any:
    return getattr(code, name)(operands[0], _spread(code, operands[1], signature.return_type.count))


for _operator, _name in (
    (operator.add, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
    (operator.truediv, "fdiv"),
):
    type_callable(_operator)(lambda _: lambda a, b: a if isinstance(a, _Lanes) else None)
    for _other in _Lanes, float32:
        lower_builtin(_operator, _Lanes, _other)(partial(_arithmetic, _name))


def _address(count: int, context: Any, code: Any, signature: Any, arguments: Any) -> Any:
    """Of the vector that starts at the flat index `arguments[1]` of the array `arguments[0]`."""
    data = context.make_array(signature.args[0])(context, code, arguments[0]).data
    vector = ir.VectorType(context.get_data_type(signature.args[0].dtype), count)
    return code.bitcast(code.gep(data, [arguments[1]]), vector.as_pointer())


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _each(_: Any, value: Any, count: Any) -> Any:
    kind = _Lanes(count.literal_value)
    return kind(float32, count), lambda _, code, signature, given: _spread(code, given[0], kind.count)


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _load(_: Any, array: Any, at: Any, count: Any) -> Any:
    kind = _Lanes(count.literal_value)
    return kind(array, int64, count), lambda *call: call[1].load(_address(kind.count, *call), align=4)


@intrinsic  # type: ignore[untyped-decorator]
def _store(_: Any, array: Any, at: Any, lanes: Any) -> Any:
    def build(context: Any, code: Any, signature: Any, given: Any) -> None:
        code.store(given[2], _address(lanes.count, context, code, signature, given), align=4)

    return types.void(array, int64, lanes), build


@intrinsic  # type: ignore[untyped-decorator]
def _add_to(_: Any, doubles: Any, at: Any, lanes: Any) -> Any:
    def build(context: Any, code: Any, signature: Any, given: Any) -> None:
        total = code.load(address := _address(lanes.count, context, code, signature, given), align=8)
        code.store(code.fadd(total, code.fpext(given[2], total.type)), address, align=8)

    return types.void(doubles, int64, lanes), build


@intrinsic  # type: ignore[untyped-decorator]
def _if_passes(_: Any, columns: Any, at: Any, mask: Any, bound: Any, lanes: Any) -> Any:
    """`lanes` where `(column & mask) > bound`, and 0 elsewhere."""

    def build(context: Any, code: Any, signature: Any, given: Any) -> Any:
        column = code.load(_address(lanes.count, context, code, signature, given), align=4)
        mask, bound = (_spread(code, each, lanes.count) for each in given[2:4])
        return code.select(
            code.icmp_unsigned(">", code.and_(column, mask), bound), given[4], given[4].type(None)
        )

    return lanes(columns, int64, types.uint32, types.uint32, lanes), build


@intrinsic  # type: ignore[untyped-decorator]
def _sum(_: Any, start: Any, lanes: Any) -> Any:
    """From left to right."""

    def build(context: Any, code: Any, signature: Any, given: Any) -> Any:
        terms = (code.extract_element(given[1], ir.IntType(32)(lane)) for lane in range(lanes.count))
        return reduce(code.fadd, terms, given[0])

    return float32(float32, lanes), build
