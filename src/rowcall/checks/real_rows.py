"""Rows for the probe, gathered from real requests."""

import threading

import msgspec
import numpy as np

from rowcall.checks.closeness import Tolerance
from rowcall.checks.neighbours import Run
from rowcall.checks.probe import SUBJECTS, probe, repeats
from rowcall.errors import InvalidInput, ModelError
from rowcall.memo import Memo
from rowcall.models.verdict import UNDECIDED, Verdict
from rowcall.tensors import Array, Tensors, join_rows, misaligned, row_count, row_shapes, take_rows
from rowcall.tensors.json_values import length_array

_ALIKE = 1.25


class RealRowProbe:
    """The probe for a model that may not be sent made-up rows: it gathers real ones until it can decide."""

    _MOST_INCONCLUSIVE = 16  # probes whose rows all got one answer, before that is taken as agreement

    def __init__(self, tolerance: Tolerance) -> None:
        self._tolerance = tolerance
        self.repeatable = False  # an input has run twice, with one answer
        self.only_magnitude = 0.0  # the magnitude of the rows that it passed on, if they were all much alike
        self._busy = threading.Lock()
        self._kept = Memo[object, Tensors](64)  # rows known to run, by row shape
        self._inconclusive = 0

    def examine(self, run: Run, inputs: Tensors, config: str) -> Verdict:
        """Learn from one request. It stays undecided until two different rows of one shape have come."""
        if not row_count(inputs) or not self._busy.acquire(blocking=False):
            return UNDECIDED
        try:
            return self._examine(run, inputs, config) or UNDECIDED
        except (InvalidInput, ModelError):
            return UNDECIDED  # a bad row says nothing; its request meets the error by itself
        finally:
            self._busy.release()

    def last_rows(self, inputs: Tensors, config: str) -> Tensors:
        """The rows that the probe last ran for inputs of this shape."""
        return self._kept.get((row_shapes(inputs), config), inputs)

    def has_other_magnitude(self, inputs: Tensors) -> bool:
        """Rows of one magnitude cannot show a division by the batch's largest value. Other rows might."""
        sizes = _magnitudes(inputs)
        return bool(((sizes / _ALIKE > self.only_magnitude) | (sizes < self.only_magnitude / _ALIKE)).any())

    def repeat(self, run: Run, inputs: Tensors) -> Verdict | None:
        """The verdict on a model that turns out to be random."""
        verdict = repeats(run, inputs, run(inputs))
        self.repeatable = verdict is None
        return verdict

    def _examine(self, run: Run, inputs: Tensors, config: str) -> Verdict | None:
        shape = row_shapes(inputs), config
        kept = self._kept.get(shape)
        rows = _varied(inputs if kept is None else join_rows([kept, _varied(inputs)]))
        verdict = None
        if row_count(rows) > 1:
            if kept is not None and _identities(rows) == _identities(kept):
                return None
            verdict = probe(run, rows, take_rows(rows, [-1, 0, -1]), kind="real", tolerance=self._tolerance)
            self._inconclusive += 1
            sizes = _magnitudes(rows)
            alike = verdict and verdict.independent and sizes.max() / _ALIKE < sizes.min()
            self.only_magnitude = (
                float(sizes.max()) if alike and self._inconclusive < self._MOST_INCONCLUSIVE else 0.0
            )
            if verdict is None and self._inconclusive >= self._MOST_INCONCLUSIVE:
                verdict = Verdict("independent", "real rows got one answer, alone and in batches")
        elif kept is None:
            first = run(rows)
            problem = misaligned(first, 1)
            verdict = Verdict("coupled", problem) if problem else repeats(run, rows, first)
        self.repeatable = verdict is None or not verdict.random
        self._kept.add(shape, rows)
        return verdict


def _varied(inputs: Tensors) -> Tensors:
    """A few different rows, from the smallest in magnitude to the largest."""
    total = row_count(inputs)
    sizes = _magnitudes(inputs)
    spread = np.linspace(0, total - 1, min(total, 64)).astype(int)
    sample = take_rows(inputs, np.append(spread, [sizes.argmin(), sizes.argmax()]))
    distinct = list({identity: index for index, identity in enumerate(_identities(sample))}.values())
    distinct.sort(key=_magnitudes(sample, with_text=True).__getitem__)
    picks = np.linspace(0, len(distinct) - 1, min(len(distinct), SUBJECTS)).astype(int)
    return take_rows(sample, [distinct[pick] for pick in picks])


def _magnitudes(rows: Tensors, *, with_text: bool = False) -> Array:
    """Each row's largest absolute value; a string counts as its length."""
    sizes = np.zeros(row_count(rows))
    for array in rows.values():
        if array.size and (with_text or not array.dtype.hasobject):
            values = length_array(array) if array.dtype.hasobject else array
            values = values.reshape(len(sizes), -1)
            for extreme in (np.fmax.reduce(values, axis=1), np.fmin.reduce(values, axis=1)):
                sizes = np.fmax(sizes, np.abs(extreme.astype(float)))
    return sizes


def _identities(rows: Tensors) -> list[object]:
    columns = (
        [msgspec.msgpack.encode(r.tolist()) if a.dtype.hasobject else r.tobytes() for r in a[:, None]]
        for a in rows.values()
    )
    return list(zip(*columns, strict=True))
