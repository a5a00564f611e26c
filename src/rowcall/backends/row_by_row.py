"""Running a graph on numbers of rows that it does not take by itself."""

import numpy as np

from rowcall.checks.neighbours import Run
from rowcall.errors import InvalidInput
from rowcall.tensors import Tensors, join_rows, misaligned, take_rows


def run_each(run: Run, inputs: Tensors, rows: int) -> Tensors:
    """For a graph that was exported for one row."""
    answers = [run(take_rows(inputs, slice(row, row + 1))) for row in range(rows)]
    if problem := next(filter(None, (misaligned(answer, 1) for answer in answers)), None):
        raise InvalidInput(f"the model takes one row at a time, since its {problem}; got {rows} rows")
    try:
        return join_rows(answers)
    except ValueError:
        raise InvalidInput("these rows' outputs differ in shape: send one row at a time") from None


def run_none(run: Run, inputs: Tensors) -> Tensors:
    """Many kernels refuse an empty batch. One blank row shows the outputs' shapes instead."""
    blank = {
        name: np.full((1, *array.shape[1:]), "" if array.dtype.hasobject else 0, array.dtype)
        for name, array in inputs.items()
    }
    return take_rows(run(blank), slice(0))
