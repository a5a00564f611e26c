"""Rows for the probe, gathered from real requests."""

import threading

import numpy as np

from rowcall.errors import RowcallError
from rowcall.models.contract import Verdict, misaligned
from rowcall.models.independence import SUBJECTS, UNDECIDED, Run, probe, repeats
from rowcall.tensors import Tensors, join_rows, row_count, take_rows


class RealRows:
    """The probe for a model that may not be sent made-up rows: it gathers real ones until it can decide."""

    _PATIENCE = 16  # probes whose rows all got one answer, before that is taken as agreement
    _SHAPES = 64

    def __init__(self) -> None:
        self._busy = threading.Lock()
        self._kept: dict[object, Tensors] = {}  # rows known to run, by row shape
        self._inconclusive = 0

    def examine(self, run: Run, inputs: Tensors) -> Verdict:
        """Learn from one request. It stays undecided until two different rows of one shape have come."""
        if not row_count(inputs) or not self._busy.acquire(blocking=False):
            return UNDECIDED
        try:
            return self._examine(run, inputs) or UNDECIDED
        except RowcallError:
            return UNDECIDED  # a bad row says nothing; its request meets the error by itself
        finally:
            self._busy.release()

    def _examine(self, run: Run, inputs: Tensors) -> Verdict | None:
        shape = tuple(array.shape[1:] for array in inputs.values())
        kept = self._kept.get(shape)
        rows = _varied(inputs if kept is None else join_rows([kept, _varied(inputs)]))
        verdict = None
        if row_count(rows) > 1:
            if kept is not None and _identities(rows) == _identities(kept):
                return None
            verdict = probe(run, rows, take_rows(rows, [-1, 0, -1]), kind="real")
            self._inconclusive += 1
            if verdict is None and self._inconclusive >= self._PATIENCE:
                verdict = Verdict("independent", "real rows got one answer, alone and in batches")
        elif kept is None:
            first = run(rows)
            problem = misaligned(first, 1)
            verdict = Verdict("coupled", problem) if problem else repeats(run, rows, first)
        if len(self._kept) >= self._SHAPES:
            self._kept.clear()
        self._kept[shape] = rows
        return verdict


def _varied(inputs: Tensors) -> Tensors:
    """A few different rows, from the smallest in magnitude to the largest."""
    total = row_count(inputs)
    sample = take_rows(inputs, np.linspace(0, total - 1, min(total, 64)).astype(int))
    distinct = list({identity: index for index, identity in enumerate(_identities(sample))}.values())
    size = np.zeros(row_count(sample))
    for array in sample.values():
        values = np.vectorize(len, otypes=[float])(array) if array.dtype.hasobject else array.astype(float)
        size = np.fmax(
            size, np.fmax.reduce(np.abs(values).reshape(len(size), array[0].size), axis=1, initial=0)
        )
    distinct.sort(key=size.__getitem__)
    picks = np.linspace(0, len(distinct) - 1, min(len(distinct), SUBJECTS)).astype(int)
    return take_rows(sample, [distinct[pick] for pick in picks])


def _identities(rows: Tensors) -> list[object]:
    columns = (
        [tuple(r.flat) if a.dtype.hasobject else r.tobytes() for r in a[:, None]] for a in rows.values()
    )
    return list(zip(*columns, strict=True))
