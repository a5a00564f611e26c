"""The engine as the file jobs use it."""

from rowcall.engine.engine import Engine
from rowcall.engine.options import BATCH_JOB
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model
from rowcall.tensors import Rows, Tensors


class JobEngine(Engine):
    """Does not copy inputs, waits for the cache to store every row, and never swaps its model."""

    _copies = False
    _batched_rows = False  # whether it has said that rows are independent

    def __init__(
        self, model: object, *, workers: int | None = None, processes: bool = False, cache: object = None
    ) -> None:
        self._start(model, ModelConfig(workers=workers, processes=processes, cache=cache), BATCH_JOB)

    @property
    def model(self) -> Model:
        return self._dispatcher.pool.version.model

    def flush(self) -> None:
        """Wait until the cache has written what it was given."""
        self._dispatcher.flush()

    def batchable(self, inputs: Tensors) -> Rows | None:
        """The inputs, checked for `submit`, or None if each row must run alone.

        An undecided model is probed with them, and may stay undecided.
        """
        version, rows = self._dispatcher.pool.version, None
        if not version.independence.coupled:
            checked = version.measure(version.signature.check(inputs))
            if version.verdict_for(checked, as_request=not self._batched_rows).independent:
                rows = checked
        if self._batched_rows and rows is None:
            raise version.independence.error()
        self._batched_rows = rows is not None
        return rows
