"""The engine as the file jobs use it."""

from rowcall.engine.engine import Engine
from rowcall.engine.options import BATCH_JOB
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model
from rowcall.models.probe.verdict import Verdict
from rowcall.tensors import Tensors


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

    def verdict(self, inputs: Tensors) -> Verdict:
        """Whether rows may be batched. An undecided model is probed with `inputs`, and may stay undecided."""
        version = self._dispatcher.pool.version
        verdict = version.verdict_for(inputs, as_request=not self._batched_rows)
        if self._batched_rows and verdict != "independent":
            raise version.independence.error()
        self._batched_rows = verdict == "independent"
        return verdict
