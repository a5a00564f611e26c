"""What a user's own metric sees where there is a threshold."""

import copy

import numpy as np

from rowcall.errors import InvalidInput, Option
from rowcall.metrics.task.reader import CheckedBatch, OutputReader
from rowcall.metrics.task.task import LOGITS, PROBABILITIES


def with_threshold(batch: CheckedBatch, reader: OutputReader) -> CheckedBatch:
    """The batch, with the classes that the threshold picks in place of the model's own label output."""
    read = reader.read(batch.outputs, None)
    task, scores = read.task, reader.options.scores
    if (name := task.model_label_output) is None:
        return batch
    if read.first_bad:
        raise InvalidInput(Option("threshold"), ": ", read.first_bad)
    if read.improbable_rows and scores == "auto":  # the metric gets each row once, before later ones are seen
        raise InvalidInput(
            *(Option("threshold"), f" is a probability, and the output {task.score_output!r} holds other "),
            *("scores. Give ", Option("scores", LOGITS), " or ", Option("scores", PROBABILITIES)),
        )
    answer, own = read.view(LOGITS if scores == LOGITS else PROBABILITIES).answer, batch.outputs[name]
    if task.emitted and task.classes:
        is_signed = task.classes.names == [-1, 1] and task.emitted.code(-1) == 0
        answer = np.array((task.classes if is_signed else task.emitted).names, object)[answer]
    changed = copy.copy(batch)
    changed.outputs = batch.outputs | {name: answer.astype(own.dtype).reshape(own.shape)}
    return changed
