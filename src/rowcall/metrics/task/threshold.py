"""The class that a threshold picks: for `predict` and the server, and for a user's own metric."""

import copy
from collections.abc import Sequence

import numpy as np

from rowcall.errors import InvalidInput, Option
from rowcall.metrics.options import Options
from rowcall.metrics.task.labels import as_matrix
from rowcall.metrics.task.reader import CheckedBatch, OutputReader
from rowcall.metrics.task.task import CLASSES, LOGITS, PROBABILITIES
from rowcall.tensors import Array, Tensors, TensorSpec


class Threshold:
    """Picks each row's class as `evaluate` does. It replaces the model's label output, or adds `label`."""

    def __init__(self, specs: Sequence[TensorSpec], own: Sequence[object] | None, options: Options) -> None:
        self._reader = OutputReader(specs, own, options, {CLASSES})
        task = self._reader.task_from_signature(label_width=0)
        if task is None or task.classes is None or task.score_output is None:
            got = "; ".join(map(str, specs))
            raise InvalidInput(
                Option("threshold"), f": expected one or two scores a row, got {got}; see ", Option("output")
            )
        self._scores, self.classes = task.score_output, np.array(task.classes.names)
        self._name = task.model_label_output or "label"
        while not task.model_label_output and any(spec.name == self._name for spec in specs):
            self._name = f"predicted_{self._name}"
        self._reader.task, self.label = task, TensorSpec(self._name, self.classes.dtype, (None,))
        self.classes = self.classes.astype(object) if self.label.is_string else self.classes
        #: The place of the positive one among the `classes`.
        self.positive = task.curve_codes[0]
        self._names = [self._name, *(spec.name for spec in specs if spec.column.repeats == self._name)]
        outputs = {spec.name: spec for spec in specs}
        for name in self._names:
            column = outputs.get(name, self.label).column
            outputs[name] = TensorSpec(name, self.label.dtype, (None,)).with_column(column)
        #: The outputs that `apply` gives.
        self.outputs = list(outputs.values())

    def nan_rows(self, outputs: Tensors) -> Array:
        return np.asarray(np.isnan(as_matrix(outputs[self._scores])).any(axis=1))

    def apply(self, outputs: Tensors) -> Tensors:
        if not len(outputs[self._scores]):
            return outputs | dict.fromkeys(self._names, self.classes[:0])
        return outputs | dict.fromkeys(self._names, self.classes[_picked(self._reader.read(outputs, None))])


def _picked(batch: CheckedBatch) -> Array:
    """Each row's class number. Later rows are not seen yet, so only the option can tell of logits."""
    scores = batch.task.options.scores
    if batch.first_bad:
        raise InvalidInput(Option("threshold"), ": ", batch.first_bad)
    if batch.improbable_rows and scores == "auto":
        problem = f" is a probability, and the output {batch.task.score_output!r} holds other scores. Give "
        raise InvalidInput(
            Option("threshold"), problem, Option("scores", LOGITS), " or ", Option("scores", PROBABILITIES)
        )
    return np.asarray(batch.view(LOGITS if scores == LOGITS else PROBABILITIES).answer)


def with_threshold(batch: CheckedBatch, reader: OutputReader) -> CheckedBatch:
    """The batch, with the classes that the threshold picks in place of the model's own label output."""
    read = reader.read(batch.outputs, None)
    task = read.task
    if (name := task.model_label_output) is None:
        return batch
    answer, own = _picked(read), batch.outputs[name]
    if task.emitted and task.classes:
        is_signed = task.classes.names == [-1, 1] and task.emitted.code(-1) == 0
        answer = np.array((task.classes if is_signed else task.emitted).names, object)[answer]
    changed = copy.copy(batch)
    changed.outputs = batch.outputs | {name: answer.astype(own.dtype).reshape(own.shape)}
    return changed
