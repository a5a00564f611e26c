"""How a job turns scores into classes."""

from collections.abc import Sequence

import numpy as np

from rowcall.errors import InvalidInput, Option
from rowcall.metrics import Options
from rowcall.metrics.task.labels import Classes, to_python, value_list
from rowcall.metrics.task.task import width_of
from rowcall.metrics.task.threshold import Threshold
from rowcall.models.model import ClassNumbers
from rowcall.tensors import TensorSpec
from rowcall.tensors.top_k import TopK


class CheckedTopK(TopK):
    """For a job: it knows its `outputs` before any row.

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
        if own is not None or not (self._label and self._label.is_string):
            self.labels = None if own is None else [to_python(name) for name in own]
        #: The outputs that `apply` gives.
        self.outputs = [
            *others,
            TensorSpec(self.names[0], np.int64 if names is None else names.dtype, shape),
            TensorSpec(self.names[1], self.scores.dtype, shape),
        ]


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
    if options.classes is not None and isinstance(own, ClassNumbers):  # it names the model's own choice
        return Threshold(specs, own, options)
    if options.output is not None or options.classes is not None:
        hint = (
            "; to choose outputs, load the model with ",
            Option("outputs"),
            ". A file to write is ",
            Option("to"),
        )
        raise InvalidInput(Option("output"), " and ", Option("classes"), " go with ", top, " or ", cut, *hint)
    return None
