"""A model as a job sees it: every tensor has a value for each row."""

import logging

from rowcall.data.columns.to_numpy import fitted
from rowcall.errors import InvalidInput, ModelError, Option
from rowcall.models.model import Model, verdict_of
from rowcall.models.row_axis import RowAxis
from rowcall.tensors import Array, Signature, Tensors, TensorSpec, misaligned

log = logging.getLogger("rowcall")


class RowSignature:
    """A model with a tensor that has no row axis gets one row in each request.

    `signature` is the model's, with a row axis in front of each such tensor.
    """

    def __init__(self, model: Model) -> None:
        inputs, outputs = model.signature.inputs, model.signature.outputs
        self._whole_inputs = {spec.name for spec in inputs if spec.is_whole}
        self._whole_outputs = {spec.name for spec in outputs if spec.is_whole}
        verdict = verdict_of(model)
        if warning := model.traits.batch_axis_warning:
            if not verdict.declared:
                raise InvalidInput(
                    f"{warning.rstrip('.')}. A job feeds rows along axis 0: export the model with its batch "
                    "axis first, or if axis 0 does count rows, give ",
                    Option("independence", "independent"),
                    " or ",
                    Option("independence", "coupled"),
                )
            log.warning("%s", warning)
        if not model.traits.not_warmed and RowAxis(model.signature, verdict).outputs_count_something_else:
            self._whole_outputs = {spec.name for spec in outputs}
        self.signature = Signature(
            [_with_rows(spec, spec.name in self._whole_inputs) for spec in inputs],
            [_with_rows(spec, spec.name in self._whole_outputs) for spec in outputs],
        )

    def request(self, row: Tensors) -> Tensors:
        """What the model takes for one row."""
        return {name: array[0, ...] if name in self._whole_inputs else array for name, array in row.items()}

    def first_row(self, request: Tensors) -> Tensors:
        return {name: array if name in self._whole_inputs else array[:1] for name, array in request.items()}

    def answer(self, outputs: Tensors, rows: int) -> Tensors:
        """What the model gave, with a row for each of the request's."""
        outputs = {name: a[None] if name in self._whole_outputs else a for name, a in outputs.items()}
        outputs |= {spec.name: _in_rank(outputs[spec.name], spec, rows) for spec in self.signature.outputs}
        if problem := misaligned(outputs, rows):
            raise ModelError(
                f"expected an answer for each row, but {problem}; choose others with ", Option("outputs")
            )
        return outputs


def _in_rank(array: Array, spec: TensorSpec, rows: int) -> Array:
    """The array in its declared rank, if only axes of one differ, as they do after a `squeeze()`."""
    if spec.shape is None or array.ndim == len(spec.shape):
        return array
    lost_rows = array.shape[:1] != (rows,)
    if lost_rows and (rows > 1 or array.ndim > len(spec.shape)):
        return array
    own = array.shape if lost_rows else array.shape[1:]
    shape = fitted(own, spec.shape[1:])
    if shape is None or [n for n in shape if n != 1] != [n for n in own if n != 1]:
        return array
    return array.reshape(rows, *shape)


def _with_rows(spec: TensorSpec, whole: bool) -> TensorSpec:
    if spec.shape is None:
        return spec
    return TensorSpec(spec.name, spec.dtype, (None, *(spec.shape if whole else spec.shape[1:]))).with_column(
        spec.column
    )
