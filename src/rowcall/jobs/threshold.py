"""A row of scores as the class that a threshold picks."""

from collections.abc import Sequence

import numpy as np

from rowcall.errors import InvalidInput, Option
from rowcall.metrics import Options
from rowcall.metrics.task.labels import as_matrix
from rowcall.metrics.task.reader import OutputReader
from rowcall.metrics.task.task import CLASSES, LOGITS, PROBABILITIES
from rowcall.tensors import Array, Tensors, TensorSpec


class Threshold:
    """Picks each row's class as `evaluate` does. It replaces the model's label output, or adds `label`."""

    def __init__(self, specs: Sequence[TensorSpec], own: Sequence[object] | None, options: Options) -> None:
        # A row is written before the later ones are seen, so they cannot show that the scores are logits.
        self._interpretation = LOGITS if options.scores == LOGITS else PROBABILITIES
        self._reader = OutputReader(specs, own, options, {CLASSES})
        task = self._reader.task_from_signature(label_width=0)
        if task is None or task.classes is None or task.score_output is None:
            got = "; ".join(map(str, specs))
            raise InvalidInput(
                Option("threshold"), f": expected one or two scores a row, got {got}; see ", Option("output")
            )
        self._scores, self._classes = task.score_output, np.array(task.classes.names)
        self._name = task.model_label_output or "label"
        while not task.model_label_output and any(spec.name == self._name for spec in specs):
            self._name = f"predicted_{self._name}"
        label = TensorSpec(self._name, self._classes.dtype, (None,))
        #: The outputs that `apply` gives.
        self.outputs = list(({spec.name: spec for spec in specs} | {self._name: label}).values())

    def nan_rows(self, outputs: Tensors) -> Array:
        return np.asarray(np.isnan(as_matrix(outputs[self._scores])).any(axis=1))

    def apply(self, outputs: Tensors) -> Tensors:
        batch = self._reader.read(outputs, None)
        if batch.first_bad:
            raise InvalidInput(Option("threshold"), ": ", batch.first_bad)
        if batch.improbable_rows and self._reader.options.scores == "auto":
            raise InvalidInput(
                Option("threshold"),
                f" is a probability, and the output {self._scores!r} holds other scores. For logits, give ",
                Option("scores", LOGITS),
            )
        return outputs | {self._name: self._classes[batch.view(self._interpretation).answer]}
