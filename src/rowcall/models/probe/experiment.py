"""Whether a row's answer depends on its neighbours: from the signature, and by experiment."""

from collections.abc import Callable, Iterable

import numpy as np

from rowcall.errors import InvalidInput, ModelError
from rowcall.models.model import Model, Verdict, misaligned
from rowcall.tensors import Array, Signature, Tensors, TensorSpec, join_rows, listed, row_count, take_rows

Run = Callable[[Tensors], Tensors]

WORDS = ("auto", "independent", "coupled")
UNDECIDED = Verdict("auto", "it will be probed on the first real rows")
SUBJECTS = 4

# Kernels sum in another order at another batch size. These bounds, relative to the largest output,
# lie well above that noise and well below what batch statistics or quantisation do.
_TOLERANCE = {2: 1e-2, 4: 1e-4, 8: 1e-5}


def without_rows(specs: Iterable[TensorSpec], side: str) -> Verdict | None:
    """A tensor that has no row axis belongs to the whole request."""
    for spec in specs:
        if not spec.has_rows:
            return Verdict("coupled", f"the {side} {spec} has no row axis")
    return None


def from_inputs(signature: Signature) -> Verdict | None:
    return (
        without_rows(signature.inputs, "input")
        if signature.inputs
        else Verdict("coupled", "it has no inputs")
    )


def verdict_of(model: Model) -> Verdict:
    """The model's `independence` with its grounds, also where a user set it to a plain word."""
    word = model.independence
    return word if isinstance(word, Verdict) else declared(word, model.signature)


def declared(word: str, signature: Signature, *, random: bool = False) -> Verdict:
    """What the user said, held against the signature."""
    if word not in WORDS:
        raise InvalidInput(f"independence: expected one of {listed(WORDS)}, got {word!r}")
    rowless = from_inputs(signature) or without_rows(signature.outputs, "output")
    if word == "auto":
        return rowless or UNDECIDED
    if word == "independent" and rowless:
        raise InvalidInput(f"the model cannot be independent: {rowless.reason}")
    verdict = Verdict(word, "it was declared so", random=random)
    verdict.declared = True
    return verdict


def probe(
    run: Run, subjects: Tensors, company: Tensors, *, kind: str, coarse: bool = False
) -> Verdict | None:
    """Run each subject row alone, then beside others in batches of two sizes.

    Returns None if the rows agree but all got one answer, which shows nothing. An error from a row that
    runs alone is the caller's to handle. A `coarse` model computes with about float16's precision, whatever
    its outputs' type.
    """
    count = row_count(subjects)
    singles = [run(take_rows(subjects, [index])) for index in range(count)]
    if problem := next(filter(None, (misaligned(single, 1) for single in singles)), None):
        return Verdict("coupled", problem)
    if verdict := repeats(run, take_rows(subjects, [0]), singles[0]):
        return verdict
    if any(a.shape != singles[0][name].shape for single in singles for name, a in single.items()):
        return Verdict("coupled", "the shape of its outputs differs from row to row", row_for_row=True)
    alone = join_rows(singles)
    everyone = join_rows([subjects, company])
    extra = list(range(count, row_count(everyone)))
    # Every subject changes place and gets a neighbour on each side in one batch or the other.
    for order in ([*range(count)], [*extra[::2], *reversed(range(count)), *extra[1::2]]):
        try:
            together = run(take_rows(everyone, order))
        except (InvalidInput, ModelError) as error:
            if len(order) > count:
                run(company)  # raises if the company is at fault, not the batching
            return Verdict("coupled", f"rows that run alone fail together: {error}", row_for_row=True)
        if problem := misaligned(together, len(order)):
            return Verdict("coupled", problem)
        places = [order.index(index) for index in range(count)]
        if change := _change(alone, take_rows(together, places), coarse):
            reason = f"{change} when {kind} rows ran in a batch of {len(order)} instead of alone"
            return Verdict("coupled", reason, row_for_row=True)
    if all(_difference(a, np.broadcast_to(a[:1], a.shape)) is None for a in alone.values()):
        return None
    return Verdict("independent", f"{kind} rows got the same answers alone and in batches of two sizes")


def repeats(run: Run, inputs: Tensors, first: Tensors) -> Verdict | None:
    """The verdict on a model that answers the same input differently the second time."""
    if change := _change(first, run(inputs)):
        return Verdict("coupled", f"it is random: {change} when a row ran twice", True, row_for_row=True)
    return None


def _change(before: Tensors, after: Tensors, coarse: bool = False) -> str | None:
    for name, array in before.items():
        if difference := _difference(array, after[name], coarse):
            return f"output {name!r} {difference}"
    return None


def _difference(a: Array, b: Array, coarse: bool = False) -> str | None:
    if a.shape != b.shape:
        return "changed its shape"
    if a.dtype.kind != "f" or not a.size:
        return None if np.array_equal(a, b) else "changed"
    a, b = np.atleast_1d(a, b)
    finite = np.isfinite(a)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True) or not np.isfinite(b[finite]).all():
        return "changed"
    # Each row is judged on its own scale, so that a huge row hides no change in a small one. The median
    # is a floor for a row whose output is small only because its terms cancel.
    x, y = (np.where(finite, v, 0).astype(np.float64).reshape(len(a), a[0].size) for v in (a, b))
    scale = np.abs(x).max(axis=1, initial=0)
    gap = np.abs(x - y).max(axis=1, initial=0)
    tolerance = _TOLERANCE[2 if coarse else a.itemsize]
    if (gap > tolerance * np.maximum(scale, np.sort(scale)[(len(a) - 1) // 2])).any():
        return f"moved by {gap.max():.3g}"
    return None
