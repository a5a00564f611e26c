"""How a job turns scores into classes."""

import logging
from collections.abc import Sequence

import numpy as np

from rowcall.errors import InvalidInput, Option
from rowcall.jobs.threshold import Threshold
from rowcall.metrics import Options
from rowcall.metrics.task.labels import Classes, to_python, value_list
from rowcall.metrics.task.sanity_checks import count_contradictions
from rowcall.metrics.task.task import width_of
from rowcall.tensors import Array, Tensors, TensorSpec
from rowcall.tensors.top_k import TopK

log = logging.getLogger("rowcall")


class CheckedTopK(TopK):
    """For a job: it knows its `outputs` before any row, and warns if they contradict the model's label.

    `own` are the model's classes, and `given` the user's names for them.
    """

    def __init__(
        self,
        k: int,
        specs: Sequence[TensorSpec],
        own: Sequence[object] | None,
        given: Sequence[object] | None,
        output: str | None,
    ) -> None:
        classes = given or own
        if given and own is not None:
            Classes(given).check_order(Classes(own))
        if not isinstance(k, int | np.integer) or k < 1:
            raise InvalidInput(Option("top_k"), f": expected a whole number from 1 up, got {k!r}")
        names = None if classes is None else np.array([to_python(name) for name in classes])
        super().__init__(k, specs, names, output, Option("top_k"))
        width = width_of(self.scores) or (0 if classes is None else len(classes))
        if classes is not None and width != len(classes):
            raise InvalidInput(
                Option("top_k"),
                f": the output {self.scores} scores {width} classes, but {len(classes)} are named "
                f"({value_list(list(classes))}); see ",
                Option("classes"),
                " and ",
                Option("output"),
            )
        shape = (None, min(k, width) or None)
        others = [spec for spec in specs if spec is not self.scores]
        labels = [spec for spec in others if spec.dtype.kind != "f" and width_of(spec) == 1]
        self._label_output = labels[0].name if len(labels) == 1 else None
        self._emitted = classes if own is None and self._label_output and labels[0].is_string else own
        self._rows = self._contradicted = 0
        #: The outputs that `apply` gives.
        self.outputs = [
            *others,
            TensorSpec(self.names[0], np.int64 if names is None else names.dtype, shape),
            TensorSpec(self.names[1], self.scores.dtype, shape),
        ]

    def apply(self, outputs: Tensors) -> Tensors:
        ranked = super().apply(outputs)
        self._check_label_output(outputs, self.table(outputs))
        return ranked

    def _check_label_output(self, outputs: Tensors, scores: Array) -> None:
        if self._label_output is None:
            return
        classes = Classes(range(scores.shape[1]) if self._emitted is None else self._emitted)
        if len(classes) != scores.shape[1]:
            return
        self._rows += len(scores)
        self._contradicted += count_contradictions(outputs[self._label_output], scores, classes)
        if 2 * self._contradicted > self._rows:
            log.warning(
                "%s: the scores in %r contradict the model's own %r in %d of the first %d rows, "
                "so do not trust the top classes",
                Option("top_k"),
                self.scores.name,
                self._label_output,
                self._contradicted,
                self._rows,
            )
            self._label_output = None  # Once is enough.


def class_picker(
    top_k: int | None, specs: Sequence[TensorSpec], own: Sequence[object] | None, options: Options
) -> CheckedTopK | Threshold | None:
    """What turns a job's scores into classes, if an option asks for that."""
    top, cut = Option("top_k"), Option("threshold")
    if options.threshold is not None:
        if top_k is not None:
            raise InvalidInput("expected ", top, " or ", cut, ", got both")
        return Threshold(specs, own, options)
    if options.positive is not None or options.scores != "auto":
        raise InvalidInput(Option("positive"), " and ", Option("scores"), " go with ", cut)
    if top_k is not None:
        return CheckedTopK(top_k, specs, own, options.class_names, options.output)
    if options.output is not None or options.classes is not None:
        hint = "; to choose outputs, give ", Option("outputs")
        raise InvalidInput(Option("output"), " and ", Option("classes"), " go with ", top, " or ", cut, *hint)
    return None
