"""How many rows of each shape fit in a model's memory, as learned from the batches that did not."""

from collections.abc import Callable, Hashable

from rowcall.engine.batching.batch_sizer import BatchSizer
from rowcall.errors import OutOfMemory
from rowcall.memo import Memo
from rowcall.tensors import Tensors, join_rows, row_shapes, take_rows

Compute = Callable[[Tensors, int], Tensors]  # takes inputs and their number of rows


class OomLimits:
    """For independent rows only. Workers share it with no lock: a lost update costs one more failed run."""

    def __init__(self) -> None:
        self._most = Memo[Hashable, int](4096)

    def run(self, compute: Compute, inputs: Tensors, rows: int, sizer: BatchSizer | None) -> Tensors:
        """The outputs, computed in as many pieces as it takes. Raises `OutOfMemory` only for a single row."""
        before = self._most.get(row_shapes(inputs)) if self._most else None
        if before is not None and rows > before:
            step = before
        else:
            try:
                return compute(inputs, rows)
            except OutOfMemory:
                if rows <= 1:
                    raise
            # Retries come after the handler, whose traceback holds the failed run's memory.
            step = (rows + 1) // 2
        answers, start = [], 0
        while start < rows:
            self._set(inputs, step, sizer)
            size = min(step, rows - start)
            try:
                answers.append(compute(take_rows(inputs, slice(start, start + size)), size))
                start += size
            except OutOfMemory:
                if size == 1:  # that row is at fault, not the size, and must not slow everyone for good
                    self._set(inputs, before, sizer)
                    raise
                step = (size + 1) // 2
        return join_rows(answers)

    def _set(self, inputs: Tensors, most: int | None, sizer: BatchSizer | None) -> None:
        if most is None:
            self._most.pop(row_shapes(inputs), None)
        else:
            self._most.add(row_shapes(inputs), most)
        if sizer is not None:
            sizer.cap(most)
